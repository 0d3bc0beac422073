"""DINO's crop augmentation, in OpenCV on uint8 RGB.

The paper's blur (kernel 3, σ up to 0.15) changes no 8-bit pixel, so it is not applied.
"""

import math
from dataclasses import dataclass, fields, replace

import cv2
import numpy as np

from histopick._utils.arrays import Array
from histopick.schemas.training import CropSettings

MAX_ASPECT = 4 / 3
SOLARISE_FROM = 64
_LUMA = np.array([0.299, 0.587, 0.114])
_LEVELS = np.arange(256, dtype=np.float32)


@dataclass(frozen=True)
class Augmentation:
    """The defaults are those of the first global crop."""

    size: int = 224
    scale: tuple[float, float] = (0.4, 1.0)
    flip: float = 0.5
    jitter: float = 0.8
    brightness: float = 0.4
    contrast: float = 0.4
    saturation: float = 0.2
    hue: float = 0.1
    greyscale: float = 0.01
    solarise: float = 0

    def __call__(self, tile: Array, random: np.random.Generator) -> Array:
        top, left, height, width = crop_box(tile.shape[0], tile.shape[1], self.scale, random)
        crop = tile[top : top + height, left : left + width]
        view: Array = cv2.resize(crop, (self.size, self.size), interpolation=cv2.INTER_CUBIC)
        if random.random() < self.flip:
            view = cv2.flip(view, 1)
        if random.random() < self.jitter:
            steps = [
                (adjust_brightness, 1 + random.uniform(-self.brightness, self.brightness)),
                (adjust_contrast, 1 + random.uniform(-self.contrast, self.contrast)),
                (adjust_saturation, 1 + random.uniform(-self.saturation, self.saturation)),
                (adjust_hue, random.uniform(-self.hue, self.hue)),
            ]
            for position in random.permutation(len(steps)):
                adjust, amount = steps[position]
                view = adjust(view, amount)
        if random.random() < self.greyscale:
            view = adjust_saturation(view, 0)
        return solarised(view) if self.solarise and random.random() < self.solarise else view


def multi_crop(settings: CropSettings) -> list[Augmentation]:
    """Return the two global crops, and then the local ones."""
    colours = {field.name for field in fields(Augmentation)} - {"solarise"}
    first = Augmentation(
        settings.global_size, settings.global_scale, **settings.model_dump(include=colours)
    )
    local = replace(first, size=settings.local_size, scale=settings.local_scale)
    return [first, replace(first, solarise=settings.solarise), *[local] * settings.local_count]


def crop_box(
    height: int, width: int, scale: tuple[float, float], random: np.random.Generator
) -> tuple[int, int, int, int]:
    """Draw the top, left, height and width of a box with a random share of the area."""
    for _ in range(10):
        area = height * width * random.uniform(*scale)
        aspect = math.exp(random.uniform(-1, 1) * math.log(MAX_ASPECT))
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = random.integers(height - rows + 1), random.integers(width - columns + 1)
            return int(top), int(left), rows, columns
    return 0, 0, height, width


def adjust_brightness(image: Array, factor: float) -> Array:
    return _mapped(image, _LEVELS * factor)


def adjust_contrast(image: Array, factor: float) -> Array:
    grey = float(_LUMA @ cv2.mean(image)[:3])
    return _mapped(image, (_LEVELS - grey) * factor + grey)


def adjust_saturation(image: Array, factor: float) -> Array:
    return cv2.transform(image, factor * np.eye(3) + (1 - factor) * _LUMA)


def adjust_hue(image: Array, turn: float) -> Array:
    hue, saturation, value = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2HSV))
    turned = _mapped(hue, (_LEVELS + round(turn * 180)) % 180)  # OpenCV's circle has 180 steps
    return cv2.cvtColor(cv2.merge([turned, saturation, value]), cv2.COLOR_HSV2RGB)


def solarised(image: Array) -> Array:
    return _mapped(image, np.where(_LEVELS < SOLARISE_FROM, _LEVELS, 255 - _LEVELS))


def _mapped(image: Array, levels: Array) -> Array:
    return cv2.LUT(image, levels.round().clip(0, 255).astype(np.uint8))
