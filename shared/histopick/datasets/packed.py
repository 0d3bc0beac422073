"""Read a packed dataset."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from histopick._utils.arrays import Array, Tiles
from histopick.datasets.jpeg import JpegTiles
from histopick.errors import HistopickError
from histopick.schemas.datasets import Index, Manifest, Shard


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
