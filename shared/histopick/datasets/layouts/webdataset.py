"""WebDataset: tar files in which an image's `.cls` or `.json` of the same stem describes it."""

import json
import re
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

from histopick._utils.archives import TAR_SUFFIXES, Member, plain_tar, read_member, tar_members
from histopick._utils.environment import check_limit
from histopick._utils.files import is_clutter
from histopick.datasets.columns import Columns
from histopick.datasets.images import MOST_BYTES_A_PIXEL
from histopick.datasets.layouts.contents import TABLE_SUFFIXES, Contents
from histopick.datasets.listing import IMAGE_SUFFIXES, Item, Listing, Reader
from histopick.datasets.split_names import split_files
from histopick.errors import InputError
from histopick.schemas.datasets import ColumnRole, DatasetKind
from histopick.tables.records import cells_of

LABEL_FILE = ".cls"
FIRST_SAMPLES = 100  # whose fields are the columns

_MASK = re.compile(r"(^|/)masks/|\.(mask|seg|label|inst)\w*\.\w+$", re.I)

Sample = tuple[Member, dict[str, Member]]  # an image, and the files beside it by their suffixes


def read(contents: Contents, labelled: bool) -> Listing | None:
    # A tar file among images is the archive that they came in.
    if contents.images or not (names := contents.ending(*TAR_SUFFIXES)):
        return None
    root, notes, warnings = contents.root, list[str](), list[str]()
    samples = _samples(root / names[0])
    described = next((beside for _, beside in samples if {LABEL_FILE, ".json"} & {*beside}), {})
    is_flat = not any("/" in image.name.removeprefix("./") for image, _ in samples)
    every = [*contents.others, *(member.name for member in tar_members(root / names[0]))]
    has_table = any(name.lower().endswith((*TABLE_SUFFIXES, ".xml")) for name in every)
    if not samples or (labelled and not described and (has_table or not is_flat)):
        return None  # an archive of some other layout
    tar = plain_tar(root / names[0])
    some = [described, *(beside for _, beside in samples[:FIRST_SAMPLES])] if labelled else []
    rows = [_row(tar, beside, names[0]) for beside in some]
    first = {field: None for row in rows for field in row}
    given: dict[ColumnRole, str] = {"label": LABEL_FILE} if LABEL_FILE in first else {}
    columns, has_columns = (
        Columns.among(first, given, contents.stated),
        bool(first.keys() - {LABEL_FILE}),
    )
    columns = columns.fitting(rows, notes, contents.source.name)
    shards = split_files(root, names, notes) if columns["label"] else dict.fromkeys(names)
    if labelled and not columns["label"] and (unread := {*samples[0][1]} - {".json"}):
        warnings.append(
            f"{contents.source.name}: its {min(unread)} files are not read, so it has no labels."
        )

    def items() -> Iterator[Item]:
        for shard, split in shards.items():
            tar, prefix = plain_tar(root / shard), f"{root / shard}/"
            for image, beside in _samples(root / shard):
                row = _row(tar, beside, prefix + image.name) if labelled else {}
                if (LABEL_FILE in row) != (LABEL_FILE in first) or (row and not first):
                    raise InputError(
                        f"{prefix}{image.name} has {'a' if LABEL_FILE in row else 'no'} .cls file, "
                        "or other fields, unlike the first image. Describe them all alike."
                    )
                item = Item(shard, split=split, row=image.offset, part=image.name, size=image.size)
                yield columns.described(item, row, prefix + image.name) if first else item

    kind: DatasetKind = "classes" if columns["label"] else "tiles"
    roles, reader = columns.roles if has_columns else {}, partial(_reader, root)
    return Listing(contents.source, root, kind, items(), None, notes, warnings, None, roles, reader)


def _samples(shard: Path) -> list[Sample]:
    images, others = [], dict[str, dict[str, Member]]()
    for member in tar_members(shard):
        if any(is_clutter(part) for part in member.name.split("/") if part != "."):
            continue
        stem, dot, suffix = member.name.rpartition(".")
        if (suffix := dot + suffix.lower()) not in IMAGE_SUFFIXES:
            others.setdefault(stem, {})[suffix] = member
        elif not _MASK.search(member.name):
            images.append(member)
    # A sample's key ends at its first dot, but many tiles have dots in their names.
    stems = {image.name.rpartition(".")[0] for image in images}
    # Beside `7.png` or `7.cls`, `7.thumb.png` is another view of the same sample.
    firsts: dict[str, Member] = {}
    is_shared = (stems | others.keys()).__contains__
    images = [i for i in images if not is_shared(k := _key(i.name)) or firsts.setdefault(k, i) is i]
    by_key = {
        _key(stem): files for stem, files in others.items() if stem not in stems - firsts.keys()
    }
    return [
        (i, others.get(i.name.rpartition(".")[0]) or by_key.get(_key(i.name), {})) for i in images
    ]


def _key(name: str) -> str:
    folder, slash, own = name.rpartition("/")
    return folder + slash + own.partition(".")[0]


def _row(tar: Path, beside: dict[str, Member], place: str) -> dict[str, str]:
    row: dict[str, object] = {}
    for suffix, member in beside.items():
        if suffix in (LABEL_FILE, ".json"):
            check_limit("max_json_bytes", member.size, f"The {suffix} of {place}")
            content = read_member(tar, member)
            try:
                fields = {suffix: content} if suffix == LABEL_FILE else json.loads(content)
            except (RecursionError, ValueError):
                raise InputError(f"The .json of {place} is not valid JSON.") from None
            row |= fields if isinstance(fields, dict) else {"json": fields}
    return cells_of(row)


def _reader(root: Path, wanted: list[Item]) -> Reader:
    tar_of = cache(lambda shard: plain_tar(root / shard))

    def content(item: Item) -> bytes:
        check_limit("max_image_pixels", item.size // MOST_BYTES_A_PIXEL, item.name)
        return read_member(tar_of(item.path), Member(item.name, item.row or 0, item.size))

    return content
