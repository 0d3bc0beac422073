"""An open slide. Positions and sizes are in pixels of its finest level."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import openslide
from PIL import Image

from histopick._utils.arrays import Array
from histopick.datasets import tiff
from histopick.datasets.images import CorruptImageError, read_image
from histopick.errors import InputError
from histopick.schemas.slides import Coordinates

OVERVIEW_SIDE = 2048
BLOCK_SIDE = 1024  # read at once, so that a slide without a pyramid takes no more memory
PLAUSIBLE_MPP = (0.1, 2.2)  # 100× to 5×
LEVEL_TOLERANCE = 1.02  # a level's downsample is seldom a whole number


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
        remedy = "Give the true value with --slide-mpp."
        if (mpp := mpp or tiff.stated_mpp(self._path)) is None:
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
