"""What the figures have in common."""

from collections import defaultdict

from histopick.charts.rendering import Spec
from histopick.schemas.selections import Selection
from histopick.wording import pick_title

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
        "labelLimit": 320,
    },
    "header": {"labelFontSize": 12, "labelLimit": 170, "title": None},
}


def value_axis(title: str | None) -> Spec:
    return {"field": "value", "type": "quantitative", "title": title, "scale": {"zero": False}}


def picks_by_epoch(selection: Selection) -> dict[float | None, str]:
    titles: dict[float | None, list[str]] = defaultdict(list)
    for name, choice in selection.choices().items():
        titles[choice.epoch].append(pick_title(name))
    return {epoch: ", ".join(picks) for epoch, picks in titles.items()}
