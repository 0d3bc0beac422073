"""The patch tokens of an image of any size, from tiles that do not overlap."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from histopick._utils.arrays import Array
from histopick.encoders.embedding import Embedder
from histopick.schemas.datasets import TILE_SIZE


def token_grid(
    embedder: Embedder, image: Array, on_tiles: Callable[[int], None], depths: int = 4
) -> Array:
    """Return the encoder's last `depths` maps side by side, as (rows, columns, D) float16."""
    patch = embedder.encoder.stride
    height, width = (window_side(length, TILE_SIZE, patch) for length in image.shape[:2])
    down, across = math.ceil(image.shape[0] / height), math.ceil(image.shape[1] / width)
    tiles = padded(image, down * height, across * width).reshape(down, height, across, width, 3)

    def encode(batch: Tensor) -> Tensor:
        return torch.cat(embedder.encoder.token_maps(batch, normed=True)[-depths:], dim=-1)

    strips = [embedder.run(encode, strip.swapaxes(0, 1), on_tiles) for strip in tiles]
    grid = np.concatenate([np.hstack([*strip], dtype=np.float16) for strip in strips])
    return grid[: math.ceil(image.shape[0] / patch), : math.ceil(image.shape[1] / patch)]


def window_side(length: int, most: int, multiple: int) -> int:
    """Return the side of the tiles for an image: `most`, or less if the image is smaller."""
    return multiple * max(1, min(most // multiple, math.ceil(length / multiple)))


def padded(array: Array, height: int, width: int) -> Array:
    """Pad to at least this size, by mirroring at the bottom and the right."""
    extra = [(0, max(0, height - array.shape[0])), (0, max(0, width - array.shape[1]))]
    if not (extra[0][1] or extra[1][1]):
        return array
    return np.pad(array, extra + [(0, 0)] * (array.ndim - 2), mode="symmetric")
