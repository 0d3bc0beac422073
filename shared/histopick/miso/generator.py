"""The images of a scenario. Each depends on the seed and on its own name alone."""

import csv
import io
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Literal

import cv2
import numpy as np

from histopick._utils.arrays import Array
from histopick._utils.files import atomic_write, digest_of
from histopick.errors import InputError
from histopick.miso.sources import Source, bitmap_mask, split_by_subject, tissue_pixels
from histopick.schemas.miso import MisoSettings

ENLARGEMENT = 10
PUBLISHED_PATCH, PUBLISHED_SIDE = 96, 3000  # lengths in pixels are given for these
CELL_RADII, CELL_COVER = (8, 16), 0.4
DISC_RADII, DISC_WINDOW, DISC_FOREGROUND = (100, 300), 20, 0.8
AFFINE_WARPS = ((1.3, 0.7), (1.5, 0.5))  # rotation and shear
AFFINE_SHIFT = (3000, 800)
WARPS = 8 + len(AFFINE_WARPS)
Split = Literal["train", "test"]
PIECE_PIXELS = 2**17  # so many stay in the cache
FUZZ = 0.1
DSP_LEVELS = 103  # 0 to 0.4, in 8 bits
WITH_COLD_CLASS = ("EVP", "DSP", "EVSP")


