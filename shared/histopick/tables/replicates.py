"""One table from those of a run's seeds or folds."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from histopick.errors import InputError
from histopick.schemas.selections import BENCHMARK_ROLES
from histopick.tables.columns import make_columns, standard_errors
from histopick.tables.table import MetricTable
from histopick.text import truncated_list


def averaged(tables: Mapping[str, MetricTable], source: str) -> MetricTable:
    """A mean of only some would jump with their luck, so a score that one lacks is a gap."""
    labels = sorted(tables)
    first, every = tables[labels[0]], [tables[label] for label in labels]
    if len(every) == 1:
        return first
    if len({table.axis for table in every}) > 1:
        raise InputError(
            f"{source}: its seeds or folds do not all go by {first.axis}. Give --axis."
        )
    epochs = sorted({epoch for table in every for epoch in table.epochs})
    stacks = {
        name: np.full((len(every), len(epochs)), np.nan)
        for table in every
        for name in table.columns
    }
    for number, table in enumerate(every):
        for name, column in table.columns.items():
            stacks[name][number, np.searchsorted(epochs, table.epochs)] = column.values
    means = {name: stack.mean(axis=0) for name, stack in stacks.items()}
    columns, stated = make_columns(means, first.stated), standard_errors(means)
    scores = [name for name, column in columns.items() if column.role in BENCHMARK_ROLES]
    spreads = {
        f"{name}_stderr": stacks[name].std(axis=0, ddof=1) / np.sqrt(len(every))
        for name in scores
        if name not in stated
    }
    columns |= make_columns(spreads, first.stated)
    columns |= {name: replace(columns[name], repeated=stacks[name]) for name in scores}
    warnings = [warning for table in every for warning in table.warnings]
    warnings.append(
        f"Scores are the means of {len(every)} seeds or folds ({truncated_list(labels)})."
    )
    is_partial = [np.isfinite(stacks[n]).any(axis=0) & np.isnan(means[n]) for n in scores]
    if lacking := np.array(epochs)[np.any(is_partial, axis=0) if scores else []].tolist():
        warnings.append(
            f"Not every seed or fold has each score at {first.axis} {truncated_list(lacking)}, "
            "so those scores are left out."
        )
    files = {
        e: file for e, file in first.files.items() if all(t.files.get(e) == file for t in every)
    }
    return replace(
        first,
        epochs=epochs,
        columns=columns,
        files=files,
        warnings=[*dict.fromkeys(warnings)],
        replicates=labels,
    )
