"""A slide's files, the tiles chosen in it, and its pixels. Sizes are those of its finest level."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import cv2
import h5py
import numpy as np
import openslide
from PIL import Image

from histopick._utils.archives import on_disk
from histopick._utils.arrays import Array
from histopick._utils.files import walk
from histopick._utils.text import truncated_list
from histopick.datasets import images
from histopick.datasets.images import CorruptImageError, read_image
from histopick.errors import InputError
from histopick.schemas.datasets import Coordinates

SLIDE_SUFFIXES = (
    *(".svs", ".tif", ".tiff", ".ndpi", ".scn", ".mrxs", ".bif", ".svslide", ".vms", ".vmu"),
    *(".czi", ".dcm", ".avs"),
)
OVERVIEW_SIDE = 2048
BLOCK_SIDE = 1024  # read at once, so that a slide without a pyramid takes no more memory
PLAUSIBLE_MPP = (0.1, 2.2)  # 100× to 5×
LEVEL_TOLERANCE = 1.02  # a level's downsample is seldom a whole number


def find_slides(sources: Iterable[Path], *, may_be_none: bool = False) -> dict[str, Path]:
    """Find the slides, and name each for its file, or for its path below the given folder."""
    slides: dict[str, Path] = {}
    for source in sources:
        names = [source.name] if source.is_file() else _slides_below(source)
        if not (names or may_be_none):
            raise InputError(f"{source} holds no slides ({', '.join(SLIDE_SUFFIXES)}).")
        for name in names:
            path = (source if source.is_file() else source / name).resolve()
            if path not in slides.values() and slides.setdefault(name, path) != path:
                raise InputError(
                    f"{slides[name]} and {path} have the same name. Give the folder above both."
                )
    return slides


def companions(slide: Path) -> list[Path]:
    """Return the other files that OpenSlide reads, for the formats that have any."""
    suffix = slide.suffix.lower()
    if suffix == ".mrxs" and (folder := slide.with_suffix("")).is_dir():
        return [folder / name for name in sorted(walk(folder))]
    pattern = {".dcm": f"*{slide.suffix}", ".vms": f"{slide.stem}*", ".vmu": f"{slide.stem}*"}
    beside = slide.parent.glob(pattern[suffix]) if suffix in pattern else ()
    return sorted(path for path in beside if path != slide and path.is_file())


def _slides_below(folder: Path) -> list[str]:
    slides: dict[object, str] = {}
    for name in sorted(walk(folder)):
        if name.lower().endswith(SLIDE_SUFFIXES):
            # A DICOM slide is a folder with a file for each level.
            slides.setdefault(Path(name).parent if name.lower().endswith(".dcm") else name, name)
    return list(slides.values())


@dataclass(frozen=True)
class Slide:
    name: str
    _file: openslide.AbstractSlide
    _path: Path

    @property
    def size(self) -> tuple[int, int]:
        """Return the width and the height."""
        return self._file.dimensions

    @property
    def bounds(self) -> tuple[int, int, int, int]:
        """Return the x, y, width and height of what was scanned.

        Some formats' canvas is far larger.
        """
        x, y, *size = (self._number(f"openslide.bounds-{k}") for k in ("x", "y", "width", "height"))
        left, top = int(x or 0), int(y or 0)
        width, height = (int(own or whole) for own, whole in zip(size, self.size, strict=True))
        return left, top, min(width, self.size[0] - left), min(height, self.size[1] - top)

    def side_of(self, tiles: Coordinates) -> int:
        if tiles.level >= self._file.level_count:
            raise InputError(f"{self.name} has no level {tiles.level}, which its coordinates name.")
        if any(x >= self.size[0] or y >= self.size[1] for x, y in tiles.corners):
            raise InputError(f"{self.name} is smaller than its coordinates reach. Are they a pair?")
        return round(tiles.size * self._file.level_downsamples[tiles.level])

    def stated_mpp(self) -> float:
        """Return the slide's µm/px, and raise unless it states one that can be believed."""
        mpp, power = (self._number(f"openslide.{key}") for key in ("mpp-x", "objective-power"))
        remedy = (
            "Give the true value with --slide-mpp or, for a benchmark, with slide_mpp under "
            "[benchmark_slides]."
        )
        if (mpp := mpp or images.stated_mpp(self._path)) is None:
            raise InputError(f"{self.name} states no µm/px. {remedy}")
        # 20× is about 0.5 µm/px.
        agrees = 4 < mpp * power < 25 if power else PLAUSIBLE_MPP[0] <= mpp <= PLAUSIBLE_MPP[1]
        if not agrees:
            objective = f" at {power:g}×" if power else ""
            raise InputError(
                f"{self.name} states {mpp:g} µm/px{objective}, which no scanner gives. {remedy}"
            )
        return mpp

    def level_for(self, downsample: float) -> int:
        """Return the coarsest level that is at least this fine."""
        return self._file.get_best_level_for_downsample(downsample * LEVEL_TOLERANCE)

    def read(self, box: tuple[int, int, int, int], size: tuple[int, int], level: int) -> Array:
        """Read the box (x, y, width, height), as RGB of this width and height."""
        downsample = self._file.level_downsamples[level]
        width, height = (max(1, round(length / downsample)) for length in box[2:])
        region = self._file.read_region(box[:2], level, (width, height))
        glass = Image.new("RGB", region.size, "white")  # where nothing was scanned
        glass.paste(region, mask=region)
        method = cv2.INTER_AREA if width > size[0] else cv2.INTER_CUBIC
        return cv2.resize(np.asarray(glass), size, interpolation=method)

    def overview(self) -> tuple[Array, int]:
        """Return the whole slide as a small picture, and the side of that picture's pixels."""
        scale = math.ceil(max(self.size) / OVERVIEW_SIDE)
        level = self.level_for(scale)
        step = max(1, int(BLOCK_SIDE * self._file.level_downsamples[level] / scale))
        width, height = (math.ceil(length / scale) for length in self.size)
        picture = np.empty((height, width, 3), np.uint8)
        for y, x in product(range(0, height, step), range(0, width, step)):
            across, down = min(step, width - x), min(step, height - y)
            box = (x * scale, y * scale, across * scale, down * scale)
            picture[y : y + down, x : x + across] = self.read(box, (across, down), level)
        return picture, scale

    def _number(self, key: str) -> float | None:
        try:
            number = float(self._file.properties[key])
        except (KeyError, ValueError):
            return None
        return number if 0 < number < math.inf else None


@contextmanager
def open_slide(path: Path, name: str) -> Iterator[Slide]:
    try:
        if openslide.OpenSlide.detect_format(path):
            file: openslide.AbstractSlide = openslide.OpenSlide(path)
        else:
            file = openslide.ImageSlide(Image.fromarray(read_image(path)))
        with file:
            yield Slide(name, file, path)
    except (CorruptImageError, openslide.OpenSlideError) as error:
        cause = f" ({error})" if isinstance(error, openslide.OpenSlideError) else ""
        raise InputError(
            f"{name} is corrupt, or is no slide that OpenSlide reads{cause}. Copy it again."
        ) from None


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
