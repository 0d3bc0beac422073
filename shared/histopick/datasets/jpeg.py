"""Shards of JPEG tiles, about a quarter of the size of raw ones.

A shard is count + 1 little-endian 64-bit offsets from its own start, and then the files.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from histopick._utils.arrays import Array
from histopick.errors import HistopickError
from histopick.schemas.datasets import TILE_SIZE

# Colour keeps its full resolution, since that is where stains differ.
OPTIONS = [
    cv2.IMWRITE_JPEG_QUALITY,
    95,
    cv2.IMWRITE_JPEG_SAMPLING_FACTOR,
    cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444,
]


def encode(tile: Array) -> bytes:
    return cv2.imencode(".jpg", cv2.cvtColor(tile, cv2.COLOR_RGB2BGR), OPTIONS)[1].tobytes()


def shard_bytes(files: Sequence[bytes]) -> bytes:
    offsets = np.cumsum([8 * (len(files) + 1), *map(len, files)]).astype("<u8")
    return offsets.tobytes() + b"".join(files)


class JpegTiles:
    """Indexed like an array of tiles, and decoded as it is."""

    def __init__(self, path: Path, count: int) -> None:
        self._bytes, self._count = np.memmap(path, np.uint8, "r"), count
        self._offsets = np.frombuffer(self._bytes, "<u8", count + 1)
        if self._offsets[-1] != len(self._bytes):
            raise ValueError("its offsets do not match its size")

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, rows: Any) -> Array:
        if np.ndim(chosen := np.arange(self._count)[rows]):
            return np.stack([self[row] for row in chosen])
        file = self._bytes[self._offsets[chosen] : self._offsets[chosen + 1]]
        tile = cv2.imdecode(file, cv2.IMREAD_COLOR) if len(file) else None
        if tile is None or tile.shape != (TILE_SIZE, TILE_SIZE, 3):
            raise HistopickError("A shard holds a damaged tile. Add the dataset again.")
        return cv2.cvtColor(tile, cv2.COLOR_BGR2RGB)