def procedural_shape(sides: tuple[int, int], random: np.random.Generator) -> Array:
    """Draw a lobed body with its own limbs and pores, which covers about a third of the image."""
    height, width = random.integers(sides[0] // ENLARGEMENT, sides[1] // ENLARGEMENT + 1, 2)
    y, x = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
    radius, angle = np.hypot(x, y), np.arctan2(y, x)

    def wave(frequency: int) -> Array:
        return np.asarray(np.cos(frequency * angle + random.uniform(0, 2 * np.pi)))

    lobes = [random.uniform(0, 0.09) * wave(frequency) for frequency in (2, 3, 4)]
    outline = 0.62 + np.sum(lobes, 0) + random.uniform(0, 0.2) * wave(int(random.integers(5, 16)))
    grain = random.integers(6, 24)
    pores = cv2.resize(
        random.normal(size=(grain, grain)), (width, height), interpolation=cv2.INTER_CUBIC
    )
    is_pore = (pores > random.uniform(0.6, 2.5)) & (radius > 0.25)
    bitmap = 255 * ((radius < outline) & ~is_pore).astype(np.uint8)
    return np.asarray(cv2.resize(bitmap, None, fx=ENLARGEMENT, fy=ENLARGEMENT) > 127)


def warped(mask: Array, number: int) -> Array:
    height, width = mask.shape
    if number >= 8:
        rotation, shear = AFFINE_WARPS[number - 8]
        across, down = (shift * max(mask.shape) / PUBLISHED_SIDE for shift in AFFINE_SHIFT)
        to_source = [
            [math.cos(rotation), -math.sin(rotation + shear), across],
            [math.sin(rotation), math.cos(rotation + shear), down],
        ]
        flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
        return (
            cv2.warpAffine(mask.view(np.uint8), np.array(to_source), (width, height), flags=flags)
            > 0
        )
    by_rows, is_cosine, is_fast = (bool(number >> bit & 1) for bit in (2, 1, 0))
    lines = mask if by_rows else mask.T
    turns = np.pi * (3 if is_fast else 1) * np.arange(len(lines)) / len(lines)
    shifts = lines.shape[1] / 3 * (np.cos(turns) if is_cosine else np.sin(turns))
    rolled = np.stack(
        [np.roll(line, int(shift)) for line, shift in zip(lines, shifts, strict=True)]
    )
    return rolled if by_rows else np.ascontiguousarray(rolled.T)


def cells(shape: tuple[int, ...], patch: int, random: np.random.Generator) -> Array:
    """Draw random discs that cover 40% of the image."""
    least, most = (radius * patch / PUBLISHED_PATCH for radius in CELL_RADII)
    mean_area = math.pi * (least**2 + least * most + most**2) / 3
    count = round(-math.log(1 - CELL_COVER) * math.prod(shape) / mean_area)
    mask, bits = np.zeros(shape, np.uint8), 4  # of a fraction of a pixel
    discs = random.uniform([0, 0, least - 0.3], [shape[1], shape[0], most - 0.3], (count, 3))
    for x, y, radius in (discs * 2**bits).astype(int).tolist():
        cv2.circle(mask, (x, y), radius, [1], -1, shift=bits)
    return mask.view(bool)


def fractal(mask: Array) -> Array:
    """Repeat the shape at a tenth of the size, ten times each way."""
    height, width = mask.shape
    rows, columns = (np.flatnonzero(mask.any(axis=axis)) for axis in (1, 0))
    avoids_borders = min(rows[0], columns[0], height - 1 - rows[-1], width - 1 - columns[-1]) > 0
    if avoids_borders and mask.mean() <= 0.5:
        margin = round(50 * max(mask.shape) / PUBLISHED_SIDE)
        mask = mask[
            tuple(slice(max(0, n[0] - margin), n[-1] + 1 + margin) for n in (rows, columns))
        ]
    size = (math.ceil(width / 10), math.ceil(height / 10))
    small = cv2.resize(mask.view(np.uint8) * 255, size, interpolation=cv2.INTER_AREA) > 127
    return np.tile(small, (10, 10))[:height, :width]


def disc(mask: Array, name: str, patch: int, random: np.random.Generator) -> tuple[int, int, int]:
    """Choose the x, y and radius of a disc well inside the shape, in the image's middle."""
    scale, (height, width) = patch / PUBLISHED_PATCH, mask.shape
    window = (max(1, round(DISC_WINDOW * scale)),) * 2
    top, left = height // 4, width // 4
    middle = mask[top : height - top, left : width - left].astype(np.float32)
    if not (room := np.flatnonzero(cv2.blur(middle, window) > DISC_FOREGROUND)).size:
        raise InputError(
            f"{name} has no room for GSP's disc: its middle is nowhere solid. Remove that bitmap."
        )
    y, x = divmod(int(random.choice(room)), middle.shape[1])
    return left + x, top + y, round(random.integers(*DISC_RADII) * scale)


@dataclass(frozen=True)
class Recipe:
    split: Split
    shape: int  # or, in MISO-2, the user's image
    label: int
    fuzzy: bool = False
    copy: int = 0  # of MD's reference
    warp: int | None = None

    @property
    def name(self) -> str:
        parts = [
            f"class{self.label}-{self.shape:02}",
            f"copy{self.copy}" if self.copy else "",
            "" if self.warp is None else f"warp{self.warp}",
            "fuzzy" if self.fuzzy else "",
        ]
        return "-".join(filter(None, parts))


class Generator:
    def __init__(self, settings: MisoSettings, sources: list[Source]) -> None:
        self.settings, self.sources = settings, sources
        self._shape: Callable[[int], Array] = lru_cache(4)(self._make_shape)

    def recipes(self, split: Split) -> list[Recipe]:
        if self.settings.scenario == "MISO-2":
            parts = split_by_subject(self.sources, self.settings.seed)
            return [Recipe(split, n, int(parts.labels[n])) for n in getattr(parts, split).tolist()]
        first = 1 if self.settings.scenario == "MD" else 0  # its reference is in both splits
        numbers = range(first, len(self.sources) or self.settings.shapes)
        if self.settings.split_by_shape:
            numbers = numbers[split == "test" :: 2]
        clean = list(self._clean(split, numbers))
        twins = [replace(recipe, fuzzy=fuzzy) for recipe, fuzzy in product(clean, (False, True))]
        return twins + [Recipe(split, 0, 1, True, warp=n) for n in range(first * WARPS)]

    def is_cold(self, recipe: Recipe) -> bool:
        return self.settings.scenario in WITH_COLD_CLASS and recipe.label == 0

    def image(self, recipe: Recipe) -> Array:
        """Draw an (H, W) uint8 image, in which 255 stands for 1."""
        scenario = self.settings.scenario
        if scenario == "MISO-2":
            return tissue_pixels(self.sources[recipe.shape], self.settings)
        # GSP's classes share their noise, so that a pair differs in the disc alone.
        identity = replace(recipe, fuzzy=False, label=recipe.label * (scenario != "GSP"))
        random, mask = self._random(recipe.split, identity.name), self.foreground(recipe)

        coins = np.unpackbits(_noise(random, -(mask.size // -8), np.uint8), count=mask.size)
        levels = _noise(random, mask.size, np.uint16) if scenario == "DSP" else None
        inside = mask.view(np.uint8).ravel()
        for start in range(0, mask.size, PIECE_PIXELS):
            piece = slice(start, start + PIECE_PIXELS)
            pixels = np.negative(coins[piece], out=coins[piece])  # 1 becomes 255
            fill = np.zeros_like(pixels)
            if levels is not None:
                fill[:] = levels[piece] // (2**16 // DSP_LEVELS + 1)
            if recipe.fuzzy:
                fill |= _speckles(len(fill), random)
            cv2.copyTo(fill if self.is_cold(recipe) else ~fill, inside[piece], pixels)
        image: Array = coins.reshape(mask.shape)
        if scenario == "GSP" and recipe.label:
            x, y, radius = self._disc(recipe)
            cv2.circle(image, (x, y), radius, [0], -1)
        return image

    def foreground(self, recipe: Recipe) -> Array:
        mask, scenario = self._shape(recipe.shape), self.settings.scenario
        if recipe.warp is not None:
            return warped(mask, recipe.warp)
        if scenario == "EVSP":
            random = self._random("cells", recipe.shape)
            return np.asarray(mask & cells(mask.shape, self.settings.patch, random))
        return mask & fractal(mask) if scenario == "FM" and recipe.label else mask

    def salient(self, recipe: Recipe) -> Array:
        """Return the object that tells the classes apart."""
        if self.settings.scenario == "MISO-2":
            return self.image(recipe) > 0
        if self.settings.scenario != "GSP":
            return self.foreground(recipe)
        mask, (x, y, radius) = (
            np.zeros(self._shape(recipe.shape).shape, np.uint8),
            self._disc(recipe),
        )
        return cv2.circle(mask, (x, y), radius, [recipe.label], -1) > 0

    def _clean(self, split: Split, numbers: range) -> Iterator[Recipe]:
        if self.settings.scenario != "MD":
            yield from (Recipe(split, n, label) for n, label in product(numbers, (0, 1)))
            return
        # As many of the reference as balance the others and the warps, which have no twins.
        yield from (Recipe(split, 0, 0, copy=n) for n in range(len(numbers) + WARPS // 2))
        yield from (Recipe(split, n, 1) for n in numbers)

    def _make_shape(self, number: int) -> Array:
        if self.sources:
            return bitmap_mask(self.sources[number], self.settings)
        return procedural_shape(self.settings.sides, self._random("shape", number))

    def _disc(self, recipe: Recipe) -> tuple[int, int, int]:
        name = self.sources[recipe.shape].name if self.sources else f"Shape {recipe.shape}"
        random = self._random("disc", recipe.split, recipe.shape)
        return disc(self._shape(recipe.shape), name, self.settings.patch, random)

    def _random(self, *identity: object) -> np.random.Generator:
        return np.random.default_rng(int(digest_of([self.settings.seed, *identity]), 16))


def _speckles(count: int, random: np.random.Generator) -> Array:
    """Return pixels of which a share are 255, and the rest 0."""
    draws = random.bit_generator.random_raw(math.ceil(count / 4)).view(np.uint16)
    return np.asarray(np.negative((draws[:count] < math.ceil(FUZZ * 2**16)).view(np.uint8)))


def _noise(random: np.random.Generator, count: int, dtype: type[np.generic]) -> Array:
    """Draw uniformly over the type's range from raw bits, several times quicker than `integers`."""
    words = random.bit_generator.random_raw(count * np.dtype(dtype).itemsize // 8 + 1)
    return words.view(dtype)[:count]


def write_images(
    generator: Generator, folder: Path, workers: int, advance: Callable[[float], None]
) -> int:
    """Write each image, its salient object under `masks/`, and a manifest. Return how many."""
    recipes = generator.recipes("train") + generator.recipes("test")

    def write(recipe: Recipe) -> tuple[object, ...]:
        image, mask = (f"{part}{recipe.split}/{recipe.name}.png" for part in ("", "masks/"))
        salient = generator.salient(recipe).astype(np.uint8) * 255
        for name, pixels in ((image, generator.image(recipe)), (mask, salient)):
            with atomic_write(folder / name) as file:
                file.write(cv2.imencode(".png", pixels)[1].tobytes())
        advance(1 / len(recipes))
        return image, recipe.label, recipe.split, int(recipe.fuzzy), mask

    with ThreadPoolExecutor(workers) as pool:
        rows = [("path", "label", "split", "fuzzy", "mask"), *pool.map(write, recipes)]
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    with atomic_write(folder / "manifest.csv") as file:
        file.write(text.getvalue().encode())
    return len(recipes)
