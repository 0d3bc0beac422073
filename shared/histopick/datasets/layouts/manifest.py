"""A table with a row per tile: its path, its label and whatever else is known of it."""

from dataclasses import replace
from pathlib import Path

from histopick._utils.files import is_file
from histopick.datasets import public
from histopick.datasets.columns import FIRST_ROW_COUNTS, PATH_KEYS, Columns, filled_cell
from histopick.datasets.listing import Item, Listing, child, images_below, nearest_name, unwrapped
from histopick.errors import InputError
from histopick.schemas.datasets import DatasetKind, StatedColumns
from histopick.tables.formats import Header, read_records
from histopick.tables.names import key

_NAMES = ("manifest.csv", "manifest.tsv", "manifest.xlsx", "manifest.parquet")


def read(source: Path, stated: StatedColumns, *, labelled: bool = True) -> Listing | None:
    table = child(source, *_NAMES) or child(unwrapped(source), *_NAMES)
    return read_table(table, source, stated, labelled=labelled) if table else None


def read_table(
    table: Path, source: Path, stated: StatedColumns, *, labelled: bool = True
) -> Listing:
    keys = (*map(key, stated.get("path", ())), *PATH_KEYS)
    wanted = "a path column (or name it with --column path=NAME)"
    records = read_records(table, Header(wanted, lambda own: not own.isdisjoint(keys), 1))
    notes = [notice.text for notice in records.notices]
    if (paths := records.find(*keys)) is None:
        raise InputError(f"{table} has no path column. Name it with --column path=NAME.")
    columns = Columns.among(records.columns if labelled else [], {"image": paths}, stated)
    if not columns["split"]:  # a manifest's own split is never passed over
        columns = columns.fitting([row for _, row in records.rows], notes, table.name)
    # Bare file names may refer to `images/` beside the table, as MHIST's do.
    images = child(table.parent, "images")

    items, warnings = dict[str, Item](), list[str]()
    for line, row in records.rows:
        path = Path(filled_cell(row, paths, place := records.place(line)).replace("\\", "/"))
        if not is_file(table.parent / path):
            if images is None or not is_file(images / path):
                near = nearest_name(path.as_posix(), images_below(table.parent, table.parent))
                raise InputError(
                    f"{place}: there is no file {path.as_posix()}.{near} "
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
        notes,
        warnings,
        columns=roles,
    )


def read_mhist(source: Path, stated: StatedColumns) -> Listing | None:
    top = unwrapped(source)
    table = child(top, "annotations.csv")
    if table is None or child(top, "images") is None:
        return None
    listing = read_table(table, source, stated)
    is_mhist = {str(item.label).upper() for item in listing.items} == {"HP", "SSA"}
    return replace(listing, mpp=public.MHIST.mpp if is_mhist else None)
