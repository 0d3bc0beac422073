"""Metrics by epoch: for a run's page, and with error bands for a paper."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from histopick._utils.arrays import Array
from histopick._utils.files import as_path, atomic_write
from histopick._utils.text import number
from histopick.errors import InputError
from histopick.render.charts import MOST_METRICS
from histopick.render.charts.rendering import (
    COLOURS,
    CONFIG,
    INK,
    Spec,
    broken,
    legend_of,
    panels,
    picks_by_epoch,
    rendered,
    value_axis,
)
from histopick.schemas.selections import Selection, Series
from histopick.selection import dual_metric
from histopick.selection.curves import LEAST_POINTS, fit_curve
from histopick.selection.noise import Gaussian

FEW_POINTS = 20  # so few are each marked, lest the line between them pass for measurements
FORMATS: dict[str, Literal["pdf", "svg", "png"]] = {".pdf": "pdf", ".svg": "svg", ".png": "png"}
GREY = "#b8bfca"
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
                    _scaled_floor(name, -floor if better == "lower" else floor, values[known])
                )
            values[known] = dual_metric.min_max(values[known])
        curves[name] = values.round(4)
    # A second round of the colours is dotted.
    dashes = [
        [5, 3] if selection.columns[name] == "rank" else [1, 0] if n < len(COLOURS) else [1, 2]
        for n, name in enumerate(columns)
    ]
    labels = [*map(broken, columns)]
    legend = legend_of(labels) | {"symbolType": "stroke"}
    metric = {
        "field": "metric",
        "title": None,
        "legend": legend | {"symbolStrokeWidth": 2.5, "symbolSize": 400},
    }
    place = {
        "x": time_axis(selection.axis),
        "y": value_axis(
            f"{'Smoothed and scaled' if selection.smooth else 'Scaled'}, higher is better"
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
    levels = _floor_lines(floors, **shown, **colour)
    return {
        "width": "container",
        "height": 320,
        "layer": [lines, points, *levels, *_pick_lines(selection)],
    }


def _scaled_floor(name: str, floor: float, values: Array) -> Spec:
    """Scale a floor as its curve is. A far one stays near, or the curves would look flat."""
    value = (floor - values.min()) / (np.ptp(values) or 1e-9)
    return {"metric": broken(name), **_within(value, -FLOOR_REACH, 1 + FLOOR_REACH)}


def _floor_under(floor: float, values: Sequence[float]) -> Spec:
    reach = 2 * (max(values) - min(values)) or math.inf
    return _within(floor, min(values) - reach, max(values) + reach, f" {number(floor)}")


def _within(value: float, low: float, high: float, label: str = "") -> Spec:
    side = " (further below)" if value < low else " (further above)" if value > high else ""
    return {"value": float(np.clip(value, low, high)), "label": f"random{label}{side}"}


def _floor_lines(floors: list[Spec], **channels: Spec) -> list[Spec]:
    """Draw each score of random weights as a level line."""
    data, place = {"values": floors}, {"y": {"field": "value", "type": "quantitative"}}
    text = {"type": "text", "x": 3, "dy": -6, "align": "left", "fontSize": 11, "color": INK}
    return (
        [
            {
                "data": data,
                "mark": {"type": "rule", "strokeDash": [6, 3], "color": INK},
                "encoding": place | channels,
            },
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
        floors = (
            [] if floor is None else [_floor_under(floor, values[np.isfinite(values)].tolist())]
        )
        layers[name] = [*points, line, *_floor_lines(floors), *_pick_lines(selection)]
    return _side_by_side(layers)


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
            "metric": broken(name),
            selection.axis: selection.table["epoch"],
            "value": [value if math.isfinite(value) else None for value in values.tolist()],
        }
        for name, values in columns.items()
    ]


def _pick_lines(selection: Selection) -> list[Spec]:
    """Draw a line at each pick, and its name, a line of text above the one before."""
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
    rule |= {"y": {"expr": "-13 * datum.line"}, "y2": "height"}
    data, x = {"data": {"values": values}}, time_axis(selection.axis)
    return [
        data | {"mark": rule, "encoding": {"x": x}},
        data | {"mark": text, "encoding": {"x": x, "text": {"field": "name"}}},
    ]


@dataclass(frozen=True, repr=False)
class Plot:
    spec: Spec  # in Vega-Lite

    @classmethod
    def of(cls, selection: Selection) -> "Plot":
        if not (series := [*series_of(selection)]):
            raise InputError("There is no score to plot yet.")
        spec, notes = runs_figure(series)
        caption = {"orient": "bottom", "anchor": "start", "fontSize": 11, "fontWeight": "normal"}
        return cls(spec | {"title": caption | {"text": notes, "offset": 10}})

    def save(self, output: str | os.PathLike[str]) -> None:
        path = Path(as_path(output, "The output"))
        if (form := FORMATS.get(path.suffix.lower())) is None:
            raise InputError(f"The output must end in .pdf, .svg or .png, and is {path}.")
        content = rendered(self.spec, form)
        with atomic_write(path) as file:
            file.write(content)

    def _repr_svg_(self) -> str:
        return rendered(self.spec, "svg").decode()


def runs_figure(series: list[Series]) -> tuple[Spec, list[str]]:
    """Return a panel for each metric and axis, and the sentences of its caption.

    The best run is first.
    """
    runs, by_panel = [*dict.fromkeys(own.run for own in series)], defaultdict(list)
    labels = {run: broken(run) for run in runs[: len(COLOURS)]}
    labels |= dict.fromkeys(grey := runs[len(COLOURS) :], f"{len(grey)} more")
    for own in series:
        by_panel[own.metric, own.axis].append(own)
    domain = [*dict.fromkeys(labels.values())]
    legend = legend_of(domain) | {
        "symbolOpacity": 1,
        "symbolType": "stroke",
        "symbolStrokeWidth": 3,
    }
    colour: Spec = {
        "field": "run",
        "title": None,
        "scale": {"domain": domain, "range": [*COLOURS, GREY]},
    }
    colour["legend"] = legend if runs[0] else None
    charts = [_panel(own, labels, {*grey}, colour) for own in [*by_panel.values()][:MOST_METRICS]]
    notes = ["Bands are 95% intervals of the scores. A ring marks a run's recommended checkpoint."]
    if any(set(own.picks.values()) - {_recommended(own)} for own in series):
        notes.append("A dot marks one of the paper's picks.")
    if any(own.floor is not None for own in series):
        notes.append("A dashed line is the score of random weights.")
    if grey:
        notes.append(f"Of {len(runs)} runs, the {len(grey)} with the lowest scores are grey.")
    if (more := len(by_panel) - MOST_METRICS) > 0:
        notes.append(f"{more} more metrics are not drawn.")
    return {"concat": charts, "config": CONFIG} | panels(
        280, 2 if len(charts) in (2, 4) else 3
    ), notes


def series_of(selection: Selection) -> Iterator[Series]:
    best = selection.recommended
    runs = [
        (str(s.run), s.axis, s.table, s.stderr, {"recommended": s.epoch}, s.floors)
        for s in selection.runs
    ]
    names = [name for name in selection.runs[0].table if name != "epoch"] if runs else []
    if not runs:
        picks = {"recommended": best.epoch} if best else {}
        runs = [
            (
                selection.run or "",
                selection.axis,
                selection.table,
                selection.stderr,
                picks,
                selection.floors(),
            )
        ]
        names = selection.voters() + selection.held_out()
    for run, axis, table, stderr, picks, floors in runs:
        for name in sorted(names, key=lambda name: selection.columns[name] == "rank"):
            yield Series.of(
                run,
                name,
                axis,
                table["epoch"],
                table[name],
                stderr.get(name),
                picks,
                floors.get(name),
            )


def _recommended(series: Series) -> int | None:
    return series.picks.get("recommended", series.picks.get("reference"))


def _panel(series: list[Series], labels: dict[str, str], grey: set[str], colour: Spec) -> Spec:
    axis, points = series[0].axis, list[Spec]()
    for place, own in reversed([*enumerate(series)]):  # the best is drawn last
        is_grey = own.run in grey
        marks: dict[int | None, str] = (
            {}
            if is_grey
            else {**dict.fromkeys(own.picks.values(), "dot"), _recommended(own): "ring"}
        )
        errors = own.stderr if own.stderr and not is_grey else [0] * len(own.values)
        bands = Gaussian(np.array(own.values), np.array(errors)).interval(0.95)
        points += [
            {"run": labels[own.run], "line": -place, axis: epoch, "value": value}
            | {"low": float(low), "high": float(high), "mark": marks.get(epoch)}
            for epoch, value, low, high in zip(own.epochs, own.values, *bands, strict=True)
        ]
    time = time_axis(axis) | {"scale": {"zero": False, "nice": False, "padding": 8}}
    ends = {"y": value_axis(None) | {"field": "low"}, "y2": {"field": "high"}}
    bars = [{"mark": {"type": "rule", "opacity": 0.4}, "encoding": ends}]
    curves = {
        "data": {"values": points},
        "encoding": {
            "x": time,
            "y": value_axis(None),
            "color": colour,
            "detail": {"field": "line"},
        },
        "layer": [
            {"mark": {"type": "area", "opacity": 0.14}, "encoding": ends},
            *(bars if any(len(own.values) == 1 for own in series) else []),
            {"mark": {"type": "line", "strokeWidth": 1.6, "tooltip": True}},
            {
                "transform": [{"filter": "datum.mark == 'dot'"}],
                "mark": {"type": "circle", "size": 30, "opacity": 1},
            },
            {
                "transform": [{"filter": "datum.mark == 'ring'"}],
                "mark": {"type": "point", "size": 70, "strokeWidth": 2, "opacity": 1},
            },
        ],
    }
    drawn = [point[end] for point in points for end in ("low", "high")]
    floors = dict.fromkeys(own.floor for own in series if own.floor is not None and drawn)
    return {
        "title": broken(series[0].metric).split("\n"),
        "height": 160,
        "layer": [curves, *_floor_lines([_floor_under(floor, drawn) for floor in floors])],
    }
