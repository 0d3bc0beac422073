"""Parquet files that hold the images themselves, as Hugging Face datasets do."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from histopick._utils.text import truncated_list
from histopick.datasets.columns import Columns, stated_among
from histopick.datasets.layouts.contents import Contents, Spooled
from histopick.datasets.listing import Item, Listing
from histopick.datasets.split_names import split_files
from histopick.errors import InputError
from histopick.schemas.datasets import DatasetKind, Split
from histopick.tables.formats import PARQUET_SUFFIXES, parquet_file
from histopick.tables.records import cells_of

IMAGES_AT_ONCE = 32

_IMAGE = re.compile(r"image|img|tile|patch|png|jpe?g", re.I)
_NO_IMAGE = re.compile(r"mask|label|annot|seg|inst|md5|sha\d|hash|uuid|embed|feature", re.I)


def read(contents: Contents, labelled: bool) -> Listing | None:
    root, notes = contents.root, list[str]()
    schemas = {}
    for name in contents.ending(*PARQUET_SUFFIXES):
        with parquet_file(root / name) as file:
            schemas[name] = file.schema_arrow
    if not (names := [name for name, schema in schemas.items() if _image_column(schema)]):
        return None
    files = split_files(root, names, notes) if labelled else dict.fromkeys(names)
    if len({Path(name).name for name in files}) < len(files) and len({*files.values()}) < len(
        {Path(n).parent for n in files}
    ):
        folders = truncated_list(dict.fromkeys(Path(name).parent for name in files))
        notes.append(
            f"{root}: {folders} are read as one dataset. If they are variants of the same data, "
            "give only one."
        )
    first = schemas[next(iter(files))]
    image = next(
        iter(stated_among(first.names, contents.stated, "path")), str(_image_column(first))
    )
    if not _image_column(first.empty_table().select([image]).schema):
        raise InputError(f"{root}: its column `{image}` holds no images.")
    columns = Columns.among(
        _plain_columns(first) if labelled else [], {"image": image}, contents.stated | {"path": []}
    )

    def items() -> Iterator[Item]:
        for name, split in files.items():
            if not {*columns.roles} <= {image, *_plain_columns(schemas[name])}:
                raise InputError(f"{root / name} has other columns than {next(iter(files))}.")
            yield from _items(root, name, split, columns, notes)

    kind: DatasetKind = "classes" if columns["label"] else "tiles"
    reader = partial(Spooled, partial(_images, root, image))
    roles = columns.roles if labelled else {}
    return Listing(contents.source, root, kind, items(), None, notes, columns=roles, reader=reader)


def _image_column(schema: Any) -> str | None:
    """Find the column of files' bytes, alone or beside their `path`."""
    kinds = {field.name: str(field.type) for field in schema if not _NO_IMAGE.search(field.name)}
    found = [n for n, kind in kinds.items() if re.match(r"\w*binary|struct<.*bytes: ", kind)]
    return next((name for name in found if _IMAGE.search(name)), found[0] if found else None)


def _plain_columns(schema: Any) -> list[str]:
    """List the columns of plain values, with nested names joined by slashes."""
    fields = [leaf for f in schema if "binary" not in str(f.type) for leaf in f.flatten()]
    return [
        field.name.replace(".", "/") if field.name not in schema.names else field.name
        for field in fields
    ]


def _items(
    root: Path, name: str, split: Split | None, columns: Columns, notes: list[str]
) -> Iterator[Item]:
    image, label, taken, hidden = str(columns["image"]), columns["label"], set[str](), 0
    with parquet_file(root / name) as file:
        schema = file.schema_arrow
        tops = {c if c in schema.names else c.partition("/")[0] for c in columns.roles}
        wanted = [c for c in schema.names if c in tops - {image}]
        has_paths = "path: " in str(schema.field(image).type)
        classes = _class_names(schema)
        batches = file.iter_batches(
            1000, columns=[*wanted, f"{image}.path"] if has_paths else wanted
        )
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            if label in classes and row[label] == -1:  # how a test set's labels are withheld
                hidden += 1
                continue
            row |= {c: own.get(row[c], row[c]) for c, own in classes.items() if c in row}
            part = (row.pop(image, None) or {}).get("path") or f"{number:09}"
            taken.add(part := f"{part}#{number}" if part in taken else part)
            item = Item(name, split=split, row=number, part=part)
            yield columns.described(item, cells_of(row), f"{root / name}, row {number + 1}")
    notes += [f"{root / name}: {hidden:,} rows have no label, and are not used."] if hidden else []


def _class_names(schema: Any) -> dict[str, dict[int, str]]:
    """Return the names of the classes, by column."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {c: dict(enumerate(f["names"])) for c, f in features.items() if "names" in f}
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return {}


def _images(root: Path, column: str, items: list[Item]) -> Iterator[bytes]:
    rows, start = iter(item.row or 0 for item in items), 0
    row = next(rows, None)
    with parquet_file(root / items[0].path) as file:
        for batch in file.iter_batches(IMAGES_AT_ONCE, columns=[column], use_threads=False):
            while row is not None and row < start + len(batch):
                value = batch.column(0)[row - start].as_py()
                yield (value.get("bytes") if isinstance(value, dict) else value) or b""
                row = next(rows, None)
            if row is None:
                return
            start += len(batch)
