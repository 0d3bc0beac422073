"""Several runs side by side: the paper's table of results, their order, and their curves."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np

from histopick._utils.files import digest_of
from histopick._utils.text import truncated_list
from histopick.errors import InputError
from histopick.schemas.selections import (
    BENCHMARK_ROLES,
    Average,
    ComparedColumn,
    ComparedRow,
    Comparison,
    Estimate,
    Series,
)
from histopick.selection.curves import Curves
from histopick.selection.run_set import Differences, RunSet, differences
from histopick.selection.selecting import make_selection, standard_errors
from histopick.selection.summary import Summary
from histopick.selection.verdict import Verdict
from histopick.tables import names
from histopick.tables.numbers import in_fractions
from histopick.tables.table import Column, ScoreTable

Place = Literal["last", "around"]


class Headings:
    """One for each metric, however it is spelt, and for each protocol that measured it."""

    def __init__(self, columns: list[Column]) -> None:
        self.kinds: dict[str, dict[str | None, Column]] = defaultdict(dict)
        for column in sorted(columns, key=lambda column: column.kind == "held_out"):
            self.kinds[names.key(column.title)].setdefault(_protocol(column), column)

    def of(self, column: Column) -> str:
        kinds, protocol = self.kinds[names.key(column.title)], _protocol(column)
        name = next(iter(kinds.values())).title
        is_plain = len(kinds) == 1 and (protocol or not _is_a_score(column))
        return name if is_plain else f"{name} ({protocol or 'reported'})"

    def scores(self) -> list[Column]:
        return [c for kinds in self.kinds.values() for c in kinds.values() if _is_a_score(c)]

    def warnings(self) -> Iterator[str]:
        if reported := [column.title for column in self.scores() if not column.protocol]:
            yield (
                f"{truncated_list(reported)}: not measured by histopick, so it may not have been "
                "measured alike in every run."
            )
        for kinds in self.kinds.values():
            columns = [c for c in kinds.values() if _is_a_score(c)]
            if len(known := [c.protocol for c in columns if c.protocol]) > 1:
                yield (
                    f"{columns[0].title} has a column for each protocol, since they "
                    f"differ in {truncated_list(dict.fromkeys(differences(known)))}."
                )


def compare(tables: Mapping[str, ScoreTable], *, with_curves: bool = False) -> Comparison:
    tables = {run: in_fractions(table) for run, table in tables.items()}
    shown = {run: [*filter(_is_shown, table.columns.values())] for run, table in tables.items()}
    headings, ranking = Headings([c for own in shown.values() for c in own]), rank(tables)
    places = {run: _places(table) for run, table in tables.items()}
    rows = [
        ComparedRow(
            run=run,
            pick=pick,
            epoch=epoch,
            axis=table.axis,
            scores={
                headings.of(column): estimate
                for column in filter(_is_a_score, shown[run])
                if (estimate := _estimate(column, table.epochs.index(epoch)))
            },
        )
        for run, table in tables.items()
        for pick, epoch in places[run].items()
    ]
    leading = {row.run: row for row in reversed(rows)}  # its recommendation, if it has one
    for run, difference in ranking.differences.items():
        leading[run].difference = difference
    order = [run for run in {**ranking.differences, **tables} if run in leading]
    return Comparison(
        columns=[
            ComparedColumn(
                name=headings.of(c),
                held_out=c.kind == "held_out",
                direction=c.direction,
                protocol=_protocol(c),
            )
            for c in headings.scores()
        ],
        rows=rows,
        runs=[leading[run] for run in order],
        curves=[
            series
            for run in (order if with_curves else ())
            for series in _series(run, tables[run], shown[run], headings, places[run])
        ],
        verdict=ranking.verdict,
        warnings=[
            *(w for run, table in tables.items() for w in _warnings(run, table, places[run])),
            *headings.warnings(),
            *ranking.warnings,
        ],
    )


def _is_a_score(column: Column) -> bool:
    """Tell whether it is a score, even a computed one with no vote at the run's magnification."""
    is_reported = column.votes and column.role in BENCHMARK_ROLES and column.kind == "metric"
    is_computed = column.protocol is not None and not column.is_label_free
    return is_computed or is_reported or column.kind == "held_out"


