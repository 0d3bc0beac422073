"""A folder per class, perhaps within a folder per split. CRC and Kather come this way."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from histopick._utils.files import entries, subfolders
from histopick._utils.text import truncated_list
from histopick.datasets import public
from histopick.datasets.groups import public_id
from histopick.datasets.listing import IMAGE_SUFFIXES, Item, Listing, child, images_below, unwrapped
from histopick.datasets.split_names import CRC_TEST, CRC_TRAIN, CRC_TWIN, split_folders
from histopick.errors import InputError
from histopick.schemas.datasets import Split
from histopick.tables.names import words

_NO_CLASS = re.compile(
    r"(fold|split|part|shard|batch|chunk)[ _-]?\d+|(images?|imgs?|masks?|labels?|annotations?)"
    r"|train(ing)?|val(id(ation)?)?|test(ing)?|thumbnails|contours|stitches|visualization",
    re.I,
)
_SOMEONE = re.compile(r"(?<![a-z])(patient|subject|donor|case|slide|wsi|sample)[ _-]?\d", re.I)
LOOK = 1000  # the images among which a public dataset's names are looked for
CLASSES = {"benign", "insitu", "invasive", "normal"}


def read(source: Path) -> Listing | None:
    top = unwrapped(source)
    notes: list[str] = []
    parts = _split_folders(source, top, notes) or {top: None}
    classes = {part: _class_folders(unwrapped(part), notes) for part in parts}
    if len(names := {folder.name for folders in classes.values() for folder in folders}) < 2:
        return None
    if all(map(_NO_CLASS.fullmatch, names)):
        raise InputError(
            f"{source}: {truncated_list(sorted(names))} are not classes, by their names. Give a "
            "folder for each class, or images/ beside masks/; or take its tiles as unlabelled."
        )
    if all(_SOMEONE.search(name) or public_id(name) for name in names):
        raise _no_classes(source, names, "")
    if empty := [part for part, folders in classes.items() if not folders]:
        raise InputError(f"{empty[0]} holds no class folders with images. Fill it or remove it.")

    def items() -> Iterator[Item]:
        for part, split in parts.items():
            for folder in classes[part]:
                prefix = Path(os.path.relpath(folder, source)).as_posix()
                for path in images_below(folder, folder):
                    yield Item(f"{prefix}/{path}", folder.name, split)

    is_crc = any(CRC_TRAIN.match(part.name) or CRC_TEST.match(part.name) for part in parts)
    return Listing(
        source,
        source,
        "classes",
        items(),
        public.CRC.mpp if is_crc else None,
        notes,
        class_folders=names,
    )


def require_no_numbered_folders(listing: Listing, table: str) -> None:
    """Refuse folders like `P001` and `S12-3456` beside a table that may hold the real labels."""
    names = listing.class_folders
    if len(names) > 2 and all(
        re.search(r"\d{3}|^([a-z]{0,2}[ _-]?\d|pt?[ _-]?)\d$", n, re.I) for n in names
    ):
        raise _no_classes(listing.source, names, f", and {table} is not read")


def _no_classes(source: Path, names: set[str], detail: str) -> InputError:
    return InputError(
        f"{source}: its folders, such as {min(names)}, are named like patients or slides, and not "
        f"like classes{detail}. Give a table with the columns path and label, or take its tiles "
        "as unlabelled."
    )


def _split_folders(source: Path, top: Path, notes: list[str]) -> dict[Path, Split | None]:
    if CRC_TRAIN.fullmatch(source.name) or CRC_TWIN.fullmatch(source.name):
        for beside in (path for path in subfolders(source.parent) if CRC_TEST.fullmatch(path.name)):
            notes.append(f"{beside} is the test split of {source}.")
            return {source: "train", beside: "test"}
    return dict(split_folders(top, notes))


def _class_folders(parent: Path, notes: list[str]) -> list[Path]:
    folders = subfolders(parent)
    filled = [folder for folder in folders if any(images_below(folder, folder))]
    if empty := [folder.name for folder in folders if folder not in filled]:
        notes.append(f"{parent}: {truncated_list(empty)} holds no images, and is not a class.")
    if strays := [p.name for p in entries(parent) if p.suffix.lower() in IMAGE_SUFFIXES]:
        notes.append(f"{parent}: {truncated_list(strays)} is in no class folder, and is not used.")
    return filled


def read_named(source: Path, dataset: public.PublicDataset) -> Listing | None:
    """Read a public dataset whose files' names give their labels and splits."""
    if not (dataset.named and any(map(dataset.has, islice(images_below(source, source), LOOK)))):
        return None
    found = ((path, dataset.named(path)) for path in images_below(source, source))
    items = [Item(path, *named) for path, named in found if named]
    if len({item.split for item in items}) < 2:
        return None
    return Listing(source, source, "classes", items, dataset.mpp, has_a_published_split=True)


def read_bach(source: Path) -> Listing | None:
    top = unwrapped(source)
    photos = child(top, "photos") or top  # the archive has `WSI/` beside it
    if {"".join(words(path.name)) for path in entries(photos) if path.is_dir()} != CLASSES:
        return None
    listing = read(photos)
    return listing and replace(listing, source=source, kind="bags", mpp=public.BACH.mpp)
