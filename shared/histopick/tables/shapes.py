"""Tables of other shapes, turned into a column per metric."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from histopick.errors import InputError
from histopick.schemas.selections import TableOptions
from histopick.tables import names
from histopick.tables.records import Records
from histopick.text import truncated_list


def widened(records: Records, index_keys: tuple[str, ...]) -> Records:
    """A long table as a sparse wide one. A row's split and benchmark go into its metrics' names."""
    metric = records.find("metric", "metric_name", "key", "tag", "name", "variable")
    value = records.find("value", "score")
    if metric is None or value is None:
        metric = value = None
    qualifiers = [
        column
        for keys in (("split", "phase", "stage", "mode"), ("benchmark", "dataset", "task"))
        if (column := records.find(*keys))
        and (metric or len({row.get(column) for _, row in records.rows}) > 1)
    ]
    if not (metric or qualifiers):
        return records
    index = {column for column in records.columns if names.key(column) in index_keys}
    rows = []
    for line, row in records.rows:
        prefix = "".join(f"{row[column]}_" for column in qualifiers if column in row)
        if metric:
            cells = {row[metric]: row[value]} if metric in row and value in row else {}
        else:
            cells = {k: cell for k, cell in row.items() if k not in index and k not in qualifiers}
        kept = {column: row[column] for column in index if column in row}
        rows.append((line, kept | {prefix + name: cell for name, cell in cells.items()}))
    columns = list(dict.fromkeys(name for _, row in rows for name in row))
    return replace(records, rows=rows, columns=columns)


def require_one_run(records: Records, index: str | None) -> None:
    """Rows of several runs or seeds would otherwise pass for a restart."""
    for column in records.columns:
        if names.key(column) in ("run", "run_id", "run_name", "model", "branch", "seed", "fold"):
            seen: dict[str, str] = {}
            for line, row in records.rows:
                if (
                    index in row
                    and column in row
                    and seen.setdefault(row[index], row[column]) != row[column]
                ):
                    raise InputError(
                        f"{records.place(line)}: {index} {row[index]} is listed for more than one "
                        f"{column}. Keep the rows of one {column}, or average them."
                    )


def without_wandb_decoration(records: Records) -> Records:
    """Weights & Biases exports `<run> - <metric>`, each with `__MIN` and `__MAX` twins."""
    present = {column.lower() for column in records.columns}
    decorated = [c for c in records.columns if " - " in c and f"{c.lower()}__min" in present]
    if not decorated:
        return records
    runs = dict.fromkeys(column.rpartition(" - ")[0] for column in decorated)
    if len(runs) > 1:
        raise _several_runs(records, runs)
    renamed = {
        column: column.rpartition(" - ")[2] if column in decorated else column
        for column in records.columns
        if not column.lower().endswith(("__min", "__max"))
    }
    rows = [
        (line, {renamed[name]: cell for name, cell in row.items() if name in renamed})
        for line, row in records.rows
    ]
    return replace(records, rows=rows, columns=list(dict.fromkeys(renamed.values())))


def require_one_wandb_run(records: Records, options: TableOptions) -> list[str]:
    """Without the twins, `A - f1` and `B - f1` may be runs or benchmarks. Gives warnings."""
    flagged = {*map(names.key, options.classification + options.segmentation + options.other)}
    is_wandbs = not {"Step", "trainer/global_step"}.isdisjoint(records.columns)
    owners, is_stated = defaultdict(list), True
    for column in records.columns:
        owner, _, metric = column.rpartition(" - ")
        if owner and (names.key(column) in flagged or names.meaning(metric).role != "ignored"):
            owners[metric].append(owner)
            is_stated &= names.key(column) in flagged
    every = dict.fromkeys(owner for runs in owners.values() for owner in runs)
    shared = [metric for metric, runs in owners.items() if len(runs) > 1]
    # `crc_f1` names its benchmark, so what stands before it is a run.
    names_runs = is_wandbs or any(map(names.dataset_of, shared))
    if len(every) > 1 and names_runs and not is_stated:
        raise _several_runs(records, every)
    warning = f"{truncated_list(every)} were taken for benchmarks. If they are runs, keep one."
    return [warning] if shared else []


def _several_runs(records: Records, runs: Iterable[str]) -> InputError:
    return InputError(
        f"{records.source} holds several runs ({truncated_list(runs)}): "
        "Weights & Biases names its columns "
        "`RUN - METRIC`. Export only one run; or, if those are benchmarks, join the names with _."
    )
