"""A table of several runs, seeds or folds, taken apart."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from histopick._utils.text import truncated_list
from histopick.schemas.selections import TableOptions
from histopick.tables import names
from histopick.tables.records import Records
from histopick.tables.shapes import SHAPE_KEYS

RUN_KEYS = ("run", "run_name", "experiment", "model", "branch", "run_id")
REPLICATE_KEYS = ("seed", "fold")


def by_column(records: Records, keys: Iterable[str], index: str | None) -> dict[str, Records]:
    """Return a part for each run or seed that those columns name, or the whole under no name."""
    columns = [*filter(None, map(records.find, keys))]
    # Unlike `mean` or `max`, that is no name for a run, and a sum would beat them all.
    if records.rows and any(names.key(records.rows[-1][1].get(c, "")) == "total" for c in columns):
        records = _part(records, records.rows[:-1], records.columns)
        records.warnings.append("The last row is a total, and is left out.")
    parts = {"": records}
    for column in columns:
        divided = {name: _by_value(part, column) for name, part in parts.items()}
        if any(_run_side_by_side([*own.values()], index) for own in divided.values()):
            parts = {
                f"{name} {value}".strip(): part
                for name, own in divided.items()
                for value, part in own.items()
            }
            continue
        for name, own in divided.items():
            if len(own) > 1 and (names.key(column) != "model" or len(own) < len(parts[name].rows)):
                parts[name].warnings.append(
                    f"{column} {truncated_list(own)} follow one another, so they are taken as one "
                    f"run that was resumed. To compare one row of each, leave out the {index} "
                    "column."
                )
    return parts


def by_setting(records: Records, index_keys: tuple[str, ...]) -> dict[str, Records]:
    """Split by columns, such as `lr`, that tell apart rows that would else pass for a restart."""
    placing = [
        c for c in records.columns if names.key(c) in (*index_keys, *REPLICATE_KEYS, *SHAPE_KEYS)
    ]
    placing = [column for column in placing if names.key(column) not in ("value", "score")]
    alike = defaultdict(list)
    for _, row in records.rows:
        alike[tuple(map(row.get, placing))].append(row)
    repeated = [rows for rows in alike.values() if len(rows) > 1]
    settings = [
        column
        for column in (records.columns if len(repeated) > 1 else ())
        if names.meaning(column).role == "ignored"
        and not names.meaning(column).measure
        and any(len({row.get(column) for row in rows}) > 1 for rows in repeated)
        and None not in (values := {row.get(column) for _, row in records.rows})
        and len(values) <= max(map(len, repeated))
        and column not in placing
        and names.key(column) not in SHAPE_KEYS
    ]
    if not settings or any(
        len({tuple(map(row.get, settings)) for row in rows}) < len(rows) for rows in repeated
    ):
        return {"": records}
    records.warnings.append(
        f"Rows that differ in {truncated_list(settings)} were taken for different runs."
    )
    parts = {"": records}
    for column in settings:
        parts = {
            f"{name} {column}={value}".strip(): own
            for name, part in parts.items()
            for value, own in _by_value(part, column).items()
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
        renamed = common | own
        rows = [
            (line, {renamed[name]: cell for name, cell in row.items() if name in renamed})
            for line, row in records.rows
            if len(runs) == 1 or not own.keys().isdisjoint(row)
        ]
        parts[run] = _part(records, rows, [*dict.fromkeys(renamed.values())])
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
        records.warnings.append(
            f"{truncated_list(every)} were taken for runs. If they are benchmarks, join each to "
            "its score's name with _."
        )
        return every
    if shared:
        records.warnings.append(
            f"{truncated_list(every)} were taken for benchmarks. If they are runs, name their "
            "benchmark too, as in `RUN - crc_f1`."
        )
    return {}


def _by_value(records: Records, column: str) -> dict[str, Records]:
    rows, value = defaultdict(list), next((r[column] for _, r in records.rows if column in r), "")
    for line, row in records.rows:
        value = row.get(column, value)  # a spreadsheet's merged cell fills only its first row
        rows[value].append((line, {name: cell for name, cell in row.items() if name != column}))
    others = [name for name in records.columns if name != column]
    return {value: _part(records, own, others) for value, own in rows.items()}


def _part(records: Records, rows: list[tuple[int, dict[str, str]]], columns: list[str]) -> Records:
    return replace(records, rows=rows, columns=columns, warnings=[*records.warnings])


def _run_side_by_side(parts: list[Records], index: str | None) -> bool:
    """Tell runs from a column that only names each checkpoint, or each stretch of a resumed run."""
    if index is None:
        return len(parts) > 1
    cells = [{row[index] for _, row in part.rows if index in row} for part in parts]
    if sum(map(len, cells)) > len(set().union(*cells)):
        return True
    with suppress(ValueError):
        spans = sorted((min(map(float, own)), max(map(float, own))) for own in cells if own)
        return any(start <= end for (_, end), (start, _) in pairwise(spans))
    return any(len(own) > 1 for own in cells) and len(parts) > 1
