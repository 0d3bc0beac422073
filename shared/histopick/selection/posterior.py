"""What a run's benchmarks may truly be, taken together, at the checkpoints that have them all."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from histopick.arrays import Array
from histopick.selection.curves import MOST_BLOCKS, Curves, root_of
from histopick.tables.table import Column, complete_rows
from histopick.text import truncated_list

MOST_CANDIDATES = 250  # of a longer run, so many are looked at, evenly spread
DRAWS = 2000
TIED_MASS = 0.9
SMALLEST_PLAIN, LARGEST_PLAIN = 0.1, 2  # typical scores that count as they are
TINY_ERROR = 0.02


@dataclass(frozen=True)
class Posterior:
    """Scores here are in common units, and higher is better."""

    curves: Curves
    benchmarks: list[Column]
    rows: Array  # of the table

    @cached_property
    def candidates(self) -> Array:
        """The rows that are looked at. The last is the final checkpoint."""
        places = np.linspace(0, len(self.rows) - 1, min(len(self.rows), MOST_CANDIDATES))
        return np.asarray(self.rows[places.round().astype(int)])

    @property
    def epochs(self) -> Array:
        return np.asarray(self.curves.epochs[self.candidates])

    @cached_property
    def units(self) -> Array:
        """(benchmarks,): what each was divided by."""
        sizes = np.array([_typical(column) for column in self.benchmarks])
        is_percent = [column.direction == "higher" for column in self.benchmarks] & (sizes <= 100)
        units = np.where(
            sizes <= LARGEST_PLAIN, 1, np.where(is_percent, 100, sizes / LARGEST_PLAIN)
        )
        # If all are tiny, so is a gain that matters.
        return np.asarray(units * min(1, sizes.max() / SMALLEST_PLAIN or 1))

    @cached_property
    def means(self) -> Array:
        """(benchmarks, candidates)"""
        means = [c.sign * self.curves[c].mean_at(self.epochs) for c in self.benchmarks]
        return np.asarray(np.array(means) / self.units[:, None])

    @cached_property
    def _spreads(self) -> list[Array]:
        pairs = zip(self.benchmarks, self.units, strict=True)
        return [self.curves[column].spread_at(self.epochs) / unit for column, unit in pairs]

    def gains(self, over: int = -1) -> tuple[Array, Array]:
        """The means and standard deviations of the gains over a candidate, shaped like `means`."""
        doubts = [np.linalg.norm(spread - spread[over], axis=1) for spread in self._spreads]
        return self.means - self.means[:, [over]], np.array(doubts)

    def mean_gain(self, over: int = -1) -> tuple[Array, Array]:
        """The same for the mean of the benchmarks, whose noise is taken as independent."""
        gains, doubts = self.gains(over)
        return gains.mean(axis=0), np.linalg.norm(doubts, axis=0) / len(doubts)

    @cached_property
    def draws(self) -> Array:
        """(draws, candidates): mean scores that could be the true ones."""
        root = root_of(np.sum([spread @ spread.T for spread in self._spreads], axis=0))
        normals = np.random.default_rng(0).normal(size=(DRAWS, len(root)))
        return np.asarray(self.means.mean(axis=0) + normals @ root.T / len(self.benchmarks))

    @cached_property
    def spikes(self) -> list[int]:
        """The epochs whose scores were set aside as noise, and would otherwise be the best."""
        epochs = self.curves.epochs[self.rows]
        measured = np.array([c.sign * c.values[self.rows] for c in self.benchmarks]).T / self.units
        is_ahead = measured.mean(axis=1) > self.means.mean(axis=0).max()
        set_aside = [epoch for column in self.benchmarks for epoch in self.curves[column].spikes]
        return list(epochs[is_ahead & np.isin(epochs, set_aside)].tolist())

    def tied_with(self, row: int) -> list[int]:
        """That row's epoch, and the fewest that hold the best mean score with 90% probability."""
        is_best = self.draws >= self.draws.max(axis=1, keepdims=True) - 1e-12
        chances = (is_best / is_best.sum(axis=1, keepdims=True)).mean(axis=0)
        # A long curve cannot tell the neighbours of one block apart.
        block = np.arange(len(self.rows)) * min(len(self.rows), MOST_BLOCKS) // len(self.rows)
        mass = np.bincount(block[np.searchsorted(self.rows, self.candidates)], chances)
        likeliest = np.sort(mass)[::-1]
        least = likeliest[np.searchsorted(likeliest.cumsum(), TIED_MASS - 1e-9)]
        is_tied = (mass >= least - 1e-12)[block] | (self.rows == row)
        is_tied |= np.isin(self.curves.epochs[self.rows], self.spikes)
        return list(self.curves.epochs[self.rows[is_tied]].tolist())

    def assumptions(self) -> Iterator[str]:
        table = self.curves.table
        if left_out := [c.name for c in table.benchmarks() if c not in self.benchmarks]:
            yield (
                f"The recommendation leaves out {truncated_list(left_out)}: too few checkpoints, "
                "or only early ones, have that score together with the other benchmarks'."
            )
        if later := table.epochs[self.rows[-1] + 1 :]:
            yield (
                f"The recommendation takes {table.axis} {self.epochs[-1]} for the last "
                f"checkpoint, since a benchmark's score is missing at {table.axis} "
                f"{truncated_list(later)}."
            )
        if self.spikes:
            yield (
                f"A lone high score at {table.axis} {truncated_list(self.spikes)} was "
                "taken for noise, since "
                "its neighbours do not bear it out. If it is real, that checkpoint is the best."
            )
        errors = [c for c in self.benchmarks if c.direction == "lower"]
        if self.units.min() >= 1 and (tiny := [c.name for c in errors if _typical(c) < TINY_ERROR]):
            yield (
                "The benchmarks' gains are averaged without scaling, so the small values of "
                f"{truncated_list(tiny)} have little say."
            )
        if np.ptp(self.units):
            pairs = zip(self.benchmarks, self.units, strict=True)
            scaled = (f"{column.name} by {unit:.3g}" for column, unit in pairs if unit != 1)
            yield (
                "The scores are in different units. Before they are averaged, histopick divides "
                f"{truncated_list(scaled, 10)}."
            )
        if len(self.candidates) < len(self.rows):
            yield (
                f"The run is so long that the recommendation is among {MOST_CANDIDATES} "
                "checkpoints, evenly spread."
            )


def posterior_of(curves: Curves) -> Posterior | None:
    """With as many benchmarks as still leave checkpoints to compare, late ones among them."""
    benchmarks = curves.table.benchmarks()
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


def _typical(column: Column) -> float:
    return float(np.median(np.abs(column.values[column.known])))
