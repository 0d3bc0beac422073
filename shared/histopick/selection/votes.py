"""How much each benchmark counts in the mean score: its unit, and its share of a vote."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from histopick._utils.arrays import Array
from histopick.tables import names
from histopick.tables.table import Column

SMALLEST_PLAIN, LARGEST_PLAIN = 0.1, 2  # typical scores that count as they are
ERROR_RATE = 0.2  # an error of any unit counts as much as an error rate of this size
COPY_TOLERANCE = 1e-3  # relative


def scale_of(column: Column) -> float:
    """Give the value that counts as much as an accuracy of 1.

    An error has no natural unit, so it counts by its relative change, as does a very large score.
    """
    size = _typical(column)
    if _is_an_error(column):
        return (size or 1) / ERROR_RATE
    return 1 if size <= LARGEST_PLAIN else 100 if size <= 100 else size


def ceiling_of(column: Column) -> float | None:
    """Give the best possible score, if it is a share or a percentage."""
    scale = scale_of(column)
    is_bounded = scale in (1, 100) and np.nanmax(column.values) <= scale
    return scale if is_bounded and not _is_an_error(column) else None


@dataclass(frozen=True)
class Votes:
    """Each dataset has one vote, which its scores share. A copy of a score has no share."""

    units: Array  # (benchmarks,): what each is divided by
    weights: Array  # (benchmarks,), which sum to 1
    datasets: Array  # (benchmarks,): the number of each one's dataset

    @classmethod
    def of(cls, benchmarks: Sequence[Column]) -> "Votes":
        units = np.array([scale_of(column) for column in benchmarks], float)
        is_plain = np.array([not _is_an_error(column) for column in benchmarks])
        sizes = np.array([_typical(column) for column in benchmarks]) / units
        # If all scores are tiny, so is a gain that matters.
        units[is_plain] *= min(1, sizes[is_plain].max(initial=0) / SMALLEST_PLAIN or 1)

        named, repeated = [names.scored_data_of(c.name) for c in benchmarks], copies_in(benchmarks)
        datasets = np.arange(len(benchmarks))
        for (a, first), (b, second) in combinations(enumerate(benchmarks), 2):
            is_a_copy = repeated.get(first) is second or repeated.get(second) is first
            is_numbered_alike = first.dataset is not None and first.dataset == second.dataset
            if is_a_copy or is_numbered_alike or (named[a] and named[a] == named[b]):
                datasets[datasets == datasets[b]] = datasets[a]
        counts = np.array([column not in repeated for column in benchmarks], float)
        shares = counts / np.bincount(datasets, counts)[datasets]
        return cls(units, shares / shares.sum(), datasets)

    @property
    def unit(self) -> float:
        """Return what turns a mean in common units back into the scores' own, if they share one."""
        counted = self.units[self.weights > 0]
        return 1.0 if np.ptp(counted) else float(counted[0])

    def mean(self, values: Array) -> Array:
        """Average over the first axis, which has an entry for each benchmark."""
        return np.asarray(np.tensordot(self.weights, values, 1))

    def variance(self, variances: Array) -> Array:
        """Give the variance of that mean. Datasets err apart, and the scores of one together."""
        return np.asarray(self.mean(variances) / len({*self.datasets}))


def copies_in(benchmarks: Sequence[Column]) -> dict[Column, Column]:
    """Map each column that repeats another to that one, which is the fuller and more exact."""
    originals, copies = list[Column](), {}
    for column in sorted(benchmarks, key=_detail, reverse=True):
        if original := next((each for each in originals if _repeats(column, each)), None):
            copies[column] = original
        else:
            originals.append(column)
    return copies


def _detail(column: Column) -> tuple[int, bool, bool]:
    values = column.values[column.known]
    return len(values), column.has_known_noise, not np.allclose(values, values.round(3), 0, 1e-12)


def _repeats(copy: Column, original: Column) -> bool:
    rows = copy.known & original.known
    if rows.sum() < max(2, copy.known.sum()) or copy.sign != original.sign:
        return False
    own, theirs = copy.values[rows], original.values[rows]
    unit = 1.0
    if _is_an_error(copy) and _is_an_error(original) and theirs.any():
        unit = np.abs(own).sum() / np.abs(theirs).sum()
    elif max(abs(own[-1]), abs(theirs[-1])) > LARGEST_PLAIN:
        unit = scale_of(copy) / scale_of(original)
    if abs(own[-1] - unit * theirs[-1]) > 0.01 * max(1, abs(own[-1])):  # as for most pairs
        return False
    is_rounded = any(np.allclose(own, theirs.round(places), 0, 1e-12) for places in (2, 3))
    return is_rounded or bool(np.allclose(own, unit * theirs, COPY_TOLERANCE, 0))


def _is_an_error(column: Column) -> bool:
    return column.direction == "lower" or names.meaning(column.name).measure == "error"


def _typical(column: Column) -> float:
    sizes = np.abs(column.values[column.known])
    return float(np.median(sizes) or sizes.max())
