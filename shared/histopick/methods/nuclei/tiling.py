"""Overlapping tiles of an image, and one map from the maps of its tiles."""

from collections.abc import Iterable
from itertools import product

import numpy as np

from histopick._utils.arrays import Array


def corners(shape: tuple[int, ...], side: int, overlap: float) -> list[tuple[int, int]]:
    """Return the tiles' top left corners. The last of a row or column ends at the image's edge."""
    stride = max(1, round(side * (1 - overlap)))
    tops, lefts = (
        [*range(0, last, stride), last] for n in shape[:2] for last in [max(0, n - side)]
    )
    return list(product(tops, lefts))


def blend(tiles: Iterable[tuple[tuple[int, int], Array]], shape: tuple[int, int, int]) -> Array:
    """Return a (channels, H, W) mean of (corner, maps) that trusts each tile most at its centre."""
    total, weights = np.zeros(shape, np.float32), np.zeros(shape[1:], np.float32)
    for (top, left), maps in tiles:
        side = maps.shape[-1]
        ramp = np.bartlett(side + 2)[1:-1]  # never 0, since an image's edge has only one tile
        weight = np.outer(ramp, ramp)
        total[:, top : top + side, left : left + side] += maps * weight
        weights[top : top + side, left : left + side] += weight
    return total / weights
