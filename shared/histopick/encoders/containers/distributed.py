"""A folder of `torch.distributed.checkpoint`: each chunk of a tensor is a small `torch.save`."""

import io
import math
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from histopick._utils.pickles import unpickle
from histopick.encoders.containers import torch_save
from histopick.encoders.containers.base import DAMAGED, OPTIMISER_KEYS, Container, LazyTensor
from histopick.encoders.parts import part_beside
from histopick.errors import InputError

MAX_VALUE_BYTES = 10**6  # a larger value that is no tensor is a data loader's state, not a setting


@dataclass(frozen=True)
class _Chunk:
    path: Path
    start: int
    length: int
    corner: tuple[int, ...]

    def load(self) -> tuple[Any, list[str]]:
        with self.path.open("rb") as file:
            file.seek(self.start)
            content = file.read(self.length)
        return torch_save.load(lambda: nullcontext(io.BytesIO(content)))


def read(path: Path) -> Container:
    with path.open("rb") as file:
        metadata = unpickle(file).state
    chunks, content, skipped = _chunks(path, metadata["storage_data"]), {}, set[str]()
    for key, entry in metadata["state_dict_metadata"].items():
        if not OPTIMISER_KEYS.isdisjoint(key.split(".")):
            continue
        if entry.name.endswith(".TensorStorageMetadata"):
            dtype = torch_save.dtype_named(entry.state["properties"].state[0])
            outline = torch.empty(entry.state["size"].arguments[0], dtype=dtype, device="meta")
            content[key] = LazyTensor(outline, partial(_assembled, outline, chunks[key]))
        elif chunks[key][0].length <= MAX_VALUE_BYTES:
            content[key], names = chunks[key][0].load()
            skipped.update(names)
    return Container.of(content, sorted(skipped))


def _chunks(metadata: Path, places: dict[Any, Any]) -> dict[str, list[_Chunk]]:
    chunks, sizes = defaultdict(list), dict[Path, int]()
    for index, place in ((index.state, place.state) for index, place in places.items()):
        if place.get("transform_descriptors") or place["relative_path"].endswith(".safetensors"):
            raise InputError("its chunks are not in the default form. Save it with the defaults.")
        if (path := metadata.with_name(place["relative_path"])) not in sizes:
            sizes[path] = part_beside(metadata, place["relative_path"]).stat().st_size
        if place["offset"] + place["length"] > sizes[path]:
            raise InputError(f"its shard {path.name}: {DAMAGED}")
        corner = index["offset"].arguments[0] if index.get("offset") else ()
        chunks[index["fqn"]].append(_Chunk(path, place["offset"], place["length"], corner))
    return chunks


def _assembled(outline: Tensor, chunks: list[_Chunk]) -> Tensor:
    whole, filled = torch.empty_like(outline, device="cpu"), 0
    try:
        for chunk in chunks:
            part = chunk.load()[0].load()
            place = (slice(a, a + n) for a, n in zip(chunk.corner, part.shape, strict=True))
            whole[tuple(place)] = part
            filled += part.numel()
    except Exception as error:
        raise InputError(DAMAGED) from error
    if filled != math.prod(whole.shape):
        raise InputError("its chunks do not fill its tensors. Save it from every rank.")
    return whole
