"""What is known of a column's noise before its curve is looked at."""

from dataclasses import dataclass

import numpy as np

from histopick.arrays import Array
from histopick.tables.table import Column


@dataclass(frozen=True)
class KnownNoise:
    """Its covariance between points is `shared @ shared.T + diag(own)`."""

    shared: Array  # (points, resamples): of the test sample, which all checkpoints have in common
    own: Array  # (points,): variances, of a stated standard error and of the head's seed

    @classmethod
    def none(cls, points: int) -> "KnownNoise":
        return cls(np.zeros((points, 0)), np.zeros(points))

    @classmethod
    def of(cls, column: Column) -> "KnownNoise":
        """At the rows that have a value."""
        rows = column.known
        shared, own = np.zeros((rows.sum(), 0)), np.zeros(rows.sum())
        if column.stderr is not None and (is_given := np.isfinite(column.stderr[rows])).any():
            stderr = column.stderr[rows]
            own += np.where(is_given, stderr, np.median(stderr[is_given])) ** 2
        if column.resampled is not None:
            shared = _deviations(column.resampled[:, rows], column.values[rows])
        if column.repeated is not None and len(column.repeated) > 1:
            by_seed = _deviations(column.repeated[:, rows], column.values[rows])
            # Resampling already shows as much of it as falls on single test items.
            own += max(0, _paired(by_seed) / len(column.repeated) - _paired(shared))
        return cls(shared, own)

    @property
    def typical(self) -> float:
        """The standard deviation of one point, less what moves all points alike."""
        return float(np.sqrt(_paired(self.shared) + self.own.mean()))

    def of_difference(self, first: int, second: int) -> float:
        """A variance."""
        apart = self.shared[first] - self.shared[second]
        return float(apart @ apart + self.own[first] + self.own[second])


def _deviations(draws: Array, measured: Array) -> Array:
    """(points, draws), scaled so that their product is the covariance."""
    filled = np.where(np.isfinite(draws), draws, measured)
    return np.asarray((filled - filled.mean(axis=0)).T / np.sqrt(len(draws) - 1))


def _paired(deviations: Array) -> float:
    return float(deviations.var(axis=0, ddof=1).sum()) if len(deviations) > 1 else 0
