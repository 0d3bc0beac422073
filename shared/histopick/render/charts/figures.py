"""The figures of a selection, and of a checkpoint."""

import json
import math
import textwrap
from collections.abc import Mapping, Sequence
from itertools import chain, product, zip_longest

import numpy as np

from histopick.render.charts import MOST_DOTS, MOST_METRICS, curves
from histopick.render.charts.rendering import (
    COLOURS,
    CONFIG,
    IN_LINES,
    INK,
    Spec,
    broken,
    panels,
    picks_by_epoch,
    value_axis,
)
from histopick.schemas.comparisons import Leaderboard
from histopick.schemas.runs import MOST_POINTS, Chart
from histopick.schemas.selections import BENCHMARK_ROLES, Selection
from histopick.selection.summary import pick_title
from histopick.tables.names import rivals, words

_MARKS: dict[str, Spec] = {
    "bars": {"type": "bar"},
    "dots": {"type": "circle", "size": 36, "opacity": 0.6},
    "lines": {"type": "line", "point": True},
    "steps": {"type": "line", "interpolate": "step-after"},
}


def selection_figures(selection: Selection, *, raw: bool = False) -> dict[str, Spec]:
    """Return the figures that the selection has the columns for."""
    voting = charted_metrics(selection)
    ranks = [name for name in voting if selection.columns[name] == "rank"]
    benchmarks = [name for name in voting if name not in ranks]
    if selection.model:
        return {}
    losses = sorted(
        (n for n in selection.table if "loss" in words(n)),
        key=lambda n: words(n) not in (["loss"], ["train", "loss"]),
    )
    figures = {}
    if losses:
        figures["loss"] = curves.loss(selection, losses[0])
    if voting:
        figures["metrics"] = (curves.raw if raw else curves.scaled)(selection, benchmarks + ranks)
    scored = {name for model in selection.models() for name in model.scores}
    if shown := [n for n in benchmarks + selection.held_out() if n in scored][:MOST_METRICS]:
        figures["models"] = curves.raw(selection, shown)
    if all(sides := rivals(selection.columns)):
        figures["trade_off"] = _trade_off(selection, *sides)
    if diagnostics := selection.diagnostics():
        figures["diagnostics"] = curves.raw(selection, diagnostics)
    if ranks and benchmarks:
        figures["grid"] = _grid(selection, ranks, benchmarks)
    if (best := selection.recommended) and (held_out := _held_out(selection, best.final_epoch))[
        "data"
    ]["values"]:
        figures["held_out"] = held_out
    return {name: spec | {"config": CONFIG} for name, spec in figures.items()}


def charted_metrics(selection: Selection) -> list[str]:
    """List the metrics that vote. Of too many, each role gets its turn."""
    roles = selection.columns
    by_role = ([n for n in roles if roles[n] == r] for r in ("rank", *BENCHMARK_ROLES))
    kept = [name for name in chain.from_iterable(zip_longest(*by_role)) if name][:MOST_METRICS]
    return [name for name in roles if name in kept]


def spectrum(eigenvalues: Sequence[float]) -> Spec:
    floor = 1e-10 * max(eigenvalues, default=0)
    values = [{"rank": n, "value": v} for n, v in enumerate(eigenvalues, start=1) if v > floor]
    logarithmic = {"type": "quantitative", "scale": {"type": "log"}}
    return {
        "width": "container",
        "height": 240,
        "data": {"values": values},
        "mark": {"type": "line", "color": COLOURS[0], "tooltip": True},
        "encoding": {
            "x": {"field": "rank", "title": "Rank", **logarithmic},
            "y": {"field": "value", "title": "Eigenvalue", "axis": {"format": "~g"}, **logarithmic},
        },
        "config": CONFIG,
    }


