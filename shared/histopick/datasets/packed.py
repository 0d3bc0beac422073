"""A packed dataset's shards, raw or JPEG, and how they are read.

A shard is count + 1 little-endian 64-bit offsets from its own start, and then the files.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from histopick._utils.arrays import Array, Tiles
from histopick.errors import HistopickError
from histopick.schemas.datasets import TILE_SIZE, Index, Manifest, Shard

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


@dataclass
class PackedDataset:
    name: str
    manifest: Manifest
    local_path: Callable[[str], Path]  # of a blob, by its digest

    @cached_property
    def index(self) -> Index:
        return Index.of(self.manifest, lambda digest: self.local_path(digest).read_bytes())

    def tiles(self, shard: Shard) -> Tiles:
        return open_tiles(self.local_path(shard.digest), shard)

    def read(self, shard: Shard, rows: Array | None = None) -> Array:
        """Decode the rows into memory, so that whoever uses them waits for no disk."""
        return self.tiles(shard)[np.arange(shard.count) if rows is None else rows]

    def masked_image(self, item: int) -> tuple[Array, Array]:
        """Return the (H, W, 3) image and its (H, W) labels, memory-mapped."""
        shard, row = self.places[item]
        return self.tiles(shard)[row], self.masks(shard)[row]

    @cached_property
    def places(self) -> list[tuple[Shard, int]]:
        return [(shard, row) for shard in self.manifest.shards for row in range(shard.count)]

    def masks(self, shard: Shard) -> Array:
        """Return (count, height, width) labels, memory-mapped."""
        with _whole():
            if shard.masks is None:
                raise ValueError("it has no masks")
            shape = (shard.count, *shard.size)
            return _mapped(self.local_path(shard.masks), shape, ["uint8", "uint16", "uint32"])


def open_tiles(path: Path, shard: Shard) -> Tiles:
    with _whole():
        if shard.codec == "jpeg":
            return JpegTiles(path, shard.count)
        return _mapped(path, (shard.count, *shard.size, 3), ["uint8"])


def _mapped(path: Path, shape: tuple[int, ...], dtypes: list[str]) -> Array:
    array: Array = np.lib.format.open_memmap(path, mode="r")
    if array.shape != shape or array.dtype.name not in dtypes:
        raise ValueError(f"it holds {array.dtype} of shape {array.shape}")
    return array


@contextmanager
def _whole() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise HistopickError(f"A shard is damaged: {error}. Add its dataset again.") from None
