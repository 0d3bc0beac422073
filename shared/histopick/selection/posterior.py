"""What a run's benchmarks may truly be, taken together, at the checkpoints that have them all."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from histopick.arrays import Array
from histopick.errors import some
from histopick.selection.curves import MOST_BLOCKS, Curves, root_of
from histopick.tables.table import Column, complete_rows

MOST_CANDIDATES = 250  # of a longer run, so many are looked at, evenly spread
DRAWS = 2000
TIED_MASS = 0.9
LARGEST_PLAIN, SMALLEST_PLAIN_ERROR = 2, 0.02  # typical scores that count as they are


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
        return np.array([_unit(column) for column in self.benchmarks])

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
        return list(self.curves.epochs[self.rows[is_tied]].tolist())

    def assumptions(self) -> Iterator[str]:
        table = self.curves.table
        if left_out := [c.name for c in table.benchmarks() if c not in self.benchmarks]:
            yield (
                f"The recommendation leaves out {some(left_out)}: too few checkpoints, or only "
                "early ones, have that score beside the others."
            )
        if later := table.epochs[self.rows[-1] + 1 :]:
            yield (
                f"The recommendation takes {table.axis} {self.epochs[-1]} for the last, since "
                f"{table.axis} {some(later)} lacks a benchmark score."
            )
        if np.ptp(self.units):
            pairs = zip(self.benchmarks, self.units, strict=True)
            scaled = (f"{column.name} by {unit:g}" for column, unit in pairs if unit != 1)
            yield f"To weigh unlike scores alike, the mean gain divides {some(scaled, 10)}."
        if len(self.candidates) < len(self.rows):
            yield f"The recommendation is among {MOST_CANDIDATES} checkpoints, evenly spread."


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


def _unit(column: Column) -> float:
    """1 for a share. A percentage, or an error in its own units, gets a power of ten."""
    typical = float(np.median(np.abs(column.values[column.known])))
    is_tiny = column.direction == "lower" and 0 < typical < SMALLEST_PLAIN_ERROR
    if typical > LARGEST_PLAIN or is_tiny:
        return float(10.0 ** math.ceil(math.log10(typical / LARGEST_PLAIN)))
    return 1