def _grid(selection: Selection, ranks: list[str], benchmarks: list[str]) -> Spec:
    table, picked = selection.table, picks_by_epoch(selection)
    pairs = {
        (r, b): f"{broken(selection.title(r), 16)}\n{broken(f'by {selection.title(b)}', 16)}"
        for r, b in product(ranks, benchmarks)
    }
    points = []
    for (rank, benchmark), pair in pairs.items():
        rows = [
            row
            for row in zip(table["epoch"], table[rank], table[benchmark], strict=True)
            if None not in row
        ]
        stride = max(1, math.ceil(len(rows) / MOST_DOTS))
        points += [
            {
                "pair": pair,
                selection.axis: epoch,
                "score": score,
                "value": value,
                "pick": broken(", ".join(picked.get(epoch, ()))),
            }
            for number, (epoch, value, score) in enumerate(rows)
            if number % stride == 0 or epoch in picked
        ]
    few_ticks = {
        "axis": {"tickCount": 3, "format": ".4~g", "labelSeparation": 6, "labelFlush": True}
    }
    place = {
        "x": value_axis(None) | few_ticks | {"field": "score"},
        "y": value_axis(None) | few_ticks,
    }
    colour = {
        "field": selection.axis,
        "type": "quantitative",
        "title": selection.axis.capitalize(),
        "scale": {"scheme": {"name": "viridis", "extent": [0, 0.9]}},
    }
    dots = {
        "mark": {"type": "circle", "size": 40, "opacity": 0.9, "tooltip": True},
        "encoding": place | {"color": colour},
    }
    rings = {
        "transform": [{"filter": "datum.pick"}],
        "mark": {"type": "point", "size": 170, "color": INK, "strokeWidth": 1.2},
        "encoding": place
        | {
            "shape": {
                "field": "pick",
                "title": None,
                "legend": {"columns": 1, "labelExpr": IN_LINES},
            }
        },
    }
    header = {"labelExpr": IN_LINES, "labelFontSize": 11, "labelPadding": 4}
    return {
        "data": {"values": points},
        "facet": {"field": "pair", "sort": [*pairs.values()], "header": header},
        "spec": {"height": 110, "layer": [dots, rings]},
        "resolve": {"scale": {"x": "independent", "y": "independent"}},
    } | panels(160, len(benchmarks) if len(benchmarks) > 2 else 3 * len(benchmarks), margin=62)


def _trade_off(selection: Selection, accuracy: list[str], robustness: list[str]) -> Spec:
    """Plot the path of the run, with its ends, its two peaks and the recommendation named."""
    axis, best = selection.axis, selection.recommended
    means = [
        np.array([selection.table[n] for n in side], float).mean(axis=0)
        for side in (accuracy, robustness)
    ]
    rows = np.flatnonzero(np.isfinite(means).all(axis=0))
    epochs = [selection.table["epoch"][row] for row in rows]
    x, y = (side[rows].tolist() for side in means)
    named = {0, len(rows) - 1, *(values.index(max(values)) for values in (x, y) if values)}
    points = [
        {
            axis: epoch,
            "accuracy": x[n],
            "robustness": y[n],
            "is_best": is_best,
            "is_named": is_best or n in named,
        }
        for n, epoch in enumerate(epochs)
        for is_best in [bool(best and best.epoch == epoch)]
    ]
    place = {
        channel: {
            "field": field,
            "type": "quantitative",
            "title": broken(side[0]).split("\n")
            if len(side) == 1
            else f"Mean of {len(side)} scores of {field}",
            "scale": {"zero": False, "padding": 24},
        }
        for channel, field, side in (("x", "accuracy", accuracy), ("y", "robustness", robustness))
    }
    time = {"field": axis, "type": "quantitative"}
    colour = time | {
        "title": axis.capitalize(),
        "scale": {"scheme": {"name": "viridis", "extent": [0, 0.9]}},
    }
    return {
        "width": "container",
        "height": 280,
        "data": {"values": points},
        "encoding": place,
        "layer": [
            {
                "mark": {"type": "line", "color": "#b8bfca", "strokeWidth": 1},
                "encoding": {"order": time},
            },
            {
                "mark": {"type": "circle", "size": 60, "opacity": 1, "tooltip": True},
                "encoding": {"color": colour},
            },
            {
                "transform": [{"filter": "datum.is_best"}],
                "mark": {"type": "point", "size": 260, "color": INK, "strokeWidth": 1.2},
            },
            {
                "transform": [{"filter": "datum.is_named"}],
                "mark": {"type": "text", "dy": -16, "color": INK},
                "encoding": {"text": time | {"format": "d"}},
            },
        ],
    }


