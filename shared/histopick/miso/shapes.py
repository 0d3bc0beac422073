"""Masks: procedural shapes, and what the scenarios make of them."""

import math

import cv2
import numpy as np

from histopick._utils.arrays import Array
from histopick.errors import InputError

ENLARGEMENT = 10
PUBLISHED_PATCH, PUBLISHED_SIDE = 96, 3000  # lengths in pixels are given for these
CELL_RADII, CELL_COVER = (8, 16), 0.4
DISC_RADII, DISC_WINDOW, DISC_FOREGROUND = (100, 300), 20, 0.8
AFFINE_WARPS = ((1.3, 0.7), (1.5, 0.5))  # rotation and shear
AFFINE_SHIFT = (3000, 800)
WARPS = 8 + len(AFFINE_WARPS)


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
