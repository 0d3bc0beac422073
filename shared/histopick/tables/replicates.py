"""One table from those of a run's seeds or folds."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import compress

import numpy as np

from histopick._utils.text import truncated_list
from histopick.errors import InputError
from histopick.schemas.selections import BENCHMARK_ROLES
from histopick.tables import companions, names
from histopick.tables.axes import FOOTERS
from histopick.tables.columns import make_columns, standard_errors
from histopick.tables.table import MetricTable

SHORT = 0.75  # of the longest. A seed that ends before is left out, or it would end the others too


def averaged(tables: Mapping[str, MetricTable], kind: str, source: str) -> MetricTable:
    """Average seeds or folds. A mean of only some would jump, so what one lacks is a gap."""
    if len(tables) == 1:
        return next(iter(tables.values()))
    labels, warnings = _usable(tables, kind)
    first, every = tables[labels[0]], [tables[label] for label in labels]
    if len(every) == 1:
        return replace(first, warnings=[*first.warnings, *warnings])
    if len({table.axis for table in every}) > 1:
        raise InputError(f"{source}: its {kind}s do not all go by {first.axis}. Give --axis.")
    epochs = sorted({epoch for table in every for epoch in table.epochs})
    stacks = {
        name: np.full((len(every), len(epochs)), np.nan)
        for table in every
        for name in table.columns
        if name not in table.derived
    }
    for number, table in enumerate(every):
        for name in table.columns.keys() - table.derived:
            stacks[name][number, np.searchsorted(epochs, table.epochs)] = table.columns[name].values
    means, replicates = {}, {}
    for name, stack in stacks.items():
        # A benchmark may have fewer folds than another.
        having = np.isfinite(stack).any(axis=1) | np.isnan(stack).all()
        means[name] = stack[having].mean(axis=0)
        replicates[name] = dict(compress(zip(labels, stack, strict=True), having))
    columns, stated = make_columns(means, first.stated), standard_errors(means)
    scores = [name for name, column in columns.items() if column.role in BENCHMARK_ROLES]
    derived = {}
    for name, own in replicates.items():
        may_vote = name in scores or names.meaning(name).role in BENCHMARK_ROLES
        if may_vote and len(own) > 1:
            if name not in stated:
                derived[name + companions.STDERR] = companions.stderr_of_mean(own)
            derived |= {companions.replicate_column(name, kind, n): row for n, row in own.items()}
    scored = [name for name in scores if np.isfinite(stacks[name]).any()]
    if scored and not any(np.isfinite(means[name]).any() for name in scored):
        raise InputError(
            f"{source}: its {kind}s have no scored {first.axis} in common, so they cannot be "
            "averaged. "
            f"To compare each one's best, leave out the {first.axis} column."
        )
    warnings += [warning for table in every for warning in table.warnings]
    warnings.append(f"Scores are the means of {len(every)} {kind}s ({truncated_list(labels)}).")
    is_partial = [np.isfinite(stacks[n]).any(axis=0) & np.isnan(means[n]) for n in scores]
    if lacking := np.array(epochs)[np.any(is_partial, axis=0) if scores else []].tolist():
        warnings.append(
            f"Not every {kind} has each score at {first.axis} {truncated_list(lacking)}, "
            "so those scores are left out."
        )
    files = {
        e: file for e, file in first.files.items() if all(t.files.get(e) == file for t in every)
    }
    return replace(
        first,
        epochs=epochs,
        columns=make_columns(means | derived, first.stated),
        files=files,
        derived={*derived},
        warnings=[*dict.fromkeys(warnings)],
    )


def _usable(tables: Mapping[str, MetricTable], kind: str) -> tuple[list[str], list[str]]:
    """Return the labels of the usable replicates, and warnings of the others."""
    labels = sorted(label for label in tables if label.casefold() not in FOOTERS) or sorted(tables)
    ends = {label: max(tables[label].epochs, default=0) for label in labels}
    longest = max(labels, key=ends.__getitem__)
    is_a_curve = len(tables[longest].epochs) > 1
    short = [label for label in labels if is_a_curve and ends[label] < SHORT * ends[longest]]
    warnings = [
        f"The {kind} {label} is left out, since it ends at {tables[label].axis} {ends[label]}."
        for label in short
    ]
    if summaries := [label for label in tables if label not in labels]:
        warnings.append(
            f"The rows of {truncated_list(summaries)} do not stand for single {kind}s, and are "
            "left out."
        )
    return [label for label in labels if label not in short], warnings
