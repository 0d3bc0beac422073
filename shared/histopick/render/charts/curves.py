"""Metrics by epoch, for a run's page."""

import math
from collections.abc import Sequence

import numpy as np

from histopick._utils.arrays import Array
from histopick._utils.text import number
from histopick.render.charts.rendering import (
    COLOURS,
    INK,
    Spec,
    broken,
    legend_of,
    panels,
    picks_by_epoch,
    value_axis,
)
from histopick.schemas.selections import Selection
from histopick.selection import dual_metric
from histopick.selection.curves import LEAST_POINTS, fit_curve

FEW_POINTS = 20  # so few are each marked, lest the line between them pass for measurements
HALO = {"stroke": "white", "strokeWidth": 3}  # keeps a line from striking through a label
FLOOR_REACH = 0.15  # of a scaled curve's range


def time_axis(axis: str) -> Spec:
    form = "~s" if axis == "step" else "d"
    return {
        "field": axis,
        "type": "quantitative",
        "title": axis.capitalize(),
        "scale": {"zero": False, "nice": False},
        "axis": {
            "tickMinStep": 1,
            "labelExpr": f"datum.value % 1 ? '' : format(datum.value, '{form}')",
            "grid": False,
            "labelSeparation": 8,
        },
    }


def loss(selection: Selection, column: str) -> Spec:
    series = _series(selection, {column: np.array(selection.table[column], float)})
    line = _layer(series, selection.axis, {"type": "line", "color": INK}, "Loss")
    return {"width": "container", "height": 150, "layer": [line, *_pick_lines(selection)]}


def scaled(selection: Selection, columns: list[str]) -> Spec:
    curves, floors = {}, []
    for name in columns:
        values = _values(selection, name)
        better = selection.directions.get(name)
        values = dual_metric.closeness_to_one(values) if better == "near_one" else values
        values = -values if better == "lower" else values
        if (known := np.isfinite(values)).any():
            if (floor := selection.floors().get(name)) is not None:
                floors.append(
                    _scaled_floor(
                        selection.title(name), -floor if better == "lower" else floor, values[known]
                    )
                )
            values[known] = dual_metric.min_max(values[known])
        curves[name] = values.round(4)
    # A second round of the colours is dotted.
    dashes = [
        [5, 3] if selection.columns[name] == "rank" else [1, 0] if n < len(COLOURS) else [1, 2]
        for n, name in enumerate(columns)
    ]
    labels = [broken(selection.title(name)) for name in columns]
    legend = legend_of(labels) | {"symbolType": "stroke"}
    metric = {
        "field": "metric",
        "title": None,
        "legend": legend | {"symbolStrokeWidth": 2.5, "symbolSize": 400},
    }
    place = {
        "x": time_axis(selection.axis),
        "y": value_axis(
            f"{'Smoothed and scaled' if selection.smooth else 'Scaled'} so that up is better"
        ),
    }
    shown = {"opacity": {"condition": {"param": "shown", "value": 0.9}, "value": 0.1}}
    colour = {"color": metric | {"scale": {"domain": labels}}}
    tooltip = {"content": "data"}  # formatting one for each point doubles the time to draw
    lines = {
        **_flat(_series(selection, curves), selection.axis),
        "params": [
            {"name": "shown", "select": {"type": "point", "fields": ["metric"]}, "bind": "legend"}
        ],
        "mark": {"type": "line", "strokeWidth": 1.8, "tooltip": tooltip},
        "encoding": place
        | shown
        | colour
        | {"strokeDash": metric | {"scale": {"domain": labels, "range": dashes}}},
    }
    points = {
        **_flat(
            _series(selection, {n: v for n, v in curves.items() if _has_few(v)}), selection.axis
        ),
        "mark": {"type": "circle", "size": 30, "tooltip": tooltip},
        "encoding": place | shown | colour,
    }
    levels = floor_lines(floors, **shown, **colour)
    return {
        "width": "container",
        "height": 320,
        "layer": [lines, points, *_pick_lines(selection), *levels],
    }


def _scaled_floor(name: str, floor: float, values: Array) -> Spec:
    """Scale a floor as its curve is. A far one stays near, or the curves would look flat."""
    value = (floor - values.min()) / (np.ptp(values) or 1e-9)
    return {"metric": broken(name), **_within(value, -FLOOR_REACH, 1 + FLOOR_REACH)}


def floor_under(floor: float, values: Sequence[float]) -> Spec:
    reach = 2 * (max(values) - min(values)) or math.inf
    return _within(floor, min(values) - reach, max(values) + reach, f" {number(floor)}")


def _within(value: float, low: float, high: float, label: str = "") -> Spec:
    side = " (further below)" if value < low else " (further above)" if value > high else ""
    return {"value": float(np.clip(value, low, high)), "label": f"random{label}{side}"}


