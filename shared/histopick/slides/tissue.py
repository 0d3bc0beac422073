"""Where a slide has tissue."""

import cv2
import numpy as np

from histopick._utils.arrays import Array

# Otsu's method splits any picture in two, also one that is all glass or all tissue.
SATURATION_BOUNDS = (15, 40)
DARKEST = 30  # below it lie ink and the slide's edge, whose saturation is noise
PEN_HUES = (35, 105)  # green to light blue, of OpenCV's 180; haematoxylin lies beyond
LEAST_SHARE = 0.5
MEMBRANE, FAT_CELL, LEAST_FAT = 30, 150, 200  # the widest of each, and the narrowest, in µm
FAT_PIXEL = 8  # µm; fat is looked for at no finer scale
LEAST_CONTRAST = 5  # of a membrane, in grey levels


def tissue_mask(picture: Array, micrometres: float) -> Array:
    """Find tissue by Otsu's threshold on the saturation, and fat.

    `micrometres` is a pixel's side.
    """
    hue, saturation, brightness = cv2.split(cv2.cvtColor(picture, cv2.COLOR_RGB2HSV))
    is_stain = (brightness > DARKEST) & ((hue < PEN_HUES[0]) | (hue > PEN_HUES[1]))
    saturation = cv2.medianBlur(saturation * is_stain, 5)
    threshold, _ = cv2.threshold(saturation, 0, 255, cv2.THRESH_OTSU)
    stained = saturation > np.clip(threshold, *SATURATION_BOUNDS)
    return np.asarray(stained | _fat(picture, is_stain, stained, micrometres))


def _fat(picture: Array, is_stain: Array, stained: Array, micrometres: float) -> Array:
    """Find fat: as pale as glass, but crossed by thin, stained membranes, and over a wide area."""
    pixel = max(micrometres, FAT_PIXEL)
    size = [max(1, round(length * micrometres / pixel)) for length in stained.shape[::-1]]

    def shrunk(values: Array) -> Array:
        return cv2.resize(values.astype(np.float32), size, interpolation=cv2.INTER_AREA)

    def disc(diameter: float) -> Array:
        side = 2 * max(1, round(diameter / pixel / 2)) + 1
        return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side))

    # The membranes absorb more green than red, which dust and scratches do not.
    pinkness = shrunk(cv2.subtract(picture[..., 0], picture[..., 1]) * is_stain)
    membranes = cv2.morphologyEx(pinkness, cv2.MORPH_TOPHAT, disc(MEMBRANE)) >= LEAST_CONTRAST
    meshed = cv2.morphologyEx(membranes.astype(np.uint8), cv2.MORPH_CLOSE, disc(FAT_CELL))
    # Dense tissue's own gaps and edges stay as they are.
    pale = cv2.blur(shrunk(stained), disc(FAT_CELL).shape) < LEAST_SHARE
    fat = cv2.morphologyEx(meshed * pale, cv2.MORPH_OPEN, disc(LEAST_FAT), borderValue=0)
    return cv2.resize(fat, stained.shape[::-1], interpolation=cv2.INTER_NEAREST) > 0


def shares(mask: Array, scale: int, corners: Array, side: int) -> Array:
    """Return how much of each tile is in the mask, whose pixels have the side `scale`."""
    sums = cv2.integral(mask.astype(np.uint8))
    left, top = (corners // scale).T
    right, bottom = np.minimum(-((corners + side) // -scale), mask.shape[::-1]).T
    inside = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
    return np.asarray(inside / ((right - left) * (bottom - top)))


def tissue_corners(mask: Array, scale: int, bounds: tuple[int, ...], side: int) -> Array:
    """Return the (n, 2) x and y of the tiles, on a grid without overlap, that are mostly tissue."""
    x, y = np.meshgrid(*(bounds[n] + np.arange(bounds[n + 2] // side) * side for n in (0, 1)))
    corners = np.column_stack([x.ravel(), y.ravel()])
    return corners[shares(mask, scale, corners, side) >= LEAST_SHARE]
