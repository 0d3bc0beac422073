"""The tiles that CLAM or TRIDENT chose in a slide: `coords` in an HDF5 file of its name."""

import re
from collections.abc import Iterable
from pathlib import Path

import h5py
import numpy as np

from histopick._utils.archives import on_disk
from histopick._utils.text import truncated_list
from histopick.errors import InputError
from histopick.schemas.slides import Coordinates


def coordinate_files(slides: Iterable[str], files: Iterable[str]) -> dict[str, list[str]]:
    """Return the files of coordinates by slide, for the slides that have any."""
    by_stem: dict[str, list[str]] = {}
    for file in files:
        by_stem.setdefault(re.sub("_patches$", "", Path(file).stem.casefold()), []).append(file)
    return {slide: found for slide in slides if (found := by_stem.get(Path(slide).stem.casefold()))}


def read_coordinates(files: list[Path]) -> Coordinates | None:
    """Read one slide's coordinates, which its files of features repeat, if any file has them."""
    found = {path: fields for path in files if (fields := _fields_in(path))}
    sized = {p: Coordinates.checked(fields, p) for p, fields in found.items() if fields["size"]}
    if found and not sized:
        raise InputError(
            f"{next(iter(found))} does not state the size of its tiles. Put the slide's file from "
            "patches/ beside it."
        )
    if len({each.model_dump_json(exclude={"magnification"}) for each in sized.values()}) > 1:
        raise InputError(f"{truncated_list(sized)} hold other tiles of one slide. Keep one set.")
    return next(iter(sized.values()), None)


def _fields_in(path: Path) -> dict[str, object] | None:
    try:
        with h5py.File(on_disk(path), locking=False) as file:
            if "coords" not in file:
                return None
            stated = {
                key: np.ravel(value)[0]
                for key, value in file["coords"].attrs.items()
                if np.size(value)
            }
            corners = np.asarray(file["coords"]).reshape(-1, 2).astype(np.int64).tolist()
        size, level = stated.get("patch_size", 0), stated.get("patch_level", 0)  # CLAM's
        scanned, target = (float(stated.get(f"{k}_magnification", 0)) for k in ("level0", "target"))
        if "patch_size_level0" in stated or target > 0:  # TRIDENT's
            size, level = stated.get("patch_size_level0") or size * scanned / target, 0
        magnification = scanned if scanned > 0 else None
        return {
            "corners": corners,
            "size": round(size),
            "level": int(level),
            "magnification": magnification,
        }
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{path} holds no readable `coords` ({error}). Copy it again.") from None
