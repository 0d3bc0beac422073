"""Take apart a table of several runs, seeds or folds, in any shape, and average its replicates."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import compress, pairwise

import numpy as np

from histopick._utils.text import truncated_list
from histopick.errors import InputError
from histopick.schemas.common import Notice
from histopick.schemas.selections import BENCHMARK_ROLES, TableOptions
from histopick.tables import companions, names
from histopick.tables.records import Cells, Records
from histopick.tables.table import ScoreTable, make_columns, standard_errors

_METRIC, _VALUE = ("metric", "metric_name", "key", "tag", "name", "variable"), ("value", "score")
_SPLIT, _TASK = ("split", "phase", "stage", "mode"), ("benchmark", "dataset", "task")
SHAPE_KEYS = _METRIC + _VALUE + _SPLIT + _TASK
FOOTERS = {"total", "sum", "mean", "average", "avg", "median", "std", "sd", "min", "max"}
RUN_KEYS = ("run", "run_name", "experiment", "model", "branch", "run_id")
REPLICATE_KEYS = ("seed", "fold")
SHORT = 0.75  # of the longest. A seed that ends before is left out, or it would end the others too


def widened(records: Records, index_keys: tuple[str, ...]) -> Records:
    """Make a long table sparse and wide. A row's split and benchmark go into its metrics' names."""
    metric, value = records.find(*_METRIC), records.find(*_VALUE)
    if metric is None or value is None:
        metric = value = None
    labels = [
        column
        for keys in (_SPLIT, _TASK)
        if (column := records.find(*keys)) and (metric or np.ptp(records.codes(column)))
    ]
    if not (metric or labels):
        return records
    index = {n: cells for n, cells in records.cells.items() if names.noun(n) in index_keys}
    scores = [value] if value else [n for n in records.cells if n not in (*index, *labels)]
    labels += [metric] if metric else []
    words = [
        records.by_row(cells.lines, np.array(cells.texts(), object), "")
        for cells in map(records.cells.__getitem__, labels)
    ]
    kinds, wide = records.codes(*labels), defaultdict(list)
    for score in scores:
        cells = records.cells[score]
        rows = np.searchsorted(records.lines, cells.lines)
        order = np.argsort(kinds[rows], kind="stable")
        for own in np.split(order, np.unique(kinds[rows][order], return_index=True)[1])[1:]:
            *prefix, name = [each[rows[own[0]]] for each in words] + ([] if metric else [score])
            if name:
                wide["_".join([*filter(None, prefix), name])].append(cells.where(own))
    merged = {name: Cells.merged(parts) for name, parts in wide.items()}
    # A metric that is named `epoch` or `step` gives that of its row.
    ordered = dict(sorted(merged.items(), key=lambda item: item[1].lines[0]))
    shared = {n: Cells.merged([index[n], ordered[n]]) for n in index.keys() & ordered.keys()}
    filled = {name: cells for name, cells in index.items() if len(cells.lines)}
    return records.with_cells(filled | ordered | shared)


def by_column(records: Records, keys: Iterable[str], index: str | None) -> dict[str, Records]:
    """Return a part for each run or seed that those columns name, or the whole under no name."""
    columns = [*filter(None, map(records.find, keys))]
    # Unlike `mean` or `max`, that is no name for a run, and a sum would beat them all.
    lasts = (records.cells[c].where(records.cells[c].lines == records.lines[-1:]) for c in columns)
    if any(names.key(cell) == "total" for last in lasts for cell in last.texts()):
        rest = {n: c.where(c.lines < records.lines[-1]) for n, c in records.cells.items()}
        records = records.with_cells(rest, records.lines[:-1])
        records.notices.append(Notice("total_row", "The last row is a total, and is left out."))
    parts = {"": records}
    for column in columns:
        divided = {name: part.split_by(column) for name, part in parts.items()}
        if any(_run_side_by_side([*own.values()], index) for own in divided.values()):
            parts = {
                f"{name} {value}".strip(): part
                for name, own in divided.items()
                for value, part in own.items()
            }
            continue
        for name, own in divided.items():
            if len(own) > 1 and (names.key(column) != "model" or len(own) < len(parts[name].lines)):
                parts[name].notices.append(
                    Notice(
                        "resumed_run",
                        f"{column} {truncated_list(own)} follow one another, so they are taken as "
                        "one run that was resumed. To compare one row of each, leave out the "
                        f"{index} column.",
                    )
                )
    return parts


def by_setting(records: Records, index_keys: tuple[str, ...]) -> dict[str, Records]:
    """Split by columns, such as `lr`, that tell apart rows that would else pass for a restart."""
    placing = [
        c for c in records.columns if names.noun(c) in (*index_keys, *REPLICATE_KEYS, *SHAPE_KEYS)
    ]
    placing = [column for column in placing if names.noun(column) not in ("value", "score")]
    places = records.codes(*placing)
    repeats = np.bincount(places)

    def may_be_a_setting(column: str) -> bool:
        meaning = names.meaning(column)
        return (
            meaning.role == "ignored"
            and not meaning.measure
            and column not in placing
            and names.noun(column) not in SHAPE_KEYS
            and len(records.cells[column].lines) == len(places)
            and records.codes(column).max() < repeats.max()
            and records.codes(*placing, column).max() > places.max()
        )

    settings = [*filter(may_be_a_setting, records.columns)] if (repeats > 1).sum() > 1 else []
    if not settings or records.codes(*placing, *settings).max() + 1 < len(places):
        return {"": records}
    records.notices.append(
        Notice(
            "runs_by_setting",
            f"Rows that differ in {truncated_list(settings)} were taken for different runs.",
        )
    )
    parts = {"": records}
    for column in settings:
        parts = {
            f"{name} {column}={value}".strip(): own
            for name, part in parts.items()
            for value, own in part.split_by(column).items()
        }
    return parts


def by_wandb_column(records: Records, options: TableOptions) -> dict[str, Records]:
    """Split Weights & Biases' `RUN - METRIC` columns, mostly with `__MIN` and `__MAX` twins."""
    present = {column.lower() for column in records.columns}
    columns = [c for c in records.columns if not c.lower().endswith(("__min", "__max"))]
    twinned = [c for c in columns if " - " in c and f"{c.lower()}__min" in present]
    runs = dict.fromkeys(c.rpartition(" - ")[0] for c in twinned) or _bare_runs(records, options)
    if not runs:
        return {"": records}
    common = {c: c for c in columns if c.rpartition(" - ")[0] not in runs}
    parts = {}
    for run in runs:
        own = {c: c.rpartition(" - ")[2] for c in columns if c.rpartition(" - ")[0] == run}
        lines = np.unique(np.concatenate([records.cells[column].lines for column in own]))
        lines, cells = lines if len(runs) > 1 and len(lines) else records.lines, defaultdict(list)
        for column, name in (common | own).items():
            found = records.cells[column]
            cells[name].append(found.where(np.isin(found.lines, lines)))
        parts[run] = records.with_cells({n: Cells.merged(c) for n, c in cells.items()}, lines)
    return parts


