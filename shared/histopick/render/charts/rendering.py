"""What the figures have in common: their style, and how one becomes a file without a browser."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Any, Literal

import vl_convert

from histopick.schemas.selections import Selection
from histopick.selection.summary import pick_title

Spec = dict[str, Any]
Format = Literal["svg", "png"]

MEDIA_TYPES: dict[Format, str] = {"svg": "image/svg+xml", "png": "image/png"}
FILE_WIDTH, PHONE_WIDTH = 860, 328
WIDEST_PANEL = 420
PNG_SCALE = 3  # about 300 dots an inch, at a page's width
# Okabe and Ito's and Paul Tol's, which stay apart for colour-blind readers.
COLOURS = [
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#56b4e9",
    "#cc79a7",
    "#332288",
    "#882255",
    "#999933",
    "#44aa99",
]
INK = "#1c2430"
CONFIG = {
    "aria": False,  # a page labels the whole chart, and has its numbers in a table
    "font": "sans-serif",
    "view": {"stroke": None},
    "range": {"category": COLOURS},
    "axis": {
        "gridColor": "#eceef2",
        "domain": False,
        "ticks": False,
        "labelPadding": 6,
        "labelFontSize": 11,
        "titleFontWeight": "normal",
        "titleFontSize": 12,
    },
    "legend": {
        "labelFontSize": 12,
        "titleFontWeight": "normal",
        "orient": "bottom",
        "layout": {"bottom": {"direction": "vertical"}},
        "labelLimit": 0,
        "titleFontSize": 12,
    },
    "header": {"labelFontSize": 12, "title": None},
    "title": {"fontSize": 12, "color": INK},
    "text": {"fontSize": 11},
}
LINE_CHARACTERS = 32  # that fit on a phone. A longer name is broken, and never cut
IN_LINES = "split(datum.label, '\\n')"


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


def broken(name: str, characters: int = LINE_CHARACTERS) -> str:
    """Break a name into lines, at a separator where there is one."""
    rest, word = f".{{1,{characters}}}$", f".{{{characters // 2},{characters - 1}}}[ _/-]"
    return "\n".join(re.findall(f"(?s){rest}|{word}|.{{{characters}}}", name))


def panels(least: int, most: int, margin: int = 72) -> Spec:
    """Record a panel's least width, the most in a row, and how much of that its axis takes."""
    return {"usermeta": {"least": least, "most": most, "margin": margin}, "spacing": 12}


def legend_of(labels: Iterable[str]) -> Spec:
    """Lay out `broken` labels, not by the plot's width: a legend laid out again loses entries."""
    longest = max((len(line) for label in labels for line in label.split("\n")), default=0)
    return {
        "columns": {"expr": f"max(1, floor((room - 50) / {7 * longest + 45}))"},
        "labelExpr": IN_LINES,
    }


def value_axis(title: str | None) -> Spec:
    # Without a format, the one tick of a constant score would be rounded to a whole number.
    how = {"scale": {"zero": False}, "axis": {"format": ".5~g"}}
    return {"field": "value", "type": "quantitative", "title": title} | how


def picks_by_epoch(selection: Selection) -> dict[float | None, list[str]]:
    titles: dict[float | None, list[str]] = defaultdict(list)
    for name, choice in selection.choices().items():
        titles[choice.epoch].append(pick_title(name))
    return titles
