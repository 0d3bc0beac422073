"""The checkpoints that several runs put forward, and the scores by which they can be compared.

An error that runs share, such as the luck of one test set, cancels in their differences.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from histopick._utils.arrays import Array
from histopick._utils.text import listed, truncated_list
from histopick.errors import InputError
from histopick.schemas.common import Notice
from histopick.schemas.selections import Recommendation
from histopick.selection.curves import LEAST_POINTS, Curve, Curves
from histopick.selection.noise import Gaussian, widening
from histopick.selection.posterior import Posterior, posterior_of
from histopick.selection.recommendation import recommend
from histopick.selection.votes import Votes
from histopick.tables.companions import deviations
from histopick.tables.names import key
from histopick.tables.numbers import SURELY_PERCENT, in_fractions
from histopick.tables.table import Column, ScoreTable

UNLIKE_UNITS = 20  # times as large
LEAST_ERROR = 1e-4  # of a score, since rounded ones can agree exactly
ASSUMED_ERROR = 0.01  # of a score, where a few points with no standard error are all there is


@dataclass(frozen=True)
class RunCandidate:
    run: str
    posterior: Posterior
    recommended: Recommendation

    @property
    def table(self) -> ScoreTable:
        return self.posterior.curves.table

    @property
    def label(self) -> str:
        return self.table.model or self.run

    @cached_property
    def row(self) -> int:
        return self.table.epochs.index(self.recommended.epoch)

    @cached_property
    def columns(self) -> dict[str, Column]:
        return {key(name): column for name, column in self.table.columns.items()}

    @cached_property
    def voters(self) -> list[str]:
        """Return the keys of the benchmarks that chose its checkpoint."""
        return [key(column.name) for column in self.posterior.benchmarks]

    @cached_property
    def replicates(self) -> list[str]:
        """Return the seeds or folds that its scores are the means of."""
        return sorted({label for c in self.posterior.benchmarks for label in c.replicates})


@dataclass(frozen=True)
class RunSet:
    candidates: list[RunCandidate]
    unscored: list[str]  # the runs that have nobody to put forward

    @classmethod
    def of(cls, tables: Mapping[str, ScoreTable]) -> "RunSet":
        posteriors = {
            run: posterior_of(Curves(in_fractions(table))) for run, table in tables.items()
        }
        candidates = [
            RunCandidate(run, own, recommend(own)) for run, own in posteriors.items() if own
        ]
        return cls(candidates, [run for run, own in posteriors.items() if not own])

    @cached_property
    def benchmarks(self) -> list[str]:
        """Return the keys of the benchmarks that every run has, measured alike."""
        shared = [name for name in self._obstacles if not self._obstacles[name]]
        if not shared:
            raise InputError(
                "These runs cannot be compared, since no benchmark was measured alike in all: "
                f"{truncated_list(self._obstacles.values(), 3, '; ')}. Score them alike."
            )
        return shared

    @cached_property
    def votes(self) -> Votes:
        """Weight the benchmarks once for all runs, from their scores laid end to end."""
        pooled = []
        for name in self.benchmarks:
            columns = [candidate.columns[name] for candidate in self.candidates]
            pooled.append(replace(columns[0], values=np.concatenate([c.values for c in columns])))
        return Votes.of(pooled)

    def is_alike(self, name: str) -> bool:
        first, *others = (candidate.columns.get(name) for candidate in self.candidates)
        return first is not None and all(
            c and (c.protocol, c.direction) == (first.protocol, first.direction) for c in others
        )

    def warnings(self) -> Iterator[Notice]:
        if self.unscored:
            yield Notice(
                "unscored_run",
                f"Left out {truncated_list(self.unscored)}, with no benchmark score.",
            )
        for obstacle in filter(None, self._obstacles.values()):
            yield Notice(
                "unlike_benchmark", f"The choice among runs leaves out a benchmark: {obstacle}."
            )
        scored = {e.label: e.table.branch for e in self.candidates}
        if {"student", "teacher"} <= {*scored.values()}:
            teachers = truncated_list(run for run, name in scored.items() if name == "teacher")
            yield Notice(
                "unlike_branches",
                f"For {teachers} the teacher was scored, and elsewhere the student.",
            )

    @cached_property
    def _obstacles(self) -> dict[str, str | None]:
        every = {name: e.columns[name].name for e in self.candidates for name in e.voters}
        return {name: self._obstacle(name, spelling) for name, spelling in every.items()}

    def _obstacle(self, name: str, spelling: str) -> str | None:
        if lacking := [e.label for e in self.candidates if name not in e.voters]:
            return f"{spelling} has no vote in {truncated_list(lacking)}"
        if self.is_alike(name):
            sizes = {e.label: abs(e.columns[name].values[e.row]) for e in self.candidates}
            small, large = min(sizes, key=sizes.__getitem__), max(sizes, key=sizes.__getitem__)
            is_stated = self.candidates[0].columns[name].protocol is not None
            if (
                not is_stated
                and sizes[small] <= 1
                and UNLIKE_UNITS * sizes[small] < sizes[large] > SURELY_PERCENT
            ):
                return f"{spelling} seems to be in percent in {large}, and not in {small}"
            return None
        first, *others = self.candidates
        usual = first.columns[name]
        for other in others:
            own, both = other.columns[name].protocol, f"{first.label} and {other.label}"
            if (own is None) != (usual.protocol is None):
                return f"{spelling} was computed by histopick for only one of {both}"
            if own and usual.protocol and own != usual.protocol:
                parts = listed(differences([usual.protocol, own]))
                return f"the protocols of {spelling} in {both} differ in {parts}"
        return f"{spelling} is not better the same way in every run"


def differences(protocols: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Name each setting in which protocols differ, with its values."""
    for name in dict.fromkeys(name for protocol in protocols for name in protocol):
        values = [protocol.get(name) for protocol in protocols]
        if all(isinstance(value, Mapping) for value in values):
            yield from differences([value or {} for value in values])
        elif any(value != values[0] for value in values):
            is_a_digest = name in ("data", "details")
            shown = listed("unset" if value is None else value for value in values)
            yield "their data" if is_a_digest else f"{name} ({shown})"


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
        each = np.array([_errors(row, smoothed) for row in self.scores])
        own, shared = votes.variance(each / votes.units[:, None, None, None] ** 2)
        if replicated := [n for n, e in enumerate(run_set.candidates) if e.replicates]:
            spread = _between_replicates([run_set.candidates[n] for n in replicated], run_set)
            own[replicated, replicated] = np.maximum(own[replicated, replicated], spread)
        self.covariance = own + shared

    def from_candidate(self, base: int) -> Gaussian:
        """Estimate each candidate's difference from `base`."""
        return _from_one(self.means, self.covariance, base).times(self.unit)


def from_the_first(scores: Sequence[Score]) -> Gaussian:
    """Estimate the differences of measured scores of one task, in its own unit."""
    measured = np.array([score.measured for score in scores])
    return _from_one(measured, np.sum(_errors(scores, smoothed=False), axis=0), 0)


def _from_one(means: Array, covariance: Array, base: int) -> Gaussian:
    variances = covariance.diagonal() - 2 * covariance[base] + covariance[base, base]
    return Gaussian(means - means[base], np.sqrt(variances.clip(min=0)))


def _errors(scores: Sequence[Score], smoothed: bool) -> tuple[Array, Array]:
    """Return the covariance of the scores' own errors, and that which their test set gives."""
    own = np.diag([score.variance(smoothed=smoothed) for score in scores])
    shared = [score.resampled for score in scores]
    if len({*map(len, shared)}) > 1:
        return own, np.diag([each @ each for each in shared])
    return own, np.array(shared) @ np.array(shared).T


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
    spread = np.square(np.concatenate(residuals)).sum() / freedom
    return np.asarray(widening(freedom) ** 2 * spread / counts)
