"""Which columns of a table vote, as what, and which way."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from histopick._utils.arrays import Array
from histopick._utils.text import truncated_list
from histopick.errors import InputError
from histopick.schemas.selections import Role, TableOptions
from histopick.tables import companions, names
from histopick.tables.table import Column, Stated


def make_columns(values: Mapping[str, Array], stated: Stated) -> dict[str, Column]:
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
            stderr=stderr,
            paired=by_key.get(key + companions.PAIRED),
            correlation=by_key.get(key + companions.CORRELATION),
            replicates=own,
            dataset=next(iter(numbers[np.isfinite(numbers)].tolist()), None),
        )
    return columns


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
