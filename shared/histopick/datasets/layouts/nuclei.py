"""Images with their nuclei: `images/` beside `masks/`, and the layouts of PanNuke and MoNuSeg."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from histopick._utils.arrays import Array
from histopick._utils.files import entries, subfolders, walk
from histopick._utils.text import truncated_list
from histopick.datasets import public
from histopick.datasets.listing import IMAGE_SUFFIXES, Item, Listing, child, unwrapped
from histopick.datasets.masks import open_npy, renumbered
from histopick.datasets.split_names import FOLD, split_folders
from histopick.errors import InputError
from histopick.schemas.datasets import Split

_MASK_ENDING = re.compile(r"[_-](masks?|labels?|inst|instances?|seg|gt)$")
NUCLEUS_CHANNELS = 5  # one for each type of cell; the sixth is the background
# JPEG would blur the labels.
MASK_SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".npy", ".npz", ".mat", ".xml")
OF_NUCLEI = (".mat", ".xml")
CELLVIT_FOLDS = ["fold0", "fold1", "fold2"]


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


def read_pannuke(source: Path) -> Listing | None:
    top = unwrapped(source)
    candidates = [top] if FOLD.fullmatch(top.name) else subfolders(top)
    folds = {int(m[1]): folder for folder in candidates if (m := FOLD.fullmatch(folder.name))}
    arrays = {number: _arrays_in(folder) for number, folder in folds.items()}
    if not any(arrays.values()):
        return None
    numbers = range(3) if 0 in folds else range(1, 4)
    if missing := [f"fold {number}" for number in numbers if number not in folds]:
        raise InputError(
            f"{source} lacks PanNuke's {truncated_list(missing)}. "
            "Give the folder that holds all three folds."
        )
    items = []
    for number in numbers:
        if absent := {"images.npy", "masks.npy"} - arrays[number].keys():
            raise InputError(
                f"{folds[number]} has no {truncated_list(sorted(absent))}. Unpack it again."
            )
        images, masks = arrays[number]["images.npy"], arrays[number]["masks.npy"]
        path, mask = (file.relative_to(source).as_posix() for file in (images, masks))
        items += [
            Item(path, split="test" if number == numbers[-1] else "train", mask=mask, row=row)
            for row in range(_rows(images, masks))
        ]
    return Listing(source, source, "nuclei", items, public.PANNUKE.mpp, layout="pannuke")


def read_row(images: Path, masks: Path, row: int) -> tuple[Array, Array]:
    """Return a tile and its labels.

    Channels may share ids, and the first wins where they overlap.
    """
    pixels = np.asarray(open_npy(images)[row])
    channels = np.asarray(open_npy(masks)[row, ..., :NUCLEUS_CHANNELS])
    if not (pixels.min() >= 0 and pixels.max() <= 255) or 0 < pixels.max() <= 1:
        raise InputError(f"{images}: the pixels of tile {row} are not on a scale of 0 to 255.")
    first = (channels != 0).argmax(axis=-1)
    ids = np.take_along_axis(channels, first[..., None], axis=-1)[..., 0].astype(np.int64)
    return pixels.astype(np.uint8), renumbered(ids * NUCLEUS_CHANNELS + first)


def _arrays_in(fold: Path) -> dict[str, Path]:
    files = (fold / name for name in walk(fold))
    return {f.name.lower(): f for f in files if f.name.lower() in ("images.npy", "masks.npy")}


def _rows(images: Path, masks: Path) -> int:
    shape, mask_shape = open_npy(images).shape, open_npy(masks).shape
    if shape[3:] != (3,) or mask_shape != (*shape[:3], NUCLEUS_CHANNELS + 1):
        raise InputError(
            f"{images} has the shape {shape} and {masks} {mask_shape}, but PanNuke's are "
            "(N, H, W, 3) and (N, H, W, 6). Unpack the fold again."
        )
    return int(shape[0])


def read_monuseg(source: Path) -> Listing | None:
    top = unwrapped(source)
    parts: dict[Path, Split | None] = {}
    for folder in subfolders(top):
        name = folder.name.lower()
        if "monuseg" in name and ("train" in name or "test" in name):
            parts[unwrapped(folder)] = "train" if "train" in name else "test"
    notes = []
    if not parts:
        if not (
            child(top, "tissue images")
            or (
                "monuseg" in top.name.lower()
                and any(path.suffix == ".xml" for path in entries(top))
            )
        ):
            return None
        parts = {top: None}
        notes.append(
            f"{top} is one half of MoNuSeg. To use the official split, give the folder that holds "
            "both halves."
        )
    elif len(set(parts.values())) < 2:
        raise InputError(f"{top} needs both MoNuSeg's training folder and its test folder.")
    items: list[Item] = []
    for part, split in parts.items():
        images, outlines = (child(part, name) or part for name in ("tissue images", "annotations"))
        items += paired(source, images, outlines, (".xml",), split)
    return Listing(source, source, "nuclei", items, public.MONUSEG.mpp, notes)


def read_images_and_masks(source: Path) -> Listing | None:
    top, notes = unwrapped(source), list[str]()
    parts: Mapping[Path, Split | None] = split_folders(top, notes) or {top: None}
    found = {part: (child(part, "images"), child(part, "masks", "labels")) for part in parts}
    if not any(images and masks for images, masks in found.values()):
        return None
    items: list[Item] = []
    for part, (images, masks) in found.items():
        if not (images and masks):
            raise InputError(f"{part} needs both images/ and masks/, as the other splits have.")
        items += paired(source, images, masks, MASK_SUFFIXES, parts[part])
    if [part.name for part in parts] == CELLVIT_FOLDS and child(top, "dataset_config.yaml"):
        notes.append(f"{top} is taken as PanNuke, as CellViT prepares it.")
        return Listing(source, source, "nuclei", items, public.PANNUKE.mpp, notes, layout="pannuke")
    are_plain = not any(str(item.mask).lower().endswith(OF_NUCLEI) for item in items)
    return Listing(source, source, "nuclei", items, None, notes, may_have_class_masks=are_plain)


READERS = read_pannuke, read_monuseg, read_images_and_masks
