"""HDF5 arrays of images, with labels beside them or, as in PatchCamelyon, in another file."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from histopick._utils.archives import on_disk
from histopick._utils.arrays import Array
from histopick._utils.environment import check_limit
from histopick._utils.text import truncated_list
from histopick.datasets import public
from histopick.datasets.columns import Columns
from histopick.datasets.layouts.contents import HDF5_SUFFIXES, Contents, Spooled
from histopick.datasets.listing import Content, Item, Listing, Reader
from histopick.datasets.split_names import SPLIT_SPELLINGS, split_files, split_in
from histopick.errors import InputError
from histopick.schemas.datasets import DatasetKind, Split
from histopick.tables.formats import Header, read_records
from histopick.tables.records import cells_of

ROWS_AT_ONCE = 4096

_IMAGES_FILE = re.compile(r"(.*_)x(\.\w+)")
_SPLIT_WORD = re.compile(rf"_?(?<![a-z])({'|'.join(SPLIT_SPELLINGS)})(?![a-z])_?", re.I)
_ANY_HEADER = Header("names", lambda keys: True, least_columns=1)


def read(contents: Contents, labelled: bool) -> Listing | None:
    root, notes, arrays, seen = (
        contents.root,
        list[str](),
        dict[str, tuple[str, str]](),
        list[str](),
    )
    for name in (names := contents.ending(*HDF5_SUFFIXES)):
        with opened(root / name) as file:
            seen += (datasets := _datasets(file))
            arrays |= {
                f"{name}/{key}": (name, key) for key, d in datasets.items() if _are_images(d)
            }
    if not arrays:
        if names and not contents.images:
            raise InputError(
                f"{root / names[0]} holds no array of images, (N, height, width, 3), but only "
                f"{truncated_list(dict.fromkeys(seen)) or 'nothing'}. For the coordinates of CLAM "
                "or TRIDENT, give a folder that holds their slides too."
            )
        return None
    parts = split_files(root, [*arrays], notes) if labelled else dict.fromkeys(arrays)
    with _table(root, *arrays[next(iter(parts))], labelled) as (_, table):
        columns = Columns.among(table, {}, contents.stated)
    # With an `x` beside it, `y` is a coordinate.
    if not columns["label"] and (by_case := {c.lower(): c for c in table}).keys() & {*"xy"} == {
        "y"
    }:
        columns = Columns.among(table, {"label": by_case["y"]}, contents.stated)
    places = [
        (*arrays[part][:1], arrays[part][1].rpartition("/")[0], parts[part]) for part in parts
    ]
    if columns["label"] and len({*places}) < len(places):
        raise InputError(
            f"{root}: {truncated_list(parts)} share their labels, and may show the same tiles. "
            "Save the array that you mean in a file of its own."
        )
    if labelled and not columns["label"] and (rest := {*seen} - {k for _, k in arrays.values()}):
        unread = truncated_list(sorted(rest))
        notes.append(f"{root}: its labels, if among {unread}, must lie beside the images.")

    def items() -> Iterator[Item]:
        for part, split in parts.items():
            yield from _items(root, *arrays[part], split, columns, labelled)

    kind: DatasetKind = "classes" if columns["label"] else "tiles"
    mpp = public.PATCH_CAMELYON.mpp if all(map(public.PATCH_CAMELYON.has, names)) else None
    reader = partial(_reader, root)
    return Listing(
        contents.source, root, kind, items(), mpp, notes, columns=columns.roles, reader=reader
    )


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        with h5py.File(on_disk(path), locking=False) as file:  # NFS often has no locks
            yield file
    except (KeyError, OSError, RuntimeError) as error:
        raise InputError(f"{path} is not a whole HDF5 file ({error}). Copy it again.") from None


def _datasets(file: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    file.visititems(found.__setitem__)
    return {key: each for key, each in found.items() if isinstance(each, h5py.Dataset)}


def _are_images(dataset: Any) -> bool:
    if dataset.ndim == 1:  # files' bytes
        return bool(h5py.check_vlen_dtype(dataset.dtype) == np.uint8)
    shape, is_a_mask = dataset.shape, re.search("mask|label", dataset.name.lower())
    return len(shape) == 4 and bool({3, 4} & {shape[1], shape[3]}) and not is_a_mask


@contextmanager
def _table(
    root: Path, name: str, key: str, labelled: bool
) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """Yield how many images there are, and the columns that have a value for each."""
    with ExitStack() as stack:
        datasets = _datasets(stack.enter_context(opened(root / name)))
        _require_stored(root / name, datasets[key])
        count, group, table = len(datasets[key]), key.rpartition("/")[0], {}
        beside = {k: d for k, d in datasets.items() if k != key and k.rpartition("/")[0] == group}
        beside = {k: d for k, d in beside.items() if split_in(k) == split_in(key)}
        match = _IMAGES_FILE.fullmatch(name)
        if labelled and match and (labels := root / f"{match[1]}y{match[2]}").exists():
            beside |= (own := _datasets(stack.enter_context(opened(labels))))
            _require_rows(labels, [d.size for d in own.values()], count)
        if labelled and match and (meta := root / f"{match[1]}meta.csv").exists():
            records = read_records(meta, _ANY_HEADER)
            _require_rows(meta, [len(records.rows)], count)
            table = {c: [row.get(c) for _, row in records.rows] for c in records.columns}
        for column, dataset in beside.items() if labelled else ():
            column = _SPLIT_WORD.sub("", column.rpartition("/")[2])
            if column.lower() in ("y", "label", "labels"):
                _require_rows(f"{root / name}: its {column}", [dataset.size], count)
            if dataset.shape[:1] == (count,) and dataset.size == count:
                table[column] = dataset
        yield count, table


def _require_stored(file: Path, images: Any) -> None:
    """Refuse an array that is declared larger than it was written. The rest would be blank."""
    written = images.id.get_num_chunks() * images.chunks[0] if images.chunks else None
    if written is None and not images.is_virtual:
        written = len(images) if images.id.get_storage_size() or images.external else 0
    if written is not None and written < len(images):
        raise InputError(
            f"{file} declares {len(images):,} images in {images.name}, and holds at most "
            f"{written:,}. Its writing may have been cut short."
        )


def _require_rows(subject: object, sizes: Sequence[int], count: int) -> None:
    if count not in sizes:
        raise InputError(
            f"{subject} does not have one value for each of the {count:,} images. A label is a "
            "class, and not a one-hot row."
        )


def _items(
    root: Path, name: str, key: str, split: Split | None, columns: Columns, labelled: bool
) -> Iterator[Item]:
    with _table(root, name, key, labelled) as (count, table):
        for start in range(0, count, ROWS_AT_ONCE):
            block = {
                c: np.ravel(v[start : start + ROWS_AT_ONCE]).tolist() for c, v in table.items()
            }
            for row in range(start, min(count, start + ROWS_AT_ONCE)):
                cells = cells_of({column: values[row - start] for column, values in block.items()})
                item = Item(name, split=split, row=row, part=f"{key}/{row:09}")
                yield columns.described(item, cells, f"{root / name}, row {row + 1}")


def _reader(root: Path, wanted: list[Item]) -> Reader:
    """Make the reader of images. An array that is stored in chunks of many is read in order."""

    @cache
    def array(name: str, key: str) -> Any:
        return h5py.File(on_disk(root / name), locking=False)[key]

    def rows(item: Item, span: int) -> Any:
        dataset, start = array(item.path, _key_of(item)), (item.row or 0) // span * span
        check_limit("max_image_pixels", np.prod(dataset.shape[1:]) // 3, root / item.path)
        try:
            return dataset[start : start + span]
        except OSError as error:
            raise InputError(
                f"{root / item.name} cannot be read ({error}). Copy it again."
            ) from None

    def span_of(item: Item) -> int:
        return int((array(item.path, _key_of(item)).chunks or [1])[0])

    def in_order(items: list[Item]) -> Iterator[Content]:
        held: dict[str, tuple[int, Any]] = {}  # each array's latest chunk
        for item in items:
            chunk, row = divmod(item.row or 0, span := span_of(item))
            if held.get(_key_of(item), [None])[0] != chunk:
                held[_key_of(item)] = chunk, rows(item, span)
            yield _content(held[_key_of(item)][1][row])

    spooled, is_chunked = (
        Spooled(in_order, wanted),
        cache(lambda n, k: (array(n, k).chunks or [1])[0] > 1),
    )
    return lambda i: spooled(i) if is_chunked(i.path, _key_of(i)) else _content(rows(i, 1)[0])


def _key_of(item: Item) -> str:
    return str(item.part).rpartition("/")[0]


def _content(row: Array) -> Content:
    if row.ndim == 1:
        return row.tobytes()
    return row if row.shape[2] in (3, 4) else np.ascontiguousarray(row.transpose(1, 2, 0))