def _is_shown(column: Column) -> bool:
    return _is_a_score(column) or column.role == "rank" or column.kind == "loss"


def _protocol(column: Column) -> str | None:
    return digest_of(column.protocol)[:8] if column.protocol else None


def _places(table: ScoreTable) -> dict[str, int]:
    if len(table.epochs) < 2:
        return {"reference": table.epochs[0]} if table.epochs else {}
    selection = make_selection(table, assess=False)
    final = (
        selection.recommended.final_epoch
        if selection.recommended
        else max(table.weights or table.epochs)
    )
    return {**{name: choice.epoch for name, choice in selection.choices().items()}, "final": final}


def _warnings(run: str, table: ScoreTable, places: dict[str, int]) -> Iterator[str]:
    yield from (n.about(run).text for n in table.notices if n.code == "percentages")
    if "final" in places and places["final"] != table.epochs[-1]:
        yield f"{run}: its final row is the last with scores, {table.at(places['final'])}."


def _estimate(column: Column, row: int) -> Estimate | None:
    if not np.isfinite(value := column.values[row]):
        return None
    if column.resampled is None or np.isnan(column.resampled[:, row]).all():
        return Estimate(value=value)
    low, high = np.nanpercentile(column.resampled[:, row], [2.5, 97.5])
    return Estimate(value=value, low=low, high=high)


def _series(
    run: str, table: ScoreTable, columns: list[Column], headings: Headings, places: dict[str, int]
) -> Iterator[Series]:
    values, errors = table.to_columns(), standard_errors(Curves(table))
    picks = {name: epoch for name, epoch in places.items() if name != "final"}
    for column in sorted(columns, key=lambda column: not _is_a_score(column)):
        if column.known.any():
            yield Series.of(
                run,
                headings.of(column),
                table.axis,
                table.epochs,
                values[column.name],
                errors.get(column.name),
                picks,
                column.floor and column.floor.value,
            )


class Ranking(NamedTuple):
    differences: dict[str, Estimate]  # in order
    verdict: str | None
    warnings: list[str]


def rank(tables: Mapping[str, ScoreTable], *, from_first: bool = False) -> Ranking:
    if len((run_set := RunSet.of(tables)).candidates) < 2:
        return Ranking({}, None, [])
    try:
        verdict, measured = Verdict(run_set), Differences(run_set, smoothed=False)
    except InputError as error:
        return Ranking({}, None, [str(error)])
    order = [*range(len(run_set.candidates))] if from_first else verdict.order.tolist()
    behind = measured.from_candidate(order[0]).at(order)
    differences = {
        run_set.candidates[n].run: Estimate(value=value, low=low, high=high)
        for n, value, low, high in zip(order, behind.mean, *behind.interval(0.95), strict=True)
    }
    selection = verdict.applied_to(make_selection(verdict.best.table, assess=False))
    assert selection.recommended
    selection.recommended.file = None
    sentence = f"{Summary(selection).headline}. {Summary(selection).grounds[0]}"
    return Ranking(differences, sentence, [notice.text for notice in verdict.limits()])


def windows(epochs: list[int], recommended: int, count: int) -> dict[Place, list[int]]:
    # Of an even number, the one left over is earlier, since the last are averaged anyway.
    centred = sum(epoch < recommended for epoch in epochs) - count // 2
    latest = max(0, len(epochs) - count)
    return {"last": epochs[latest:], "around": epochs[min(max(0, centred), latest) :][:count]}


def judged(
    source: str, epochs: list[int], run: ScoreTable, recommended: int, own: ScoreTable
) -> Average | None:
    """Compare an average with the recommended checkpoint, if its `own` scores are comparable."""
    if (
        gain := rank({"run": run, "average": own}, from_first=True).differences.get("average")
    ) is None:
        return None
    places = windows([*run.weights], recommended, len(epochs))
    scores = {
        name: c.values[0]
        for name, c in own.columns.items()
        if c.protocol and np.isfinite(c.values[0])
    }
    of = [place for place, members in places.items() if members == epochs]
    return Average(source=source, of=of, epochs=epochs, scores=scores, gain=gain)
