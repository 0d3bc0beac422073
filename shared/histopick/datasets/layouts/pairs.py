"""Match each image with the file that holds its nuclei."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from histopick._utils.files import walk
from histopick._utils.text import truncated_list
from histopick.datasets.listing import IMAGE_SUFFIXES, Item
from histopick.errors import InputError
from histopick.schemas.datasets import Split

_MASK_ENDING = re.compile(r"[_-](masks?|labels?|inst|instances?|seg|gt)$")


def paired(
    root: Path, images: Path, masks: Path, suffixes: tuple[str, ...], split: Split | None
) -> Iterator[Item]:
    """Pair images and masks whose paths agree but for the extension and an ending like `_mask`."""
    pictures = _by_stem(images, IMAGE_SUFFIXES)
    labels: dict[str, Path] = {}
    for stem, path in _by_stem(masks, suffixes).items():
        stem = stem if stem in pictures else _MASK_ENDING.sub("", stem)
        if labels.setdefault(stem, path) != path:
            raise InputError(f"{labels[stem]} and {path} belong to the same image. Keep one.")
    if alone := [path for stem, path in pictures.items() if stem not in labels]:
        raise InputError(
            f"{truncated_list(alone)}: no {'/'.join(suffixes)} file of that name is in {masks}. "
            "Add it, or remove the image."
        )
    if alone := [path for stem, path in labels.items() if stem not in pictures]:
        raise InputError(
            f"{truncated_list(alone)}: no image of that name is in {images}. Add it, "
            "or remove this file."
        )
    for stem, picture in pictures.items():
        image, mask = (file.relative_to(root).as_posix() for file in (picture, labels[stem]))
        yield Item(image, split=split, mask=mask)


def _by_stem(folder: Path, suffixes: Iterable[str]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for name in sorted(walk(folder)):
        stem, dot, suffix = name.lower().rpartition(".")
        if dot + suffix in suffixes and files.setdefault(stem, folder / name) != folder / name:
            raise InputError(f"{files[stem]} and {folder / name} have the same name. Keep one.")
    return files
