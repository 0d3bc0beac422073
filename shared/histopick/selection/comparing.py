"""Several runs side by side: the paper's table of results, their order, and their curves."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from histopick._utils.files import digest_of
from histopick._utils.text import truncated_list
from histopick.errors import InputError
from histopick.schemas.comparisons import ComparedColumn, ComparedRow, Comparison, Series
from histopick.schemas.selections import BENCHMARK_ROLES, Estimate, titled
from histopick.selection.curves import Curves
from histopick.selection.noise import Gaussian, KnownNoise
from histopick.selection.run_set import (
    Differences,
    RunCandidate,
    RunSet,
    Score,
    differences,
    from_the_first,
)
from histopick.selection.seeds import pooled
from histopick.selection.selecting import make_selection, standard_errors
from histopick.selection.summary import Summary
from histopick.selection.verdict import Verdict
from histopick.tables import names
from histopick.tables.numbers import in_fractions
from histopick.tables.table import Column, ScoreTable


class Headings:
    """One for each metric, however it is spelt, and for each protocol that measured it."""

    def __init__(self, columns: list[Column]) -> None:
        self.kinds: dict[str, dict[str | None, Column]] = defaultdict(dict)
        for column in sorted(columns, key=lambda column: column.kind == "held_out"):
            self.kinds[names.key(column.title)].setdefault(_protocol(column), column)
        self._voting = {self.of(column) for column in columns if column.role != "ignored"}

    def of(self, column: Column) -> str:
        kinds, protocol = self.kinds[names.key(column.title)], _protocol(column)
        name = next(iter(kinds.values())).title
        is_plain = len(kinds) == 1 and (protocol or not _is_a_score(column))
        return name if is_plain else f"{name} ({protocol or 'reported'})"

    def title_of(self, column: Column) -> str:
        if column.kind == "loss":
            return self.of(column)
        votes = self.of(column) in self._voting or column.kind == "held_out"
        return titled(self.of(column), column.direction, votes=votes).replace(") (", ", ")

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


@dataclass(frozen=True)
class Entry:
    """A run, a model, or the seeds of one recipe."""

    name: str
    tables: dict[str, ScoreTable]  # by run
    headings: Headings

    @cached_property
    def places(self) -> dict[str, dict[str, int]]:
        """Return each run's epoch at each of its picks."""
        return {run: _places(table) for run, table in self.tables.items()}

    @cached_property
    def picks(self) -> dict[str, tuple[ScoreTable, int]]:
        """Return a table and an epoch for each pick that all of its runs have."""
        (run, first), *others = self.places.items()
        if not others:
            return {pick: (self.tables[run], epoch) for pick, epoch in first.items()}
        shared = [pick for pick in first if all(pick in own for _, own in others)]
        if shared[:1] not in (["recommended"], ["reference"]):
            raise InputError(
                f"{truncated_list(self.tables)} cannot be seeds of {self.name}: each needs a "
                "recommended checkpoint, or each must be a single model."
            )
        return {pick: (self._pooled(pick), first[pick]) for pick in shared}

    @cached_property
    def curves(self) -> list[Series]:
        return [
            series
            for run, table in self.tables.items()
            for series in self._series(table, self.places[run])
        ]

    @cached_property
    def rows(self) -> list[ComparedRow]:
        """Return a row for each pick, of which the first stands for the entry."""
        is_one, rows = len(self.tables) == 1, []
        for pick, (table, epoch) in self.picks.items():
            scores = {self.headings.of(c): c for c in table.columns.values() if _is_a_score(c)}
            curves = self.curves if is_one else self._series(table, {})
            found = {s.metric: s.estimates().get(epoch) for s in curves if s.metric in scores}
            final = self.picks["final"][1] if is_one and "final" in self.picks else epoch
            changes = {n: _change(table, c, epoch, final) for n, c in scores.items()}
            rows.append(
                ComparedRow(
                    run=next(iter(self.tables)) if is_one else self.name,
                    name=self.name,
                    seeds=[] if is_one else [*self.tables],
                    pick=pick,
                    epoch=epoch,
                    axis=table.axis,
                    scores={name: score for name, score in found.items() if score},
                    changes={name: change for name, change in changes.items() if change},
                )
            )
        return rows

    def contender(self, *, smoothed: bool) -> ScoreTable:
        pick, (table, _) = next(iter(self.picks.items()))
        if len(self.tables) > 1:
            return self._pooled(pick, smoothed=smoothed)
        return replace(table, model=table.model and self.name)

    def warnings(self) -> Iterator[str]:
        for run, table in self.tables.items():
            yield from (n.about(run).text for n in table.notices if n.code == "percentages")
            if (final := self.places[run].get("final")) not in (None, *table.epochs[-1:]):
                yield f"{run}: its final row is the last with scores, {table.axis} {final}."

    def _pooled(self, pick: str, *, smoothed: bool = False) -> ScoreTable:
        seeds = {run: (table, self.places[run][pick]) for run, table in self.tables.items()}
        return pooled(self.name, seeds, smoothed=smoothed)

    def _series(self, table: ScoreTable, places: dict[str, int]) -> Iterator[Series]:
        values, errors = table.to_columns(), standard_errors(Curves(table))
        shown = (column for column in table.columns.values() if _is_shown(column))
        for column in sorted(shown, key=lambda column: not _is_a_score(column)):
            if column.known.any():
                yield Series.of(
                    table.epochs,
                    values[column.name],
                    errors.get(column.name),
                    run=self.name,
                    metric=self.headings.of(column),
                    title=self.headings.title_of(column),
                    axis=table.axis,
                    direction=column.direction,
                    picks={name: epoch for name, epoch in places.items() if name != "final"},
                    floor=column.floor and column.floor.value,
                    is_model=bool(table.model),
                )


