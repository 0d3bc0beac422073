"""Tables of other shapes, turned into a column per metric."""

from dataclasses import replace

from histopick.tables import names
from histopick.tables.records import Records

_METRIC, _VALUE = ("metric", "metric_name", "key", "tag", "name", "variable"), ("value", "score")
_SPLIT, _TASK = ("split", "phase", "stage", "mode"), ("benchmark", "dataset", "task")
SHAPE_KEYS = _METRIC + _VALUE + _SPLIT + _TASK


def widened(records: Records, index_keys: tuple[str, ...]) -> Records:
    """Make a long table sparse and wide. A row's split and benchmark go into its metrics' names."""
    metric = records.find(*_METRIC)
    value = records.find(*_VALUE)
    if metric is None or value is None:
        metric = value = None
    qualifiers = [
        column
        for keys in (_SPLIT, _TASK)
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
