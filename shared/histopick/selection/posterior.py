"""What a run's benchmarks may truly be, taken together, at the checkpoints that have them all."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from histopick._utils.arrays import Array
from histopick._utils.text import listed, truncated_list
from histopick.schemas.common import Notice, Position
from histopick.selection.curves import Curves, root_of
from histopick.selection.noise import Gaussian
from histopick.selection.votes import (
    Votes,
    copies_in,
)
from histopick.tables.table import Column, complete_rows

MOST_CANDIDATES = 250  # of a longer run, so many are looked at, evenly spread
DRAWS = 2000


@dataclass(frozen=True)
class Posterior:
    """Scores here are in common units, and higher is better."""

    curves: Curves
    benchmarks: list[Column]
    rows: Array  # of the table

    @cached_property
    def candidates(self) -> Array:
        """Return the rows that are looked at. The last is the final checkpoint."""
        places = np.linspace(0, len(self.rows) - 1, min(len(self.rows), MOST_CANDIDATES))
        return np.asarray(self.rows[places.round().astype(int)])

    @property
    def epochs(self) -> Array:
        return np.asarray(self.curves.epochs[self.candidates])

    def position(self, place: int) -> Position:
        return self.curves.table.at(self.epochs[place])

    @cached_property
    def votes(self) -> Votes:
        return Votes.of(self.benchmarks)

    @property
    def units(self) -> Array:
        return self.votes.units

    @cached_property
    def fitted(self) -> Array:
        """Return each candidate's mean score on the fitted curves."""
        return self.votes.mean(self.means)

    @cached_property
    def measured(self) -> Array:
        """Return each row's mean score as it was measured."""
        scores = np.array([column.sign * column.values[self.rows] for column in self.benchmarks])
        return self.votes.mean(scores / self.units[:, None])

    @cached_property
    def means(self) -> Array:
        """Return the posterior means, as (benchmarks, candidates)."""
        means = [c.sign * self.curves[c].mean_at(self.epochs) for c in self.benchmarks]
        return np.asarray(np.array(means) / self.units[:, None])

    @cached_property
    def _spreads(self) -> list[Array]:
        pairs = zip(self.benchmarks, self.units, strict=True)
        return [self.curves[column].spread_at(self.epochs) / unit for column, unit in pairs]

    def gains(self, over: int = -1) -> Gaussian:
        """Estimate the gains over a candidate, shaped like `means`."""
        doubts = [np.linalg.norm(spread - spread[over], axis=1) for spread in self._spreads]
        return Gaussian(self.means - self.means[:, [over]], np.array(doubts))

    def mean_gain(self, over: int = -1) -> Gaussian:
        """Give the same for the mean score."""
        gains, doubts = self.gains(over)
        return Gaussian(self.votes.mean(gains), np.sqrt(self.votes.variance(doubts**2)))

    @cached_property
    def draws(self) -> Array:
        """Draw mean scores that could be the true ones, as (draws, candidates)."""
        covariances = np.array([spread @ spread.T for spread in self._spreads])
        root = root_of(self.votes.variance(covariances))
        return np.asarray(
            self.fitted + np.random.default_rng(0).normal(size=(DRAWS, len(root))) @ root.T
        )

    @cached_property
    def spikes(self) -> list[int]:
        """Return the epochs whose scores were set aside as noise, and would else be the best."""
        epochs = self.curves.epochs[self.rows]
        is_ahead = self.measured > self.fitted.max()
        set_aside = [epoch for column in self.benchmarks for epoch in self.curves[column].spikes]
        return list(epochs[is_ahead & np.isin(epochs, set_aside)].tolist())

    def shared_votes(self) -> Iterator[Notice]:
        """Say which benchmarks have one vote between them."""
        names, datasets = np.array([c.name for c in self.benchmarks]), self.votes.datasets
        for dataset in dict.fromkeys(datasets):
            if len(sharing := names[datasets == dataset]) > 1:
                yield Notice(
                    "shared_vote", f"{listed(sharing)} score the same data, so they share one vote."
                )

    def assumptions(self) -> Iterator[Notice]:
        table = self.curves.table
        if left_out := [
            c.name for c in _without_partial_copies(table.benchmarks()) if c not in self.benchmarks
        ]:
            yield (
                Notice(
                    "benchmark_left_out",
                    f"The recommendation leaves out {truncated_list(left_out)}: too few "
                    "checkpoints, or only early ones, have that score together with the other "
                    "benchmarks'.",
                )
            )
        if later := table.epochs[self.rows[-1] + 1 :]:
            yield (
                Notice(
                    "last_unscored",
                    f"The recommendation takes {table.at(self.epochs[-1])} for the last "
                    f"checkpoint, since a benchmark's score is missing at {table.axis} "
                    f"{truncated_list(later)}.",
                )
            )
        if self.spikes:
            yield (
                Notice(
                    "lone_spike",
                    f"A lone high score at {table.axis} {truncated_list(self.spikes)} was "
                    "taken for noise, since "
                    "its neighbours do not bear it out. If it is real, that checkpoint is the "
                    "best.",
                )
            )
        if np.ptp(self.units):
            pairs = zip(self.benchmarks, self.units, strict=True)
            scaled = (f"{column.name} by {unit:.3g}" for column, unit in pairs if unit != 1)
            yield (
                Notice(
                    "unlike_units",
                    "The scores are in different units. Before they are averaged, histopick "
                    f"divides {truncated_list(scaled, 10)}.",
                )
            )
        if len(self.candidates) < len(self.rows):
            yield (
                Notice(
                    "thinned",
                    f"The run is so long that the recommendation is among {MOST_CANDIDATES} "
                    "checkpoints, evenly spread.",
                )
            )


def posterior_of(curves: Curves) -> Posterior | None:
    """Combine as many benchmarks as still leave checkpoints to compare, late ones among them."""
    benchmarks = _without_partial_copies(curves.table.benchmarks())
    if not benchmarks:
        return None
    scored = np.flatnonzero(np.any([column.known for column in benchmarks], axis=0))
    while True:
        rows = complete_rows(benchmarks)
        if len(benchmarks) == 1 or (
            len(rows) >= min(2, len(scored)) and rows[-1] >= np.median(scored)
        ):
            return Posterior(curves, benchmarks, rows)
        benchmarks.remove(min(benchmarks, key=lambda column: np.flatnonzero(column.known).sum()))


def _without_partial_copies(benchmarks: list[Column]) -> list[Column]:
    """Drop copies with gaps. A copy has no say, so its gaps must not leave checkpoints out."""
    copies = copies_in(benchmarks)
    return [c for c in benchmarks if c.known.sum() == copies.get(c, c).known.sum()]
