"""The classes and sites that lost between two checkpoints, from their test items' predictions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from histopick._utils.arrays import Array
from histopick._utils.text import listed
from histopick.schemas.common import Position
from histopick.schemas.datasets import Index
from histopick.schemas.explanations import Loss, Losses, Mistake
from histopick.scores.scorer import FEW_GROUPS, PerItem
from histopick.selection.noise import Gaussian

RISK = 0.05  # that any one of all the intervals is wrong
MOST_NAMED, MOST_MISTAKES = 3, 12


class Part(NamedTuple):
    kind: Literal["class", "site", "whole"]
    name: str
    rows: Array  # of the tested items


@dataclass(frozen=True)
class Paired:
    """One benchmark's stored samples at two checkpoints, which were tested on the same items."""

    name: str
    dataset: int
    index: Index
    classes: list[str] | None
    before: PerItem
    after: PerItem
    merits: tuple[Array, Array]  # of each sample, where higher is better

    @cached_property
    def _tested(self) -> tuple[Array, Array, Array]:
        """Return the items, a sample of each, and the mean change over the repeats that test it."""
        change = self.merits[1] - self.merits[0]
        known = np.flatnonzero(np.isfinite(change))
        items, first, which = np.unique(self.before["items"][known], True, True)
        return items, known[first], np.bincount(which, change[known]) / np.bincount(which)

    def parts(self) -> Iterator[Part]:
        items, samples, _ = self._tested
        yield Part("whole", "", np.arange(len(items)))
        for label in np.unique(labels := self.before["labels"][samples]) if self.classes else ():
            yield Part("class", self._class(label), np.flatnonzero(labels == label))
        sites = np.array(self.index.sites or [""] * len(self.index.paths))[items]
        for site in named if len(named := sorted({*sites.tolist()} - {""})) > 1 else ():
            yield Part("site", site, np.flatnonzero(sites == site))

    def change(self, part: Part) -> Gaussian:
        """Estimate the mean change, where a patient's items may all move together."""
        changes = self._tested[2][part.rows]
        mean, count = changes.sum() / max(1, len(changes)), max(1, len(changes))
        variance = changes @ changes  # McNemar's, by which a few items prove nothing
        if self.index.groups:
            groups = np.unique(self._groups[part.rows], return_inverse=True)[1]
            totals = np.bincount(groups, changes - mean)
            between = totals @ totals * len(totals) / max(1, len(totals) - 1)
            # As in the bootstrap: alone, so few groups would show too little spread.
            variance = variance + between if len(totals) < FEW_GROUPS else max(variance, between)
        return Gaussian(mean, np.sqrt(variance) / count)

    def mistakes(self, parts: Sequence[Part]) -> Iterator[Mistake]:
        """Yield items that went from right to wrong in every repeat, from each part in turn."""
        items, samples, changes = self._tested
        lost = [part.rows[changes[part.rows] == -1][:MOST_MISTAKES] for part in parts]
        in_turn = sorted(
            (turn, n, row) for n, own in enumerate(lost) for turn, row in enumerate(own)
        )
        for row in [*dict.fromkeys(row for *_, row in in_turn)][:MOST_MISTAKES]:
            yield Mistake(
                benchmark=self.name,
                dataset=self.dataset,
                item=items[row],
                label=self._class(self.after["labels"][samples[row]]),
                predicted=self._class(self.after["decided"][samples[row]]),
            )

    @cached_property
    def _groups(self) -> Array:
        return np.array(self.index.groups)[self._tested[0]]

    def _class(self, number: int) -> str:
        return (self.classes or [])[number]


def merit_of(samples: PerItem, score: str, sign: int) -> Array | None:
    """Say how good each sample's prediction was, if that can be said of one by itself."""
    if {"labels", "decided"} <= samples.keys():
        return np.asarray(samples["labels"] == samples["decided"], float)
    return sign * samples[score] if score in samples and samples[score].ndim == 1 else None


def losses_in(benchmarks: Sequence[Paired], since: Position) -> Losses:
    """Find what surely lost. The intervals are Bonferroni's, over all that is looked at."""
    parts = [[*benchmark.parts()] for benchmark in benchmarks]
    level, found = 1 - RISK / max(1, sum(map(len, parts))), Losses()
    for benchmark, own in zip(benchmarks, parts, strict=True):
        estimates = sorted(((benchmark.change(p), p) for p in own), key=lambda pair: pair[0].mean)
        lost = [(change, part) for change, part in estimates if change.interval(level)[1] < 0]
        named = [
            Loss(
                benchmark=benchmark.name,
                kind=part.kind,
                name=part.name,
                items=len(part.rows),
                change=float(change.mean),
                interval=change.interval(level),
            )
            for change, part in lost
            if part.kind != "whole"
        ]
        found.parts += named
        if benchmark.classes:
            shown = [part for _, part in lost if part.kind != "whole" or not named]
            found.mistakes += benchmark.mistakes(shown[:MOST_NAMED])
    found.parts.sort(key=lambda loss: loss.change)
    for name in dict.fromkeys(loss.benchmark for loss in found.parts):
        found.sentences.append(_sentence([p for p in found.parts if p.benchmark == name], since))
    return found


def _sentence(losses: list[Loss], since: Position) -> str:
    places = [
        f"{preposition} {listed(names[:MOST_NAMED])}"
        for kind, preposition in (("class", "on"), ("site", "at"))
        if (names := [loss.name for loss in losses if loss.kind == kind])
    ]
    return f"Since {since}, {losses[0].benchmark} loses most {', and '.join(places)}."
