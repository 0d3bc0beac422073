"""The curves of one run or of several, with error bands, for a paper."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from histopick._utils.files import as_path, atomic_write
from histopick.errors import InputError
from histopick.render.charts import MOST_METRICS
from histopick.render.charts.curves import floor_lines, floor_under, time_axis
from histopick.render.charts.rendering import (
    COLOURS,
    CONFIG,
    Spec,
    broken,
    legend_of,
    panels,
    rendered,
    value_axis,
)
from histopick.render.comparison import Metrics, chosen_metrics
from histopick.schemas.comparisons import Series
from histopick.schemas.selections import Selection, Standing

FORMATS: dict[str, Literal["pdf", "svg", "png"]] = {".pdf": "pdf", ".svg": "svg", ".png": "png"}
GREY = "#b8bfca"


@dataclass(frozen=True, repr=False)
class Plot:
    spec: Spec  # in Vega-Lite

    @classmethod
    def of(
        cls, selection: Selection, metrics: Metrics = (), names: Mapping[str, str] | None = None
    ) -> "Plot":
        if not (every := [*series_of(selection, names or {})]):
            raise InputError("There is no score to plot yet.")
        series = [
            own.model_copy(update={"title": title})
            for name, title in chosen_metrics(metrics, {s.metric: s.title for s in every}).items()
            for own in every
            if own.metric == name
        ]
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
    for own in series:  # a model goes into each panel of its metric
        axes = {s.axis for s in series if s.metric == own.metric and not s.is_model}
        for axis in sorted(axes) if own.is_model and axes else [own.axis]:
            by_panel[own.metric, axis].append(own)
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
    if any(own.is_model for own in series):
        notes.append("A level line is a single model.")
    if any(own.floor is not None for own in series):
        notes.append("A dashed line is the score of random weights.")
    if grey:
        notes.append(f"Of {len(runs)} runs, the {len(grey)} with the lowest scores are grey.")
    if (more := len(by_panel) - MOST_METRICS) > 0:
        notes.append(f"{more} more metrics are not drawn.")
    return {"concat": charts, "config": CONFIG} | panels(
        280, 2 if len(charts) in (2, 4) else 3
    ), notes


def series_of(selection: Selection, names: Mapping[str, str]) -> Iterator[Series]:
    """Yield the curves, with each run under the name that `names` gives it, if any."""
    best, metrics = selection.recommended, selection.voters() + selection.held_out()
    if selection.runs:
        metrics = [name for name in selection.runs[0].table if name != "epoch"]
    runs: list[tuple[Selection | Standing, int | None, dict[str, float]]]
    runs = [(each, each.epoch, each.floors) for each in selection.runs]
    for own, epoch, floors in runs or [
        (selection, best.epoch if best else None, selection.floors())
    ]:
        for name in sorted(metrics, key=lambda name: selection.columns[name] == "rank"):
            yield Series.of(
                own.table["epoch"],
                own.table[name],
                own.stderr.get(name),
                run=names.get(own.run or "") or own.model or own.run or "",
                metric=name,
                title=selection.title(name),
                axis=own.axis,
                direction=selection.directions.get(name, "higher"),
                picks={} if epoch is None else {"recommended": epoch},
                floor=floors.get(name),
                is_model=bool(own.model),
            )


def _recommended(series: Series) -> int | None:
    return series.picks.get("recommended", series.picks.get("reference"))


def _panel(series: list[Series], labels: dict[str, str], grey: set[str], colour: Spec) -> Spec:
    axis = min(series, key=lambda own: own.is_model).axis
    points, levels = list[Spec](), list[Spec]()
    for place, own in reversed([*enumerate(series)]):  # the best is drawn last
        marks: dict[int | None, str] = {
            **dict.fromkeys(own.picks.values(), "dot"),
            _recommended(own): "ring",
        }
        for epoch, score in own.estimates().items():
            has_band = score.low is not None and own.run not in grey
            low, high = (score.low, score.high) if has_band else (score.value, score.value)
            (levels if own.is_model else points).append(
                {"run": labels[own.run], "line": -place, axis: epoch, "value": score.value}
                | {"low": low, "high": high, "mark": None if own.run in grey else marks.get(epoch)}
            )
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
            *(bars if any(len(own.values) == 1 and not own.is_model for own in series) else []),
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
    models = {
        "data": {"values": levels},
        "encoding": {"y": value_axis(None), "color": colour},
        "layer": [
            {"mark": {"type": "rect", "opacity": 0.1}, "encoding": ends},
            {"mark": {"type": "rule", "strokeWidth": 1.6, "tooltip": True}},
        ],
    }
    drawn = [point[end] for point in points + levels for end in ("low", "high")]
    floors = dict.fromkeys(own.floor for own in series if own.floor is not None and drawn)
    return {
        "title": broken(series[0].title).split("\n"),
        "height": 160,
        "layer": [
            *(layer for layer, has_any in ((models, levels), (curves, points)) if has_any),
            *floor_lines([floor_under(floor, drawn) for floor in floors]),
        ]
        or [curves],
    }