def floor_lines(floors: list[Spec], **channels: Spec) -> list[Spec]:
    """Draw each score of random weights as a level line."""
    data, place = {"values": floors}, {"y": {"field": "value", "type": "quantitative"}}
    text = {
        "type": "text",
        "x": "width",
        "dx": -3,
        "dy": -6,
        "align": "right",
        "fontSize": 11,
        "color": INK,
    }
    return (
        [
            {
                "data": data,
                "mark": {"type": "rule", "strokeDash": [6, 3], "color": INK},
                "encoding": place | channels,
            },
            {"data": data, "mark": text | HALO, "encoding": place | {"text": {"field": "label"}}},
            {"data": data, "mark": text, "encoding": place | {"text": {"field": "label"}}},
        ]
        if floors
        else []
    )


def raw(selection: Selection, columns: list[str]) -> Spec:
    """Plot the scores as measured and, for a smoothed selection, each curve through them."""
    dots = {"type": "circle", "size": 16, "color": INK, "opacity": 0.5}
    layers = {}
    for name in columns:
        values = np.array(selection.table[name], float)
        measured = _series(selection, {name: values})
        curve = _series(selection, {name: _values(selection, name)})
        points = (
            [_layer(measured, selection.axis, dots)] if selection.smooth or _has_few(values) else []
        )
        line = _layer(curve, selection.axis, {"type": "line", "color": COLOURS[0]})
        floor = selection.floors().get(name)
        floors = [] if floor is None else [floor_under(floor, values[np.isfinite(values)].tolist())]
        levels = [*_model_lines(selection, name), *_pick_lines(selection), *floor_lines(floors)]
        layers[selection.title(name)] = [*points, line, *levels]
    return _side_by_side(layers)


def _model_lines(selection: Selection, column: str) -> list[Spec]:
    """Draw each average and reference model as a level line."""
    labels = {model.source: broken(model.source) for model in selection.models()}
    values = [
        {"model": labels[model.source], "value": model.scores[column]}
        for model in selection.models()
        if column in model.scores
    ]
    colour = {
        "field": "model",
        "title": None,
        "scale": {"domain": [*labels.values()], "range": COLOURS[1:]},
        "legend": legend_of(labels.values()) | {"symbolType": "stroke", "symbolStrokeWidth": 3},
    }
    line = {
        "data": {"values": values},
        "mark": {"type": "rule", "strokeWidth": 1.8, "tooltip": True},
        "encoding": {"y": value_axis(None), "color": colour},
    }
    return [line] if values else []


def _layer(
    series: list[Spec], axis: str, mark: Spec, title: str | None = None, **channels: Spec
) -> Spec:
    return {
        **_flat(series, axis),
        "mark": mark | {"tooltip": True},
        "encoding": {"x": time_axis(axis), "y": value_axis(title), **channels},
    }


def _flat(series: list[Spec], axis: str) -> Spec:
    steps = [{"flatten": [axis, "value"]}, {"filter": "isValid(datum.value)"}]
    return {"data": {"values": series}, "transform": steps}


def _has_few(values: Array) -> bool:
    return bool(np.isfinite(values).sum() <= FEW_POINTS)


def _side_by_side(layers: dict[str, list[Spec]]) -> Spec:
    # No facet, whose layers cannot each have data of their own.
    charts = [
        {"title": broken(name).split("\n"), "height": 130, "layer": own}
        for name, own in layers.items()
    ]
    return {"concat": charts} | panels(280, 3)


def _values(selection: Selection, name: str) -> Array:
    values, epochs = np.array(selection.table[name], float), np.array(selection.table["epoch"])
    if selection.smooth and (known := np.isfinite(values)).sum() >= LEAST_POINTS:
        sign = -1 if selection.directions.get(name) == "lower" else 1
        values[known] = fit_curve(epochs[known], values[known], sign).mean_at(epochs[known])
    return values


def _series(selection: Selection, columns: dict[str, Array]) -> list[Spec]:
    return [
        {
            "metric": broken(selection.title(name)),
            selection.axis: selection.table["epoch"],
            "value": [value if math.isfinite(value) else None for value in values.tolist()],
        }
        for name, values in columns.items()
    ]


def _pick_lines(selection: Selection) -> list[Spec]:
    """Draw a line at each pick. The names stand above the plot, where no line crosses them."""
    epochs = [epoch or 0 for epoch in selection.table["epoch"]]
    middle = (epochs[0] + epochs[-1]) / 2
    # Two names fit beside a line on a phone.
    named = [
        (epoch, ", ".join(titles[start : start + 2]))
        for epoch, titles in picks_by_epoch(selection).items()
        for start in range(0, len(titles), 2)
    ]
    values = [
        {selection.axis: epoch, "name": name, "line": line, "late": (epoch or 0) > middle}
        for line, (epoch, name) in enumerate(named)
    ]
    text = {"type": "text", "baseline": "bottom", "fontSize": 11, "color": INK, "y": 0}
    text |= {
        "dy": {"expr": "-3 - 13 * datum.line"},
        "align": {"expr": "datum.late ? 'right' : 'left'"},
    }
    rule: Spec = {"type": "rule", "color": INK, "strokeDash": [2, 2]}
    data, x = {"data": {"values": values}}, time_axis(selection.axis)
    return [
        data | {"mark": rule, "encoding": {"x": x}},
        data | {"mark": text, "encoding": {"x": x, "text": {"field": "name"}}},
    ]
