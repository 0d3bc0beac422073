"""The images of a scenario. Each depends on the seed and on its own name alone."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Literal

import cv2
import numpy as np

from histopick._utils.arrays import Array
from histopick._utils.files import digest_of
from histopick.miso import shapes
from histopick.miso.sources import Source, bitmap_mask, split_by_subject, tissue_pixels
from histopick.schemas.miso import MisoSettings

Split = Literal["train", "test"]

PIECE_PIXELS = 2**17  # so many stay in the cache
FUZZ = 0.1
DSP_LEVELS = 103  # 0 to 0.4, in 8 bits
WITH_COLD_CLASS = ("EVP", "DSP", "EVSP")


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
        return twins + [Recipe(split, 0, 1, True, warp=n) for n in range(first * shapes.WARPS)]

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
            return shapes.warped(mask, recipe.warp)
        if scenario == "EVSP":
            random = self._random("cells", recipe.shape)
            return np.asarray(mask & shapes.cells(mask.shape, self.settings.patch, random))
        return mask & shapes.fractal(mask) if scenario == "FM" and recipe.label else mask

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
        yield from (Recipe(split, 0, 0, copy=n) for n in range(len(numbers) + shapes.WARPS // 2))
        yield from (Recipe(split, n, 1) for n in numbers)

    def _make_shape(self, number: int) -> Array:
        if self.sources:
            return bitmap_mask(self.sources[number], self.settings)
        return shapes.procedural_shape(self.settings.sides, self._random("shape", number))

    def _disc(self, recipe: Recipe) -> tuple[int, int, int]:
        name = self.sources[recipe.shape].name if self.sources else f"Shape {recipe.shape}"
        random = self._random("disc", recipe.split, recipe.shape)
        return shapes.disc(self._shape(recipe.shape), name, self.settings.patch, random)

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
