"""PanNuke: three folds of `images.npy` and `masks.npy`, 37 GB of float64 that stay on disk."""

from pathlib import Path

import numpy as np

from histopick._utils.arrays import Array
from histopick._utils.files import subfolders, walk
from histopick._utils.text import truncated_list
from histopick.datasets.listing import Item, Listing, unwrapped
from histopick.datasets.masks import open_npy, renumbered
from histopick.datasets.split_names import FOLD
from histopick.errors import InputError

PANNUKE_MPP = 0.25
NUCLEUS_CHANNELS = 5  # one for each type of cell; the sixth is the background


def read(source: Path) -> Listing | None:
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
    return Listing(source, source, "nuclei", items, PANNUKE_MPP, layout="pannuke")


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