def _held_out(selection: Selection, final: int) -> Spec:
    epochs = {name: choice.epoch for name, choice in selection.choices().items()}
    values = [
        {
            "task": broken(selection.title(task)),
            "pick": f"{pick_title(name)} ({epoch})",
            "value": selection.value(task, epoch),
        }
        for task in selection.held_out()
        for name, epoch in (*epochs.items(), ("final", final))
    ]
    return {
        "data": {"values": [each for each in values if each["value"] is not None]},
        "facet": {"field": "task", "header": {"labelExpr": IN_LINES}},
        **panels(320, 3, margin=150),
        "spec": {
            "height": 110,
            "mark": {
                "type": "circle",
                "size": 90,
                "opacity": 1,
                "color": COLOURS[0],
                "tooltip": True,
            },
            "encoding": {
                "x": value_axis(None)
                | {
                    "axis": {"tickCount": 4, "format": ".4~g"},
                    "scale": {"zero": False, "padding": 20},
                },
                "y": {"field": "pick", "sort": None, "title": None, "axis": {"grid": True}},
            },
        },
        "resolve": {"scale": {"x": "independent"}},
    }


def leaderboard(board: Leaderboard) -> Spec:
    """Draw each model's mean as a large dot, among the small ones of its datasets."""
    values = [
        {"model": row.model, "own": not row.is_published, "score": name, "value": value}
        for row in board.rows
        for name, value in (*row.scores.items(), ("mean", row.mean))
    ]
    names, is_mean = [*board.rows[0].scores, "mean"], "datum.score == 'mean'"
    own = json.dumps([row.model for row in board.rows if not row.is_published])
    weight = {"expr": f"indexof({own}, datum.value) < 0 ? 'normal' : 'bold'"}
    caption = {"orient": "bottom", "anchor": "start", "fontSize": 11, "fontWeight": "normal"}
    return {
        "config": CONFIG,
        "title": caption | {"text": textwrap.wrap(f"From {board.source}.", 120), "offset": 10},
        "data": {"values": values},
        "width": 520,
        "mark": {"type": "circle", "opacity": 0.9},
        "encoding": {
            "x": value_axis("Balanced accuracy"),
            "y": {
                "field": "model",
                "sort": None,
                "title": None,
                "axis": {"grid": True, "labelLimit": 0, "labelFontWeight": weight},
            },
            "color": {
                "field": "score",
                "title": None,
                "scale": {"domain": names, "range": [*COLOURS[: len(names) - 1], INK]},
                "legend": {"columns": 4},
            },
            "size": {"condition": {"test": is_mean, "value": 110}, "value": 36},
        },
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


def of_sites(score: str, sites: Mapping[str, float | None], counts: Mapping[str, int]) -> Chart:
    known = sorted((value, site) for site, value in sites.items() if value is not None)
    unscored = [site for site, value in sites.items() if value is None]
    caption = "In brackets is the number of test items: a score of few is rough." if counts else ""
    caption += f" Untested, or with too little to score: {', '.join(unscored)}." * bool(unscored)
    points = [
        (f"{site} ({counts[site]:,})" if site in counts else site, value, "")
        for value, site in known[:MOST_POINTS]
    ]
    return Chart(
        kind="bars", title="By site", caption=caption.strip(), x="", y=score, points=points
    )
