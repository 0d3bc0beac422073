"""The paper's results table."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy.orm import Session

from histopick.files import digest_of
from histopick.schemas.comparisons import ComparedColumn, ComparedRow, Comparison
from histopick.schemas.selections import BENCHMARK_ROLES, Estimate
from histopick.schemas.suites import HELD_OUT
from histopick.selection.ranking import rank
from histopick.selection.selecting import make_selection
from histopick.tables.table import Column, MetricTable
from histopick.text import truncated_list
from histopick_store.models import Run
from histopick_store.reconcile import is_provisional
from histopick_store.results import computed_names, run_table


class _Column(NamedTuple):
    name: str
    in_table: Column

    @property
    def measurement_spec(self) -> Mapping[str, Any] | None:
        """None for what the user reported."""
        return self.in_table.protocol

    @property
    def protocol(self) -> str | None:
        return digest_of(self.measurement_spec)[:8] if self.measurement_spec else None


def compare(db: Session, named: Mapping[str, Run], *, from_first: bool) -> Comparison:
    runs = named.values()
    warnings = [f"{r.name} is provisional: scores are due." for r in runs if is_provisional(db, r)]
    tables = {run: run_table(db, run, resampled=True) for run in runs}
    columns = {run: list(_columns(run, table)) for run, table in tables.items()}
    kinds: dict[str, dict[str | None, _Column]] = defaultdict(dict)
    for column in (column for own in columns.values() for column in own):
        kinds[column.name][column.protocol] = column

    def heading(column: _Column) -> str:
        is_plain = column.protocol and len(kinds[column.name]) == 1
        return column.name if is_plain else f"{column.name} ({column.protocol or 'reported'})"

    rows = []
    for name, run in named.items():
        for pick, epoch in _epochs(table := tables[run]):
            row = table.epochs.index(epoch)
            cells = {heading(c): _estimate(c.in_table, row) for c in columns[run]}
            scores = {name: estimate for name, estimate in cells.items() if estimate}
            rows.append(ComparedRow(run=name, pick=pick, epoch=epoch, axis=run.axis, scores=scores))
    ordered = sorted(kinds, key=lambda name: name.startswith(HELD_OUT))
    if reported := [
        name for name in ordered if any(not c.measurement_spec for c in kinds[name].values())
    ]:
        warnings.append(
            f"{truncated_list(reported)}: not measured by histopick, "
            "so perhaps not alike in every run."
        )
    leading = {row.run: row for row in reversed(rows)}  # its recommendation, if it has one
    ranking = rank({name: tables[run] for name, run in named.items()}, from_first=from_first)
    for name, difference in ranking.differences.items():
        leading[name].difference = difference
    return Comparison(
        runs=[leading[name] for name in {**ranking.differences, **named} if name in leading],
        verdict=ranking.verdict,
        columns=[
            ComparedColumn(
                name=heading(c),
                held_out=name.startswith(HELD_OUT),
                direction=c.in_table.direction,
                protocol=c.protocol,
            )
            for name in ordered
            for c in kinds[name].values()
        ],
        rows=rows,
        warnings=warnings
        + [w for name in ordered for w in _warnings(name, [*kinds[name].values()])]
        + ranking.warnings,
    )


def _columns(run: Run, table: MetricTable) -> Iterator[_Column]:
    for evaluation in run.evaluations:
        if (scoring := evaluation.scoring).role != "rank":
            yield _Column(
                f"{evaluation.name}_{scoring.score}",
                table.columns[evaluation.metric_names[scoring.score]],
            )
    computed = computed_names(run)
    for name, role in table.roles().items():
        is_score = role in BENCHMARK_ROLES or name.startswith(HELD_OUT)
        if is_score and name not in computed:
            yield _Column(name, table.columns[name])


def _epochs(table: MetricTable) -> list[tuple[str, int]]:
    if len(table.epochs) < 2:
        return [("reference", epoch) for epoch in table.epochs]
    choices = make_selection(table, assess=False).choices().items()
    picks: list[tuple[str, int]] = [(name, choice.epoch) for name, choice in choices]
    return [*picks, ("final", max(table.weights or table.epochs))]


def _estimate(column: Column, row: int) -> Estimate | None:
    if not np.isfinite(value := column.values[row]):
        return None
    if column.resampled is None or np.isnan(column.resampled[:, row]).all():
        return Estimate(value=value)
    low, high = np.nanpercentile(column.resampled[:, row], [2.5, 97.5])
    return Estimate(value=value, low=low, high=high)


def _warnings(name: str, kinds: list[_Column]) -> Iterator[str]:
    known = [kind.measurement_spec for kind in kinds if kind.measurement_spec]
    if len(known) > 1:
        keys = dict.fromkeys(key for spec in known for key in spec)
        differing = [k for k in keys if any(spec.get(k) != known[0].get(k) for spec in known)]
        yield (
            f"{name} has a column for each protocol, "
            f"since they differ in {truncated_list(differing)}."
        )
