"""The paper's algorithm, on complete columns whose rows are in epoch order."""

from dataclasses import dataclass

import numpy as np

from histopick._utils.arrays import Array

# Sums that are equal on paper can differ in their last bits. They are ties.
TIE = 1e-9


@dataclass(frozen=True)
class Vote:
    nominees: Array  # (benchmarks, rank metrics): the row that each pair puts forward
    merit: Array  # (rows,): the sum of scaled benchmark scores

    def winner(self) -> int:
        rows = np.unique(self.nominees)
        return int(rows[first_best(self.merit[rows])])

    def ranking(self) -> list[int]:
        """Return the candidate rows, the winner first."""
        remaining = np.unique(self.nominees).tolist()
        ranked = []
        while remaining:
            ranked.append(remaining.pop(int(first_best(self.merit[remaining]))))
        return ranked


def vote(benchmarks: Array, ranks: Array) -> Vote:
    """Run steps 2 to 4 on (rows, N) scores and (rows, M) rank metrics; higher is better."""
    benchmarks, ranks = min_max(benchmarks), min_max(ranks)
    pair_sums = benchmarks[:, :, None] + ranks[:, None, :]
    return Vote(nominees=first_best(pair_sums), merit=benchmarks.sum(axis=1))


def closeness_to_one(alpha: Array) -> Array:
    """Do step 1. It rounds, so that 0.9 and 1.1 are equally close."""
    return np.asarray(-np.abs(alpha - 1).round(12))


def min_max(columns: Array) -> Array:
    """Scale each column to [0, 1]; a constant one becomes 0."""
    shifted = columns - columns.min(axis=0)
    span = shifted.max(axis=0)
    scaled: Array = shifted / np.where(span > 0, span, 1)
    return scaled


def first_best(values: Array) -> Array:
    """Return the earliest row that holds the maximum."""
    return np.asarray((values >= values.max(axis=0) - TIE).argmax(axis=0))
