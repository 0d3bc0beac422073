"""The candidates' mean scores, and the covariance of their errors.

An error that runs share, such as the luck of one test set, cancels in their differences.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from histopick._utils.arrays import Array
from histopick.selection.curves import LEAST_POINTS, Curve
from histopick.selection.run_set import RunCandidate, RunSet
from histopick.tables.companions import deviations
from histopick.tables.table import Column

LEAST_ERROR = 1e-4  # of a score, since rounded ones can agree exactly
ASSUMED_ERROR = 0.01  # of a score, where a few points with no standard error are all there is


@dataclass(frozen=True)
class Score:
    """Of one candidate, on one benchmark."""

    candidate: RunCandidate
    column: Column

    @property
    def curve(self) -> Curve:
        return self.candidate.posterior.curves[self.column]

    @property
    def place(self) -> int:
        """Return the chosen checkpoint's place among those that have this score."""
        return int(self.column.known[: self.candidate.row].sum())

    @property
    def measured(self) -> float:
        return float(self.column.values[self.candidate.row])

    @property
    def smoothed(self) -> float:
        """Return the score on its curve, where its neighbours take the luck out of being chosen."""
        return float(self.curve.mean_at(np.array([self.candidate.recommended.epoch]))[0])

    @property
    def is_assumed(self) -> bool:
        is_short = self.column.known.sum() < LEAST_POINTS
        return is_short and self.column.protocol is None and not self.column.has_known_noise

    @property
    def resampled(self) -> Array:
        """Return its deviations on the resampled test sets, which its protocol's runs all share."""
        if self.column.resampled is None:
            return np.zeros(0)
        row = [self.candidate.row]
        return np.asarray(deviations(self.column.resampled[:, row], self.column.values[row])[0])

    def variance(self, *, smoothed: bool) -> float:
        """Give its variance, apart from that of the resampled test set."""
        if self.column.replicates and self.column.stderr is None:
            # Their spread is added for all benchmarks at once.
            return (LEAST_ERROR * self.measured) ** 2
        curve = self.curve
        own = max(0, curve.known.total[self.place] - self.resampled @ self.resampled)
        if self.column.resampled is not None or self.column.paired is not None:
            return float(own + smoothed * curve.scatter**2)  # which is the checkpoints' own
        least = (ASSUMED_ERROR * self.measured) ** 2 if self.is_assumed else 0
        values = self.column.values[self.column.known]
        if self.is_assumed and len(values) > 2:  # a fit to so few takes their zigzag for the curve
            least = max(least, np.square(np.diff(values, 2)).mean() / 6)
        if not smoothed or len(values) < LEAST_POINTS:
            return float(max(own + curve.scatter**2, least))
        # What of a stated error does not show between checkpoints is common to them, and stays.
        visible = np.square(
            values - curve.mean_at(np.array(self.candidate.table.epochs)[self.column.known])
        )
        spread = curve.spread_at(np.array([self.candidate.recommended.epoch]))
        return float(np.square(spread).sum() + max(0, own - visible.sum() / (len(values) - 2)))


class Differences:
    """In common units, where higher is better.

    The datasets' errors are taken as independent, unless seeds or folds show how they move.
    """

    def __init__(self, run_set: RunSet, *, smoothed: bool) -> None:
        self.scores = [
            [Score(e, e.columns[name]) for e in run_set.candidates] for name in run_set.benchmarks
        ]
        # (benchmarks, candidates), each in its own unit.
        self.values = np.array(
            [
                [s.column.sign * (s.smoothed if smoothed else s.measured) for s in row]
                for row in self.scores
            ]
        )
        votes = run_set.votes
        self.unit, self.means = votes.unit, votes.mean(self.values / votes.units[:, None])
        each = np.array([_covariance(row, smoothed) for row in self.scores])
        self.covariance = votes.variance(each / votes.units[:, None, None] ** 2)
        if replicated := [n for n, e in enumerate(run_set.candidates) if e.replicates]:
            spread = _between_replicates([run_set.candidates[n] for n in replicated], run_set)
            own = replicated, replicated
            self.covariance[own] = np.maximum(self.covariance[own], spread)

    def from_candidate(self, base: int, level: float) -> Array:
        """Return each candidate's difference from `base`, and its interval, as (candidates, 3)."""
        shared, apart = self.covariance[base], self.means - self.means[base]
        reach = NormalDist().inv_cdf((1 + level) / 2) * np.sqrt(
            (self.covariance.diagonal() - 2 * shared + shared[base]).clip(min=0)
        )
        return np.asarray(self.unit * np.column_stack([apart, apart - reach, apart + reach]))


def _covariance(scores: Sequence[Score], smoothed: bool) -> Array:
    variances = [score.variance(smoothed=smoothed) for score in scores]
    shared = [score.resampled for score in scores]
    if len({*map(len, shared)}) > 1:
        return np.diag([v + own @ own for v, own in zip(variances, shared, strict=True)])
    return np.asarray(np.diag(variances) + np.array(shared) @ np.array(shared).T)


def _between_replicates(candidates: list[RunCandidate], run_set: RunSet) -> Array:
    """Estimate the mean score's noise between replicates.

    One spread serves all, since a run's own few seeds may agree by chance.
    """
    residuals = []
    for candidate in candidates:
        columns = [candidate.columns[name] for name in run_set.benchmarks]
        apart = [
            [
                c.sign * (c.replicates.get(n, c.values) - c.values)[candidate.row]
                for n in candidate.replicates
            ]
            for c in columns
        ]
        residuals.append(run_set.votes.mean(np.nan_to_num(apart) / run_set.votes.units[:, None]))
    counts, (labels, *others) = (
        np.array([*map(len, residuals)]),
        {tuple(e.replicates) for e in candidates},
    )
    freedom = (counts - 1).sum()
    if len(candidates) > 1 and not others and labels[0].startswith("fold"):
        residuals = [*(residuals - np.mean(residuals, axis=0))]  # a hard fold is so for every run
        freedom -= counts[0] - 1
    widening = 1 + 1.21 / freedom + 1.5 / freedom**2 + 2.8 / freedom**3.8  # Student's t over z
    return np.asarray(widening**2 * np.square(np.concatenate(residuals)).sum() / freedom / counts)