def _bare_runs(records: Records, options: TableOptions) -> dict[str, None]:
    """Decide, and say, whether `A - f1` and `B - f1` without those twins are runs or benchmarks."""
    flagged = {*map(names.key, options.classification + options.segmentation + options.other)}
    is_wandbs = not {"Step", "trainer/global_step"}.isdisjoint(records.columns)
    owners, is_stated = defaultdict(list), True
    for column in records.columns:
        owner, _, metric = column.rpartition(" - ")
        is_flagged = not flagged.isdisjoint(map(names.key, (column, metric)))
        if (
            owner
            and not names.split_remarks(column)[1]
            and (is_flagged or names.meaning(metric).role != "ignored")
        ):
            owners[metric].append(owner)
            is_stated &= names.key(column) in flagged
    every = dict.fromkeys(owner for runs in owners.values() for owner in runs)
    shared = [metric for metric, runs in owners.items() if len(runs) > 1]
    # `crc_f1` names its benchmark, so what stands before it is a run.
    if len(every) > 1 and (is_wandbs or any(map(names.dataset_of, shared))) and not is_stated:
        records.notices.append(
            Notice(
                "taken_for_runs",
                f"{truncated_list(every)} were taken for runs. If they are benchmarks, join each "
                "to its score's name with _.",
            )
        )
        return every
    if shared:
        records.notices.append(
            Notice(
                "taken_for_benchmarks",
                f"{truncated_list(every)} were taken for benchmarks. If they are runs, name their "
                "benchmark too, as in `RUN - crc_f1`.",
            )
        )
    return {}


def _run_side_by_side(parts: list[Records], index: str | None) -> bool:
    """Tell runs from a column that only names each checkpoint, or each stretch of a resumed run."""
    if index is None:
        return len(parts) > 1
    cells = [np.unique(part.cells[index].values) for part in parts]
    if sum(map(len, cells)) > len(np.unique(np.concatenate(cells))):
        return True
    with suppress(ValueError):
        spans = sorted((n.min(), n.max()) for own in cells if len(n := own.astype(float)))
        return any(start <= end for (_, end), (start, _) in pairwise(spans))
    return any(len(own) > 1 for own in cells) and len(parts) > 1


def averaged(tables: Mapping[str, ScoreTable], kind: str, source: str) -> ScoreTable:
    """Average seeds or folds. A mean of only some would jump, so what one lacks is a gap."""
    if len(tables) == 1:
        return next(iter(tables.values()))
    labels, notices = _usable(tables, kind)
    first, every = tables[labels[0]], [tables[label] for label in labels]
    if len(every) == 1:
        return replace(first, notices=[*first.notices, *notices])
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
    notices += [notice for table in every for notice in table.notices]
    notices.append(
        Notice(
            "replicate_means",
            f"Scores are the means of {len(every)} {kind}s ({truncated_list(labels)}).",
        )
    )
    is_partial = [np.isfinite(stacks[n]).any(axis=0) & np.isnan(means[n]) for n in scores]
    if lacking := np.array(epochs)[np.any(is_partial, axis=0) if scores else []].tolist():
        notices.append(
            Notice(
                "replicate_gaps",
                f"Not every {kind} has each score at {first.axis} {truncated_list(lacking)}, "
                "so those scores are left out.",
            )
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
        notices=[*dict.fromkeys(notices)],
    )


def _usable(tables: Mapping[str, ScoreTable], kind: str) -> tuple[list[str], list[Notice]]:
    """Return the labels of the usable replicates, and warnings of the others."""
    labels = sorted(label for label in tables if label.casefold() not in FOOTERS) or sorted(tables)
    ends = {label: max(tables[label].epochs, default=0) for label in labels}
    longest = max(labels, key=ends.__getitem__)
    is_a_curve = len(tables[longest].epochs) > 1
    short = [label for label in labels if is_a_curve and ends[label] < SHORT * ends[longest]]
    notices = [
        Notice(
            "short_replicate",
            f"The {kind} {label} is left out, since it ends at {tables[label].at(ends[label])}.",
        )
        for label in short
    ]
    if summaries := [label for label in tables if label not in labels]:
        notices.append(
            Notice(
                "summary_rows",
                f"The rows of {truncated_list(summaries)} do not stand for single {kind}s, and are "
                "left out.",
            )
        )
    return [label for label in labels if label not in short], notices
