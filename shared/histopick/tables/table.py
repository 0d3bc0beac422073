"""A metric table in memory."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from histopick._utils.arrays import Array
from histopick.schemas.selections import BENCHMARK_ROLES, Axis, Columns, Direction, Role


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    values: Array  # one for each row, NaN where there is none
    role: Role
    direction: Direction
    # These five come from its companion columns.
    stderr: Array | None = None
    paired: Array | None = None
    correlation: Array | None = None
    replicates: Mapping[str, Array] = field(default_factory=dict)  # by seed or fold
    dataset: float | None = None  # a number that other scores of its dataset have too
    # Of a score that histopick computed: (resamples, rows) on resampled test sets,
    resampled: Array | None = None
    repeated: Array | None = None  # and (repeats, rows) for each split and seed,
    protocol: Mapping[str, Any] | None = None  # and what it was measured with.
    is_label_free: bool = False  # so a rank metric or a diagnostic, whether or not it votes

    @property
    def known(self) -> Array:
        return np.isfinite(self.values)

    @property
    def votes(self) -> bool:
        """Tell whether it votes.

        With no value at all it cannot, or it would exclude every checkpoint.
        """
        return self.role != "ignored" and bool(self.known.any())

    @property
    def has_known_noise(self) -> bool:
        return self.stderr is not None or bool(self.replicates)

    @property
    def sign(self) -> int:
        """Return what turns a rise into a gain."""
        return -1 if self.direction == "lower" else 1


@dataclass
class Stated:
    """What is known of some columns, whatever their names suggest."""

    roles: dict[str, Role] = field(default_factory=dict)
    directions: dict[str, Direction] = field(default_factory=dict)


@dataclass
class MetricTable:
    epochs: list[int]  # ascending and unique; steps, if that is the axis
    columns: dict[str, Column]
    axis: Axis = "epoch"
    stated: Stated = field(default_factory=Stated)
    files: dict[int, str] = field(default_factory=dict)
    weights: dict[int, str] = field(default_factory=dict)
    # Why an (epoch, column) has no value, where that is known.
    gaps: dict[tuple[int, str], str] = field(default_factory=dict)
    # The score at each site, for an (epoch, column) whose dataset names sites.
    sites: dict[tuple[int, str], dict[str, float | None]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    branch: str | None = None  # whose scores were computed
    derived: set[str] = field(default_factory=set)  # the columns made from its seeds or folds
    is_numbered: bool = True  # if not, `epochs` were made up from the files

    def voting(self, *roles: Role) -> list[Column]:
        return [c for c in self.columns.values() if c.role in roles and c.votes]

    def benchmarks(self) -> list[Column]:
        return self.voting(*BENCHMARK_ROLES)

    def roles(self) -> dict[str, Role]:
        return {name: c.role if c.votes else "ignored" for name, c in self.columns.items()}

    def directions(self) -> dict[str, Direction]:
        return {name: c.direction for name, c in self.columns.items() if c.votes}

    def to_columns(self) -> Columns:
        return {
            "epoch": list(self.epochs),
            **{
                name: [value if math.isfinite(value) else None for value in column.values.tolist()]
                for name, column in self.columns.items()
            },
        }


def complete_rows(columns: list[Column]) -> Array:
    """Find the rows that have a value in each column."""
    return np.flatnonzero(np.all([column.known for column in columns], axis=0))
