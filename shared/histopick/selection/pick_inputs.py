"""The checkpoints and the columns that one of the paper's picks is made from."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from histopick._utils.arrays import Array
from histopick.schemas.selections import PickName, Role
from histopick.selection import dual_metric
from histopick.selection.curves import LEAST_POINTS, Curves
from histopick.tables.table import Column, complete_rows

ROLES_BY_PICK: dict[PickName, tuple[Role, ...]] = {
    "all_round": ("classification", "segmentation"),
    "classification": ("classification",),
    "segmentation": ("segmentation",),
}


@dataclass(frozen=True, eq=False)
class PickInputs:
    name: PickName
    curves: Curves
    benchmarks: list[Column]
    ranks: list[Column]
    rows: Array  # of the table: those that have a value in every column

    @property
    def columns(self) -> list[Column]:
        return self.benchmarks + self.ranks

    @property
    def epochs(self) -> Array:
        return np.asarray(self.curves.epochs[self.rows])

    @property
    def has_curves(self) -> bool:
        return len(self.rows) >= LEAST_POINTS

    @property
    def final(self) -> int:
        """Return the table's last row with every benchmark score."""
        return int(complete_rows(self.benchmarks)[-1])

    def values(self, *, smooth: bool = False) -> Array:
        """Return the values as (rows, columns)."""
        if smooth and self.has_curves:
            return np.column_stack([self.curves[c].mean_at(self.epochs) for c in self.columns])
        return np.column_stack([column.values[self.rows] for column in self.columns])

    def vote(self, values: Array, without: int | None = None) -> dual_metric.Vote:
        """Hold the vote on an array like that of `values`, perhaps without one benchmark."""
        oriented = values * [column.sign for column in self.columns]
        near_one = [column.direction == "near_one" for column in self.columns]
        oriented[:, near_one] = dual_metric.closeness_to_one(values[:, near_one])
        scores, ranks = np.hsplit(oriented, [len(self.benchmarks)])
        return dual_metric.vote(scores if without is None else np.delete(scores, without, 1), ranks)


def inputs_of_picks(curves: Curves) -> Iterator[PickInputs]:
    """Yield the inputs of each pick that the table has the columns for. Its rows may be none."""
    ranks = curves.table.voting("rank")
    for name, roles in ROLES_BY_PICK.items():
        if ranks and (benchmarks := curves.table.voting(*roles)):
            yield PickInputs(name, curves, benchmarks, ranks, complete_rows(benchmarks + ranks))
