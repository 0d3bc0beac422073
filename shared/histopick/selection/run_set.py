"""The checkpoints that several runs put forward, and the scores by which they can be compared."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from histopick._utils.text import listed, truncated_list
from histopick.errors import InputError
from histopick.schemas.selections import Recommendation
from histopick.selection.curves import Curves
from histopick.selection.posterior import Posterior, posterior_of
from histopick.selection.recommendation import recommend
from histopick.selection.votes import Votes
from histopick.tables.names import key
from histopick.tables.percent import SURELY_PERCENT, in_fractions
from histopick.tables.table import Column, MetricTable

UNLIKE_UNITS = 20  # times as large


@dataclass(frozen=True)
class RunCandidate:
    run: str
    posterior: Posterior
    recommended: Recommendation

    @property
    def table(self) -> MetricTable:
        return self.posterior.curves.table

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
    def of(cls, tables: Mapping[str, MetricTable]) -> "RunSet":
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

    def warnings(self) -> Iterator[str]:
        if self.unscored:
            yield f"Left out {truncated_list(self.unscored)}, with no benchmark score."
        for obstacle in filter(None, self._obstacles.values()):
            yield f"The choice among runs leaves out a benchmark: {obstacle}."
        scored = {e.run: e.table.branch for e in self.candidates}
        if {"student", "teacher"} <= {*scored.values()}:
            teachers = truncated_list(run for run, name in scored.items() if name == "teacher")
            yield f"For {teachers} the teacher was scored, and elsewhere the student."

    @cached_property
    def _obstacles(self) -> dict[str, str | None]:
        every = {name: e.columns[name].name for e in self.candidates for name in e.voters}
        return {name: self._obstacle(name, spelling) for name, spelling in every.items()}

    def _obstacle(self, name: str, spelling: str) -> str | None:
        if lacking := [e.run for e in self.candidates if name not in e.voters]:
            return f"{spelling} has no vote in {truncated_list(lacking)}"
        if self.is_alike(name):
            sizes = {e.run: abs(e.columns[name].values[e.row]) for e in self.candidates}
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
            own, both = other.columns[name].protocol, f"{first.run} and {other.run}"
            if (own is None) != (usual.protocol is None):
                return f"{spelling} was computed by histopick for only one of {both}"
            if own and usual.protocol and own != usual.protocol:
                parts = [
                    k for k in {**own, **usual.protocol} if own.get(k) != usual.protocol.get(k)
                ]
                return f"the protocols of {spelling} in {both} differ in {listed(parts)}"
        return f"{spelling} is not better the same way in every run"
