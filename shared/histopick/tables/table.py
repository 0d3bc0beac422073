"""A table of scores, and each column's record: whether it votes, as what, and which way."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from histopick._utils.arrays import Array
from histopick._utils.text import truncated_list
from histopick.errors import InputError
from histopick.schemas.common import Axis, Notice, Position
from histopick.schemas.selections import (
    BENCHMARK_ROLES,
    ColumnKind,
    Columns,
    Direction,
    Role,
    TableOptions,
)
from histopick.tables import companions, names


class Floor(NamedTuple):
    """What the same architecture scores with random weights."""

    value: float
    resampled: Array  # on the same resampled test sets as the checkpoints; empty if there are none


@dataclass(frozen=True, eq=False)
class Column:
    name: str
    values: Array  # one for each row, NaN where there is none
    role: Role
    direction: Direction
    kind: ColumnKind = "metric"
    title: str = ""  # its name without what marks it as extra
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
    floor: Floor | None = None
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
class ScoreTable:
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
    notices: list[Notice] = field(default_factory=list)
    model: str | None = None  # the name of its one row, if that is no checkpoint of a run
    branch: str | None = None  # whose scores were computed
    derived: set[str] = field(default_factory=set)  # the columns made from its seeds or folds
    is_searched: bool = False  # its gaps are those that `--budget auto` left on purpose
    is_numbered: bool = True  # if not, `epochs` were made up from the files

    def at(self, epoch: int) -> Position:
        return Position(self.axis, int(epoch))

    def voting(self, *roles: Role) -> list[Column]:
        return [c for c in self.columns.values() if c.role in roles and c.votes]

    def benchmarks(self) -> list[Column]:
        return self.voting(*BENCHMARK_ROLES)

    def roles(self) -> dict[str, Role]:
        return {name: c.role if c.votes else "ignored" for name, c in self.columns.items()}

    def directions(self) -> dict[str, Direction]:
        return {name: c.direction for name, c in self.columns.items() if c.votes}

    def causes_of_gaps(self) -> dict[str, list[int]]:
        """Return the epochs that lack a benchmark's score, by each known cause."""
        causes = defaultdict(set)
        for column in self.benchmarks():
            for epoch in compress(self.epochs, ~column.known):
                if (cause := self.gaps.get((epoch, column.name), "")).startswith("("):
                    causes[cause.strip("()")].add(epoch)
        return {cause: sorted(epochs) for cause, epochs in causes.items()}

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


def make_columns(values: Mapping[str, Array], stated: Stated) -> dict[str, Column]:
    """Make the record of each column. Nothing after this looks for a meaning in a prefix.

    A run's own scores pass here too, so that its exported table gives the same answer as the run.
    """
    # A score that is empty leaves its benchmark's vote to the next.
    filled = [name for name, column in values.items() if np.isfinite(column).any()]
    roles = assign_roles(values, stated.roles) | assign_roles(filled, stated.roles)
    by_key = {names.key(name): column for name, column in values.items()}
    errors, replicates = standard_errors(values), companions.replicates_in(by_key)
    columns = {}
    for name, column in values.items():
        key = names.key(name)
        stderr, own = values.get(errors.get(name, "")), replicates.get(key, {})
        if own and stderr is not None:
            spread = companions.stderr_of_mean(own)
            stderr = None if np.allclose(stderr, spread, atol=0, equal_nan=True) else stderr
        numbers = by_key.get(companions.dataset_column(key), np.empty(0))
        columns[name] = Column(
            name,
            column,
            roles[name],
            stated.directions.get(name) or names.direction(name, roles[name]),
            kind=_kind(key),
            title="loss" if _kind(key) == "loss" else name.removeprefix("extra_"),
            stderr=stderr,
            paired=by_key.get(key + companions.PAIRED),
            correlation=by_key.get(key + companions.CORRELATION),
            replicates=own,
            dataset=next(iter(numbers[np.isfinite(numbers)].tolist()), None),
        )
    return columns


def _kind(key: str) -> ColumnKind:
    if companions.NAMES.fullmatch(key):
        return "noise"
    if key.startswith(("held_out_", "heldout_")):
        return "noise" if names.score_of_stderr(key) else "held_out"
    if key in ("loss", "train_loss"):
        return "loss"
    return "extra" if key.startswith("extra_") else "metric"


def standard_errors(columns: Collection[str]) -> dict[str, str]:
    """Return the `NAME_stderr` of each column that has one."""
    by_score = {score: name for name in columns if (score := names.score_of_stderr(name))}
    return {name: by_score[names.key(name)] for name in columns if names.key(name) in by_score}


def with_options(stated: Stated, options: TableOptions, columns: Collection[str]) -> Stated:
    """Add what the column flags ask for, under the columns' own spellings."""
    asked: dict[Role, list[str]] = {
        "classification": options.classification,
        "segmentation": options.segmentation,
        "other": options.other,
        "rank": options.rank,
        "ignored": options.ignore,
    }
    flagged: dict[str, Role] = {}
    for role, typed_names in asked.items():
        for typed in typed_names:
            for name in _find(typed, columns, or_benchmark=role == "ignored"):
                if flagged.setdefault(name, role) != role:
                    raise InputError(f"Column {name!r} cannot be both {flagged[name]} and {role}.")
    lower = [name for typed in options.lower for name in _find(typed, columns)]
    roles = assign_roles(columns, stated.roles | flagged)
    # To say which way a column is better is to want it counted.
    counted: dict[str, Role] = {name: "other" for name in lower if roles[name] == "ignored"}
    return Stated(
        stated.roles | counted | flagged, stated.directions | dict.fromkeys(lower, "lower")
    )


def assign_roles(columns: Iterable[str], stated: Mapping[str, Role]) -> dict[str, Role]:
    """Give each column a role.

    Stated roles stand. The rest come from the names, with one score per benchmark.

    To ignore the score that would vote is to ignore its benchmark: no other takes its place.
    """
    meanings = {column: names.meaning(column) for column in columns}
    roles = {column: stated.get(column, meanings[column].role) for column in meanings}
    chosen = {column for column, role in stated.items() if role != "ignored"}

    preference = list(names.SCORES)
    scores = [c for c in meanings if meanings[c].measure in names.SCORES]
    scores.sort(key=lambda c: (c not in chosen, preference.index(meanings[c].measure), c.lower()))
    scored: set[tuple[Role, str]] = set()
    for column in scores:
        role = roles[column] if column in chosen else meanings[column].role
        benchmark = (role, meanings[column].benchmark)
        if benchmark in scored and column not in chosen:
            roles[column] = "ignored"
        scored.add(benchmark)
    return roles


def _find(typed: str, columns: Collection[str], *, or_benchmark: bool = False) -> list[str]:
    if typed in columns:
        return [typed]
    if len(matches := [c for c in columns if names.key(c) == names.key(typed)]) == 1:
        return matches
    if or_benchmark and (scores := [c for c in columns if names.is_of_benchmark(c, typed)]):
        return scores
    kind = "column or benchmark" if or_benchmark else "column"
    raise InputError(
        f"No {kind} is named {typed!r}. The columns are: {truncated_list(columns, 30)}."
    )
