"""A figure for a paper: each metric of one run or several, with error bands."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from histopick._utils.files import as_path, atomic_write
from histopick.errors import InputError
from histopick.render.charts import MOST_METRICS
from histopick.render.charts.curves import time_axis
from histopick.render.charts.rendering import Spec, rendered
from histopick.render.charts.style import COLOURS, CONFIG, broken, legend_of, panels, value_axis
from histopick.schemas.comparisons import Series
from histopick.schemas.selections import Selection

BAND = 1.96  # standard errors, on either side
FORMATS: dict[str, Literal["pdf", "svg", "png"]] = {".pdf": "pdf", ".svg": "svg", ".png": "png"}
GREY = "#b8bfca"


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
        (str(s.run), s.axis, s.table, s.stderr, {"recommended": s.epoch}) for s in selection.runs
    ]
    names = [name for name in selection.runs[0].table if name != "epoch"] if runs else []
    if not runs:
        picks = {"recommended": best.epoch} if best else {}
        runs = [(selection.run or "", selection.axis, selection.table, selection.stderr, picks)]
        names = [name for name, role in selection.columns.items() if role != "ignored"]
        names += selection.held_out()
    for run, axis, table, stderr, picks in runs:
        for name in sorted(names, key=lambda name: selection.columns[name] == "rank"):
            yield Series.of(run, name, axis, table["epoch"], table[name], stderr.get(name), picks)


def _recommended(series: Series) -> int | None:
    return series.picks.get("recommended", series.picks.get("reference"))


def _panel(series: list[Series], labels: dict[str, str], grey: set[str], colour: Spec) -> Spec:
    axis, points = series[0].axis, []
    for place, own in reversed([*enumerate(series)]):  # the best is drawn last
        is_grey = own.run in grey
        marks: dict[int | None, str] = (
            {}
            if is_grey
            else {**dict.fromkeys(own.picks.values(), "dot"), _recommended(own): "ring"}
        )
        errors = own.stderr if own.stderr and not is_grey else [0] * len(own.values)
        points += [
            {"run": labels[own.run], "line": -place, axis: epoch, "value": value}
            | {"low": value - BAND * error, "high": value + BAND * error, "mark": marks.get(epoch)}
            for epoch, value, error in zip(own.epochs, own.values, errors, strict=True)
        ]
    time = time_axis(axis) | {"scale": {"zero": False, "nice": False, "padding": 8}}
    ends = {"y": value_axis(None) | {"field": "low"}, "y2": {"field": "high"}}
    bars = [{"mark": {"type": "rule", "opacity": 0.4}, "encoding": ends}]
    return {
        "title": broken(series[0].metric).split("\n"),
        "height": 160,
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
