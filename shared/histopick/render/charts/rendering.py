"""A specification as a file, with no browser and no network."""

from functools import cache
from typing import Any, Literal

import vl_convert

Spec = dict[str, Any]
Format = Literal["svg", "png"]

MEDIA_TYPES: dict[Format, str] = {"svg": "image/svg+xml", "png": "image/png"}
FILE_WIDTH, PHONE_WIDTH = 860, 328
WIDEST_PANEL = 420
PNG_SCALE = 3  # about 300 dots an inch, at a page's width


def fitted(spec: Spec, width: int) -> Spec:
    """Put as many panels in a row as fit. dashboard.js does the same with a page's width."""
    spec = spec | {"params": [{"name": "room", "value": width}]}
    if not (panels := spec.get("usermeta")):
        return spec | {"width": width, "autosize": {"type": "fit-x", "contains": "padding"}}
    columns = max(1, min(panels["most"], width // panels["least"]))
    view = {
        "stroke": None,
        "continuousWidth": min(WIDEST_PANEL, width // columns - panels["margin"]),
    }
    return spec | {"columns": columns, "config": spec["config"] | {"view": view}}


def rendered(spec: Spec, form: Literal[Format, "pdf"], width: int = FILE_WIDTH) -> bytes:
    spec = fitted(spec, width)
    if form == "pdf":
        return vl_convert.vegalite_to_pdf(spec, allowed_base_urls=[])
    if form == "png":
        return vl_convert.vegalite_to_png(spec, scale=PNG_SCALE, allowed_base_urls=[])
    return vl_convert.vegalite_to_svg(spec, allowed_base_urls=[]).encode()


@cache
def browser_script() -> str:
    """Return the script that defines `vegaEmbed`."""
    return vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;")
