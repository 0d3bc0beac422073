"""The charts that methods draw of their results."""

from collections.abc import Mapping

from histopick.charts.rendering import Spec
from histopick.charts.style import COLOURS, CONFIG
from histopick.schemas.charts import MOST_POINTS, Chart

_MARKS: dict[str, Spec] = {
    "bars": {"type": "bar"},
    "dots": {"type": "circle", "size": 36, "opacity": 0.6},
    "lines": {"type": "line", "point": True},
    "steps": {"type": "line", "interpolate": "step-after"},
}


def drawn(chart: Chart) -> Spec:
    is_dots = chart.kind == "dots"
    x: Spec = {
        "field": "x",
        "title": chart.x or None,
        "type": "quantitative",
        "scale": {"zero": not is_dots},
    }
    y: Spec = {
        "field": "y",
        "title": chart.y or None,
        "type": "quantitative",
        "scale": {"zero": not is_dots},
    }
    encoding: Spec = {"x": x, "y": y}
    if chart.kind == "bars":  # they lie, so that long names can be read
        names = {"field": "x", "title": chart.x or None, "type": "nominal", "sort": None}
        encoding = {"x": y, "y": names | {"axis": {"labelLimit": 160}}}
    if len({series for *_, series in chart.points}) > 1:
        encoding["color"] = {"field": "series", "title": None, "sort": None}
    return {
        "width": "container",
        "height": {"step": 22} if chart.kind == "bars" else 240,
        "data": {"values": [{"x": x, "y": y, "series": series} for x, y, series in chart.points]},
        "mark": _MARKS[chart.kind] | {"color": COLOURS[0], "tooltip": True},
        "encoding": encoding,
        "config": CONFIG,
    }


def of_sites(score: str, sites: Mapping[str, float | None]) -> Chart:
    known = sorted((value, site) for site, value in sites.items() if value is not None)
    unscored = [site for site, value in sites.items() if value is None]
    caption = f"Untested, or with too little to score: {', '.join(unscored)}." * bool(unscored)
    points = [(site, value, "") for value, site in known[:MOST_POINTS]]
    return Chart(kind="bars", title="By site", caption=caption, x="", y=score, points=points)
