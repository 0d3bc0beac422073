"""Which checkpoints to give the costly benchmarks, when not all can have them."""

from collections.abc import Collection
from typing import Any

import numpy as np

from histopick._utils.arrays import Array
from histopick.errors import InputError
from histopick.schemas.selections import BENCHMARK_ROLES, Axis, ColumnNames, TableOptions
from histopick.tables.reading import read_table
from histopick.tables.table import Column, MetricTable

FIRST_ROUND = 5
# So few points cannot show these, so they are set as for a typical run.
WARP, LENGTH, SIGNAL_TO_NOISE = 0.6, 0.7, 100
UCB_BETA = 0.5  # standard deviations


def suggest(
    table: Any,
    budget: int = 10,
    *,
    classification: ColumnNames = (),
    segmentation: ColumnNames = (),
    other: ColumnNames = (),
    rank: ColumnNames = (),
    ignore: ColumnNames = (),
    lower: ColumnNames = (),
    axis: Axis | None = None,
) -> list[int]:
    """Return the epochs to measure next, or none once the budget is spent. Missing scores are NaN.

    `budget` is how many checkpoints may be measured in all. `table`, `classification`,
    `segmentation`, `other`, `rank`, `ignore`, `lower` and `axis` are as for `select`.

    >>> table = {"epoch": range(1, 11), "crc_f1": [None] * 10}
    >>> histopick.suggest(table, budget=2)
    [5, 10]
    """
    if not isinstance(budget, int | np.integer) or budget < 1:
        raise InputError(f"The budget must be a number of checkpoints, and is {budget!r}.")
    options = TableOptions.among(locals())
    metrics = read_table(table, options)
    if not _benchmarks(metrics):
        raise InputError("The table has no benchmark. Add a column such as crc_f1, empty at first.")
    return next_round(metrics, int(budget), metrics.epochs)


def next_round(
    table: MetricTable, budget: int, available: Collection[int], tried: Collection[int] = ()
) -> list[int]:
    """Choose first a spread over the run; then, one at a time, the epoch that may be best."""
    epochs = np.array(table.epochs)
    scores = np.array([column.sign * column.values for column in _benchmarks(table)])
    present = np.isfinite(scores)
    if present.all():
        return []
    is_spent = present[~present.all(axis=1)].any(axis=0) | np.isin(epochs, list(tried))
    is_open = ~is_spent & np.isin(epochs, list(available))
    for column in table.voting("rank"):
        is_open &= column.known  # or it cannot be picked
    if (left := min(budget - is_spent.sum(), is_open.sum())) <= 0:
        return []
    if left == is_open.sum():
        return list(epochs[is_open].tolist())

    means = np.where(present.all(axis=0), np.where(present, scores, 0).mean(axis=0), np.nan)
    if (lacking := min(left, FIRST_ROUND - np.isfinite(means).sum())) > 0:
        chosen = []
        for share in np.arange(lacking, 0, -1) / lacking:  # the first epochs are never the best
            distances = np.abs(epochs - epochs[0] - share * np.ptp(epochs))
            chosen.append(np.where(is_open, distances, np.inf).argmin())
            is_open[chosen[-1]] = False
        return sorted(epochs[chosen].tolist())
    return [int(epochs[np.where(is_open, _upper_bound(epochs, means), -np.inf).argmax()])]


def _upper_bound(epochs: Array, means: Array) -> Array:
    """Return the upper bound of a Gaussian process through the means that are not NaN."""
    known, time = np.isfinite(means), ((epochs - epochs[0]) / np.ptp(epochs)) ** WARP
    # In units of the noise's variance. The constant stands for an unknown level.
    prior = SIGNAL_TO_NOISE * (100 + np.exp(-(((time[:, None] - time[known]) / LENGTH) ** 2) / 2))
    inverse = np.linalg.inv(prior[known] + np.eye(known.sum()))
    centred = means[known] - means[known].mean()
    noise = np.sqrt(centred @ inverse @ centred / (known.sum() - 1))
    std = np.sqrt((prior.max() - ((prior @ inverse) * prior).sum(axis=1)).clip(min=0))
    return np.asarray(prior @ inverse @ centred + UCB_BETA * noise * std)


def _benchmarks(table: MetricTable) -> list[Column]:
    """List the benchmarks, empty ones too."""
    return [column for column in table.columns.values() if column.role in BENCHMARK_ROLES]
