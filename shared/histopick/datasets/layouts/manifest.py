"""A table with a row per tile: its path, its label and whatever else is known of it."""

from pathlib import Path

from histopick._utils.files import is_file
from histopick.datasets.columns import FIRST_ROW_COUNTS, PATH_KEYS, Columns, filled_cell
from histopick.datasets.listing import Item, Listing, child, unwrapped
from histopick.errors import InputError
from histopick.schemas.datasets import DatasetKind
from histopick.tables.records import Header, read_records

_NAMES = ("manifest.csv", "manifest.tsv", "manifest.xlsx", "manifest.parquet")
_HEADER = Header("a path column", lambda keys: not keys.isdisjoint(PATH_KEYS), least_columns=1)


def read(source: Path, *, labelled: bool = True) -> Listing | None:
    table = child(source, *_NAMES) or child(unwrapped(source), *_NAMES)
    return read_table(table, source, labelled=labelled) if table else None


def read_table(table: Path, source: Path, *, labelled: bool = True) -> Listing:
    records = read_records(table, _HEADER)
    if (paths := records.find(*PATH_KEYS)) is None:
        raise InputError(f"{table} has no path column.")
    columns = Columns.among(records.columns if labelled else [], {"image": paths})
    if not columns["split"]:  # a manifest's own split is never passed over
        columns = columns.fitting([row for _, row in records.rows], records.warnings, table.name)
    # Bare file names may refer to `images/` beside the table, as MHIST's do.
    images = child(table.parent, "images")

    items, warnings = dict[str, Item](), list[str]()
    for line, row in records.rows:
        path = Path(filled_cell(row, paths, place := records.place(line)).replace("\\", "/"))
        if not is_file(table.parent / path):
            if images is None or not is_file(images / path):
                raise InputError(
                    f"{place}: there is no file {path.as_posix()}. "
                    "Paths are absolute, or relative to the table's folder."
                )
            path = images.name / path
        item = columns.described(Item(path.as_posix()), row, place)
        if items.setdefault(item.path, item)[:4] != item[:4]:
            raise InputError(
                f"{place}: {item.path} is listed above with another label, split "
                "or group. Keep one of the rows."
            )
        if (
            items[item.path] != item
            and (warning := f"{table.name}: {FIRST_ROW_COUNTS}") not in warnings
        ):
            warnings.append(warning)
    kind: DatasetKind = "classes" if columns["label"] else "tiles"
    roles = columns.roles if labelled else {}
    return Listing(
        source,
        table.parent,
        kind,
        [*items.values()],
        None,
        records.warnings,
        warnings,
        columns=roles,
    )