def compare(
    tables: Mapping[str, ScoreTable],
    given: Mapping[str, str] | None = None,
    *,
    with_curves: bool = False,
) -> Comparison:
    """Compare the runs. `given` has names for some, and those of one name are seeds."""
    tables = {run: in_fractions(table) for run, table in tables.items()}
    headings = Headings([c for t in tables.values() for c in t.columns.values() if _is_shown(c)])
    members: dict[str, dict[str, ScoreTable]] = defaultdict(dict)
    models = [table.model for table in tables.values()]
    for run, table in tables.items():
        own = table.model if table.model and models.count(table.model) == 1 else run
        members[(given or {}).get(run) or own][run] = table
    every = [Entry(name, own, headings) for name, own in members.items()]
    entries = {entry.name: entry for entry in every if entry.picks}
    order, verdict, warnings = _ranked(entries, headings)
    return Comparison(
        columns=[
            ComparedColumn(
                name=headings.of(c),
                title=headings.title_of(c),
                held_out=c.kind == "held_out",
                direction=c.direction,
                protocol=_protocol(c),
            )
            for c in headings.scores()
        ],
        rows=[row for entry in entries.values() for row in entry.rows],
        runs=[entries[name].rows[0] for name in order],
        curves=[series for name in order if with_curves for series in entries[name].curves],
        verdict=verdict,
        warnings=[*(w for e in every for w in e.warnings()), *headings.warnings(), *warnings],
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


def _change(table: ScoreTable, column: Column, epoch: int, final: int) -> Estimate | None:
    """Estimate a held-out score's change from the final checkpoint, if its noise is known."""
    rows = [table.epochs.index(each) for each in (epoch, final)]
    if epoch == final or column.kind != "held_out" or not column.known[rows].all():
        return None
    change = column.values[rows[0]] - column.values[rows[1]]
    if not column.has_known_noise:
        return Estimate(value=change)
    variance = KnownNoise.of(column).of_difference(*(column.known[:row].sum() for row in rows))
    return Gaussian(change, np.sqrt(variance)).estimate()


def _ranked(
    entries: dict[str, Entry], headings: Headings
) -> tuple[list[str], str | None, list[str]]:
    """Give the entries their differences, and return their order, the verdict and its limits."""

    def contenders(*, smoothed: bool) -> RunSet:
        return RunSet.of({name: e.contender(smoothed=smoothed) for name, e in entries.items()})

    if len((run_set := contenders(smoothed=False)).candidates) < 2:
        return [*entries], None, []
    has_seeds = any(len(entry.tables) > 1 for entry in entries.values())
    try:
        verdict = Verdict(contenders(smoothed=True) if has_seeds else run_set)
        behind = Differences(run_set, smoothed=False).from_candidate(verdict.order[0])
    except InputError as error:
        return [*entries], None, [str(error)]
    best, *_ = ranked = [run_set.candidates[number] for number in verdict.order]
    for number, candidate in zip(verdict.order, ranked, strict=True):
        row = entries[candidate.run].rows[0]
        row.difference = behind.at(number).estimate()
        row.differences = {} if candidate is best else _by_task(best, candidate, headings)
        if row.differences and len(run_set.benchmarks) == 1:  # then the two are one quantity
            only = best.columns[run_set.benchmarks[0]]
            row.differences[headings.of(only)] = behind.at(number).times(only.sign).estimate()
    selection = verdict.applied_to(make_selection(verdict.best.table, assess=False))
    order = [*dict.fromkeys([*(candidate.run for candidate in ranked), *entries])]
    return order, Summary(selection).verdict, [notice.text for notice in verdict.limits()]


def _by_task(best: RunCandidate, other: RunCandidate, headings: Headings) -> dict[str, Estimate]:
    first, second = (
        {
            headings.of(column): Score(candidate, column)
            for column in candidate.table.columns.values()
            if _is_a_score(column) and column.known[candidate.row]
        }
        for candidate in (best, other)
    )
    shared = (name for name in first if name in second)
    return {name: from_the_first([first[name], second[name]]).at(1).estimate() for name in shared}
