"""Runs that are seeds of one recipe, as one row of means."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from histopick._utils.arrays import Array
from histopick._utils.text import listed
from histopick.errors import InputError
from histopick.selection.curves import Curves
from histopick.selection.noise import KnownNoise, widening
from histopick.selection.run_set import differences
from histopick.tables import names
from histopick.tables.companions import deviations, stderr_of_mean
from histopick.tables.table import Column, ScoreTable


def pooled(
    name: str, seeds: Mapping[str, tuple[ScoreTable, int]], *, smoothed: bool = False
) -> ScoreTable:
    """Average the runs, each at its own epoch, in the columns that all of them have there.

    `smoothed` takes the benchmarks from their curves, as the verdict does for a single run.
    """
    rows = {run: table.epochs.index(epoch) for run, (table, epoch) in seeds.items()}
    by_key = {
        run: {names.key(c.name): c for c in _columns(table, smoothed) if c.known[rows[run]]}
        for run, (table, _) in seeds.items()
    }
    columns = {}
    for key, first in next(iter(by_key.values())).items():
        if first.kind != "noise" and all(key in own for own in by_key.values()):
            each = {run: (own[key], rows[run]) for run, own in by_key.items()}
            columns[first.name] = _mean(name, each)
    table, epoch = next(iter(seeds.values()))
    return ScoreTable([epoch], columns, table.axis, model=name, branch=table.branch)


def _columns(table: ScoreTable, smoothed: bool) -> Iterator[Column]:
    curves, benchmarks = Curves(table), table.benchmarks() if smoothed else []
    for column in table.columns.values():
        if column in benchmarks:
            fitted = curves[column].mean_at(curves.epochs)
            column = replace(column, values=np.where(column.known, fitted, np.nan))
        yield column


def _mean(name: str, seeds: Mapping[str, tuple[Column, int]]) -> Column:
    """Give the mean an error that has both the luck of the test set and that of the seeds."""
    first, _ = next(iter(seeds.values()))
    protocols = [column.protocol or {} for column, _ in seeds.values()]
    if unlike := listed(
        differences(protocols) if all(protocols) else ["who scored them"] * any(protocols)
    ):
        raise InputError(
            f"{listed(seeds)} cannot be seeds of {name}, since their scores of {first.name} "
            f"differ in {unlike}. Score them alike, with the same `seed` in the config."
        )
    replicates = {f"seed_{run}": column.values[[row]] for run, (column, row) in seeds.items()}
    values = np.mean([*replicates.values()], axis=0)
    draws = [c.resampled[:, [row]] for c, row in seeds.values() if c.resampled is not None]
    resampled = np.mean(draws, axis=0) if len(draws) == len(seeds) else None
    # The seeds share their splits, so only what the test set does to each alone averages out.
    of_test = np.mean([KnownNoise.of(c).total[c.known[:row].sum()] for c, row in seeds.values()])
    if resampled is not None:
        each = np.mean([_variance(own, values) for own in draws])
        of_test = max(0, of_test - each) + _variance(resampled, values)
    of_seeds = (widening(len(seeds) - 1) * stderr_of_mean(replicates)) ** 2
    return replace(
        first,
        values=values,
        stderr=np.sqrt(of_test + of_seeds),
        replicates=replicates,
        resampled=resampled,
        paired=None,
        correlation=None,
        repeated=None,
        floor=None,
    )


def _variance(draws: Array, values: Array) -> float:
    return float(np.square(deviations(draws, values)).sum())
