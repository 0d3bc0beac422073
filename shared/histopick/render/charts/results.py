"""The charts that methods draw of their results."""

from collections.abc import Mapping

from histopick.render.charts.rendering import Spec
from histopick.render.charts.style import COLOURS, CONFIG, IN_LINES, broken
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
        encoding = {
            "x": y,
            "y": names | {"axis": {"labelExpr": IN_LINES, "labelLimit": 0, "labelLineHeight": 12}},
        }
    if len({series for *_, series in chart.points}) > 1:
        encoding["color"] = {
            "field": "series",
            "title": None,
            "sort": None,
            "legend": {"columns": 1, "labelExpr": IN_LINES},
        }
    points = [
        (broken(x, 20) if isinstance(x, str) else x, y, broken(s)) for x, y, s in chart.points
    ]
    lines = 1 + max((str(x).count("\n") for x, *_ in points), default=0)
    return {
        "width": "container",
        "height": {"step": 10 + 12 * lines} if chart.kind == "bars" else 240,
        "data": {"values": [{"x": x, "y": y, "series": series} for x, y, series in points]},
        "mark": _MARKS[chart.kind] | {"color": COLOURS[0], "tooltip": True},
        "encoding": encoding,
        "config": CONFIG,
    }


def of_sites(score: str, sites: Mapping[str, float | None]) -> Chart:
    known = sorted((value, site) for site, value in sites.items() if value is not None)
    unscored = [site for site, value in sites.items() if value is None]
    caption = f"Untested, or with too little to score: {', '.join(unscored)}." if unscored else ""
    points = [(site, value, "") for value, site in known[:MOST_POINTS]]
    return Chart(kind="bars", title="By site", caption=caption, x="", y=score, points=points)
