"""A folder per class, perhaps within a folder per split. CRC and Kather come this way."""

import os
from collections.abc import Iterator
from pathlib import Path

from histopick.datasets.listing import (
    IMAGE_SUFFIXES,
    Item,
    Listing,
    child,
    images_below,
    split_folders,
    unwrapped,
)
from histopick.errors import InputError
from histopick.files import entries
from histopick.schemas.datasets import Split
from histopick.text import truncated_list

CRC_TRAIN, CRC_TEST = "nct-crc-he-100k", "crc-val-he-7k"
CRC_MPP = 0.5


def read(source: Path) -> Listing | None:
    top = unwrapped(source)
    notes: list[str] = []
    parts = _split_folders(source, top, notes) or {top: None}
    classes = {part: _class_folders(unwrapped(part), notes) for part in parts}
    if len({folder.name for folders in classes.values() for folder in folders}) < 2:
        return None
    if empty := [part for part, folders in classes.items() if not folders]:
        raise InputError(f"{empty[0]} holds no class folders with images. Fill it or remove it.")

    def items() -> Iterator[Item]:
        for part, split in parts.items():
            for folder in classes[part]:
                prefix = Path(os.path.relpath(folder, source)).as_posix()
                for path in images_below(folder, folder):
                    yield Item(f"{prefix}/{path}", folder.name, split)

    is_crc = any(part.name.lower().startswith((CRC_TRAIN, CRC_TEST)) for part in parts)
    return Listing(source, source, "classes", items(), CRC_MPP if is_crc else None, notes)


def _split_folders(source: Path, top: Path, notes: list[str]) -> dict[Path, Split | None]:
    if source.name.lower() == CRC_TRAIN and (beside := child(source.parent, CRC_TEST)):
        notes.append(f"{beside} is the test split of {source}.")
        return {source: "train", beside: "test"}
    splits = split_folders(top)
    if splits and (others := [p.name for p in entries(top) if p.is_dir() and p not in splits]):
        notes.append(f"{top}: {truncated_list(others)} is no split, and is not used.")
    return dict(splits)


def _class_folders(parent: Path, notes: list[str]) -> list[Path]:
    folders = [path for path in entries(parent) if path.is_dir()]
    filled = [folder for folder in folders if any(images_below(folder, folder))]
    if empty := [folder.name for folder in folders if folder not in filled]:
        notes.append(f"{parent}: {truncated_list(empty)} holds no images, and is not a class.")
    if strays := [p.name for p in entries(parent) if p.suffix.lower() in IMAGE_SUFFIXES]:
        notes.append(f"{parent}: {truncated_list(strays)} is in no class folder, and is not used.")
    return filled
