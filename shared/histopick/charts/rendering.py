"""A specification as a file, with no browser and no network."""

from functools import cache
from typing import Any, Literal

import vl_convert

Spec = dict[str, Any]
Format = Literal["svg", "png"]

MEDIA_TYPES: dict[Format, str] = {"svg": "image/svg+xml", "png": "image/png"}
FILE_WIDTH = 860
PNG_SCALE = 3  # about 300 dots an inch, at a page's width


def rendered(spec: Spec, form: Literal[Format, "pdf"]) -> bytes:
    if spec.get("width") == "container":
        spec = spec | {"width": FILE_WIDTH}
    if form == "pdf":
        return vl_convert.vegalite_to_pdf(spec, allowed_base_urls=[])
    if form == "png":
        return vl_convert.vegalite_to_png(spec, scale=PNG_SCALE, allowed_base_urls=[])
    return vl_convert.vegalite_to_svg(spec, allowed_base_urls=[]).encode()


@cache
def browser_script() -> str:
    """Defines `vegaEmbed`."""
    return vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;")
