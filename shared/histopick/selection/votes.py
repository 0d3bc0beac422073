"""How much each benchmark counts in the mean score: its unit, and its share of a vote."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from histopick.arrays import Array
from histopick.tables import names
from histopick.tables.table import Column

SMALLEST_PLAIN, LARGEST_PLAIN = 0.1, 2  # typical scores that count as they are
ERROR_RATE = 0.2  # an error of any unit counts as much as an error rate of this size
COPY_TOLERANCE = 1e-3  # relative, so that a rounded copy is one too


def scale_of(column: Column) -> float:
    """Give the value that counts as much as an accuracy of 1.

    An error has no natural unit, so it counts by its relative change, as does a very large score.
    """
    size = _typical(column)
    if _is_an_error(column):
        return (size or 1) / ERROR_RATE
    return 1 if size <= LARGEST_PLAIN else 100 if size <= 100 else size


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

        scaled = np.array([column.sign * column.values for column in benchmarks]) / units[:, None]
        named = [names.scored_data_of(column.name) for column in benchmarks]
        datasets, counts = np.arange(len(benchmarks)), np.ones(len(benchmarks))
        for (a, first), (b, second) in combinations(enumerate(benchmarks), 2):
            is_copy = np.allclose(scaled[a], scaled[b], COPY_TOLERANCE, 0, equal_nan=True)
            if is_copy:  # the one whose noise is known stays
                counts[a if second.has_known_noise > first.has_known_noise else b] = 0
            is_numbered_alike = first.dataset is not None and first.dataset == second.dataset
            if is_copy or is_numbered_alike or (named[a] and named[a] == named[b]):
                datasets[datasets == datasets[b]] = datasets[a]
        shares = counts / np.bincount(datasets, counts)[datasets]
        return cls(units, shares / shares.sum(), datasets)

    @property
    def unit(self) -> float:
        """What turns a mean in common units back into the scores' own, if they share one."""
        counted = self.units[self.weights > 0]
        return 1.0 if np.ptp(counted) else float(counted[0])

    def mean(self, values: Array) -> Array:
        """Average over the first axis, which has an entry for each benchmark."""
        return np.asarray(np.tensordot(self.weights, values, 1))

    def variance(self, variances: Array) -> Array:
        """Give the variance of that mean. Datasets err apart, and the scores of one together."""
        return np.asarray(self.mean(variances) / len({*self.datasets}))


def _is_an_error(column: Column) -> bool:
    return column.direction == "lower" or names.meaning(column.name).measure == "error"


def _typical(column: Column) -> float:
    sizes = np.abs(column.values[column.known])
    return float(np.median(sizes) or sizes.max())
