"""Uncertainty: an estimate with its error, and what is known of a column's noise."""

from dataclasses import dataclass
from itertools import combinations
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from histopick._utils.arrays import Array
from histopick.schemas.selections import Estimate
from histopick.tables.companions import MOST_CORRELATION, deviations, paired_variance
from histopick.tables.table import Column


class Gaussian(NamedTuple):
    """Estimates as they are computed. Every interval of a selection is made from one."""

    mean: Array
    std: Array

    def at(self, index: Any) -> "Gaussian":
        return Gaussian(self.mean[index], self.std[index])

    def times(self, factor: float) -> "Gaussian":
        return Gaussian(self.mean * factor, self.std * abs(factor))

    def interval(self, level: float) -> tuple[Any, Any]:
        reach = NormalDist().inv_cdf((1 + level) / 2) * self.std
        return self.mean - reach, self.mean + reach

    def estimate(self) -> Estimate:
        """Return its one value, with the 95% interval."""
        low, high = self.interval(0.95)
        return Estimate(value=float(self.mean), low=float(low), high=float(high))


def widening(freedom: float) -> float:
    """Give Student's t over z at 95%, as a series, since the API's image has no scipy."""
    return float(1 + 1.21 / freedom + 1.5 / freedom**2 + 2.8 / freedom**3.8)


@dataclass(frozen=True)
class KnownNoise:
    """Each array has a value for each point. The paired noise is a Markov chain along them."""

    total: Array  # the variance of a score by itself
    paired: Array  # the variance that is left when it is compared with the run's other scores
    correlation: Array  # of the paired noise with the previous point's

    @classmethod
    def none(cls, points: int) -> "KnownNoise":
        return cls(np.zeros(points), np.zeros(points), np.zeros(points))

    @classmethod
    def of(cls, column: Column) -> "KnownNoise":
        """Read it at the rows that have a value."""
        rows = column.known
        total = _filled(column.stderr, rows) ** 2
        if column.replicates:
            stack = np.array([*column.replicates.values()])[:, rows]
            total += paired_variance(deviations(stack, column.values[rows])) / len(stack)
        paired = total if column.paired is None else _filled(column.paired, rows) ** 2
        return cls(total, paired, _filled(column.correlation, rows).clip(0, MOST_CORRELATION))

    @property
    def typical(self) -> float:
        """Return the standard deviation of one point, less what moves all points alike."""
        return float(np.sqrt(self.paired.mean()))

    def of_difference(self, first: int, second: int) -> float:
        """Give the variance of the difference between two points."""
        first, second = sorted((first, second))
        both, correlation = self.paired[[first, second]], self.correlation[first + 1 : second + 1]
        return float(both.sum() - 2 * correlation.prod() * np.sqrt(both.prod()))

    @property
    def of_a_pair(self) -> float:
        """Return one score's share of the variance of its difference from any other."""
        some = range(0, len(self.paired), 1 + len(self.paired) // 12)
        return float(np.mean([self.of_difference(*pair) for pair in combinations(some, 2)]) / 2)

    def of_block_means(self, starts: Array) -> Array:
        """Give the covariance of the means of the blocks of neighbours that begin at `starts`."""
        sizes = np.diff(starts, append=len(self.paired))
        if not self.correlation.any():
            return np.diag(np.add.reduceat(self.paired, starts) / sizes**2)
        blocks = np.arange(len(starts)).repeat(sizes)
        weights = np.zeros((len(blocks), len(starts)))  # (points, blocks)
        weights[np.arange(len(blocks)), blocks] = np.sqrt(self.paired) / sizes[blocks]
        carried = weights.copy()  # each point's own, and what reaches it from the earlier ones
        for point in range(1, len(blocks)):
            carried[point] += self.correlation[point] * carried[point - 1]
        half = weights.T @ carried
        return np.asarray(half + half.T - weights.T @ weights)


def _filled(values: Array | None, rows: Array) -> Array:
    """Take those rows, with the median in place of a gap, or zeros if there is no value."""
    if values is None or not (is_given := np.isfinite(values[rows])).any():
        return np.zeros(rows.sum())
    return np.where(is_given, values[rows], np.median(values[rows][is_given]))
