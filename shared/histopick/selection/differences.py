"""The entrants' mean scores, and the covariance of their errors.

An error that runs share, such as the luck of one test set, cancels in their differences.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from histopick.arrays import Array
from histopick.selection.curves import LEAST_POINTS, Curve
from histopick.selection.entrants import Entrant, Field
from histopick.tables.table import Column

LEAST_ERROR = 1e-4  # of a score, since rounded ones can agree exactly
ASSUMED_ERROR = 0.01  # of a score, where a few points with no standard error are all there is


@dataclass(frozen=True)
class Score:
    """Of one entrant, on one benchmark."""

    entrant: Entrant
    column: Column

    @property
    def curve(self) -> Curve:
        return self.entrant.posterior.curves[self.column]

    @property
    def place(self) -> int:
        """Among the checkpoints that have it."""
        return int(self.column.known[: self.entrant.row].sum())

    @property
    def measured(self) -> float:
        return float(self.column.values[self.entrant.row])

    @property
    def smoothed(self) -> float:
        """Its neighbours take the luck out of having been chosen."""
        return float(self.curve.mean_at(np.array([self.entrant.recommended.epoch]))[0])

    @property
    def is_assumed(self) -> bool:
        known = self.curve.known
        has_noise = known.shared.any() or known.own.any() or self.column.repeated is not None
        return not has_noise and self.column.protocol is None and len(known.own) < LEAST_POINTS

    def variance(self, *, smoothed: bool) -> float:
        """Apart from the resampled test set's."""
        if self.entrant.table.replicates and self.column.stderr is None:
            return (
                LEAST_ERROR * self.measured
            ) ** 2  # their spread is added for all benchmarks at once
        curve, own = self.curve, self.curve.known.own[self.place]
        if self.column.resampled is not None:  # then the scatter is the checkpoints' own
            return float(own + smoothed * curve.scatter**2)
        least = (ASSUMED_ERROR * self.measured) ** 2 if self.is_assumed else 0
        values = self.column.values[self.column.known]
        if self.is_assumed and len(values) > 2:  # a fit to so few takes their zigzag for the curve
            least = max(least, np.square(np.diff(values, 2)).mean() / 6)
        if not smoothed or len(values) < LEAST_POINTS:
            return float(max(own + curve.scatter**2, least))
        # What of a stated error does not show between checkpoints is common to them, and stays.
        visible = np.square(
            values - curve.mean_at(np.array(self.entrant.table.epochs)[self.column.known])
        )
        spread = curve.spread_at(np.array([self.entrant.recommended.epoch]))
        return float(np.square(spread).sum() + max(0, own - visible.sum() / (len(values) - 2)))


class Differences:
    """In common units, where higher is better.

    The benchmarks' errors are taken as independent, unless seeds or folds show how they move.
    """

    def __init__(self, field: Field, *, smoothed: bool) -> None:
        self.scores = [
            [Score(e, e.columns[name]) for e in field.entrants] for name in field.benchmarks
        ]
        # (benchmarks, entrants), each in its own unit.
        self.values = np.array(
            [
                [s.column.sign * (s.smoothed if smoothed else s.measured) for s in row]
                for row in self.scores
            ]
        )
        self.unit, self.means = field.unit, (self.values / field.units[:, None]).mean(axis=0)
        each = np.array([_covariance(row, smoothed) for row in self.scores])
        self.covariance = (each / field.units[:, None, None] ** 2).sum(axis=0) / len(each) ** 2
        if replicated := [n for n, e in enumerate(field.entrants) if e.table.replicates]:
            spread = _between_replicates([field.entrants[n] for n in replicated], field)
            own = replicated, replicated
            self.covariance[own] = np.maximum(self.covariance[own], spread)

    def from_entrant(self, base: int, level: float) -> Array:
        """(entrants, 3): each one's difference from that one, and the ends of its interval."""
        shared, apart = self.covariance[base], self.means - self.means[base]
        reach = NormalDist().inv_cdf((1 + level) / 2) * np.sqrt(
            (self.covariance.diagonal() - 2 * shared + shared[base]).clip(min=0)
        )
        return np.asarray(self.unit * np.column_stack([apart, apart - reach, apart + reach]))


def _covariance(scores: Sequence[Score], smoothed: bool) -> Array:
    variances = [score.variance(smoothed=smoothed) for score in scores]
    shared = [score.curve.known.shared[score.place] for score in scores]
    if len({*map(len, shared)}) > 1:
        return np.diag([v + own @ own for v, own in zip(variances, shared, strict=True)])
    return np.asarray(np.diag(variances) + np.array(shared) @ np.array(shared).T)


def _between_replicates(entrants: list[Entrant], field: Field) -> Array:
    """Of the mean score. One spread serves all, since a run's own few seeds may agree by chance."""
    residuals = []
    for entrant in entrants:
        columns = [entrant.columns[name] for name in field.benchmarks]
        apart = [c.sign * (np.asarray(c.repeated) - c.values)[:, entrant.row] for c in columns]
        residuals.append((np.nan_to_num(apart) / field.units[:, None]).mean(axis=0))
    counts, (labels, *others) = (
        np.array([*map(len, residuals)]),
        {tuple(e.table.replicates) for e in entrants},
    )
    freedom = (counts - 1).sum()
    if len(entrants) > 1 and not others and labels[0].startswith("fold"):
        residuals = [*(residuals - np.mean(residuals, axis=0))]  # a hard fold is so for every run
        freedom -= counts[0] - 1
    widening = 1 + 1.21 / freedom + 1.5 / freedom**2 + 2.8 / freedom**3.8  # Student's t over z
    return np.asarray(widening**2 * np.square(np.concatenate(residuals)).sum() / freedom / counts)
