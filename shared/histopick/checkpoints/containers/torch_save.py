"""What torch writes: a zip archive, a row of pickles, or a distributed checkpoint of those."""

import io
import math
import re
import struct
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from histopick._utils.pickles import Record, Simplifier, unpickle
from histopick.checkpoints.containers.base import (
    DAMAGED,
    OPTIMISER_KEYS,
    Container,
    LazyTensor,
    read_values,
)
from histopick.checkpoints.files import LIGHTNING_META, part_beside
from histopick.errors import InputError

NOT_READ = (
    "its format is not read. Save a state dict with torch.save or safetensors; or, if the model "
    "is not PyTorch's, save its features as a .npz."
)
_STORAGE_TYPES = {
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Double": torch.float64,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Bool": torch.bool,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
}

Opener = Callable[[], AbstractContextManager[IO[bytes]]]
MAX_VALUE_BYTES = 10**6  # a larger value that is no tensor is a data loader's state, not a setting


@dataclass(frozen=True)
class _Storage:
    open: Opener
    start: int
    size: int


def read(path: Path) -> Container:
    return Container.of(*load(lambda: path.open("rb")))


def load(opener: Opener) -> tuple[Any, list[str]]:
    """Return the content, with lazy tensors, and the names of the objects that were skipped."""
    with opener() as file:
        is_archive = file.read(2) == b"PK"
        file.seek(0)
        content, storages = (_from_archive if is_archive else _from_pickles)(file, opener)
    simplify = Simplifier(partial(_as_tensor, storages))
    return simplify(content), sorted(simplify.skipped)


def dtype_named(record: type[Record]) -> torch.dtype:
    """Return the dtype that a storage's class, or a dtype itself, stands for."""
    name = record.name.rpartition(".")[2]
    dtype = _STORAGE_TYPES.get(name.removesuffix("Storage"), vars(torch).get(name))
    return dtype if isinstance(dtype, torch.dtype) else torch.uint8


def _from_archive(file: IO[bytes], opener: Opener) -> tuple[Any, dict[str, _Storage]]:
    archive, storages = zipfile.ZipFile(file), {}
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "data.pkl" not in members or "constants.pkl" in members:  # which is TorchScript's
        raise InputError(NOT_READ)
    for name, info in members.items():
        if info.compress_type == zipfile.ZIP_STORED:
            file.seek(info.header_offset + 26)  # the lengths of its name and its padding
            place = opener, info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        else:
            place = partial(_member, opener, info), 0
        storages[name.removeprefix("data/")] = _Storage(*place, info.file_size)
    with (pickled := storages["data.pkl"]).open() as member:  # zipfile would want its checksum
        member.seek(pickled.start)
        return unpickle(member), storages


@contextmanager
def _member(opener: Opener, info: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    with opener() as file, zipfile.ZipFile(file).open(info) as member:
        yield member


def _from_pickles(file: IO[bytes], opener: Opener) -> tuple[Any, dict[str, _Storage]]:
    if unpickle(file) != torch.serialization.MAGIC_NUMBER:
        raise InputError(NOT_READ)
    unpickle(file), unpickle(file)  # a version, and the writer's machine
    identifiers: list[Any] = []
    content, storages = unpickle(file, identifiers), {}
    dtypes = {each[2]: dtype_named(each[1]) for each in identifiers if each[0] == "storage"}
    for key in unpickle(file):
        size = int.from_bytes(file.read(8), "little") * dtypes[key].itemsize
        storages[key] = _Storage(opener, file.tell(), size)
        file.seek(size, 1)
    if file.tell() > file.seek(0, 2):
        raise InputError(DAMAGED)
    return content, storages


def _as_tensor(storages: dict[str, _Storage], record: Record) -> LazyTensor | None:
    if not record.name.startswith("torch._utils._rebuild_tensor"):
        return None
    (_, kind, key, *_), offset, shape, stride, *more = record.arguments
    dtype, storage = dtype_named(more[2] if record.name.endswith("v3") else kind), storages[key]
    outline = torch.empty(shape, dtype=dtype, device="meta")
    last = sum((length - 1) * step for length, step in zip(shape, stride, strict=True))
    count = last + 1 if outline.numel() else 0
    if min(offset, *stride, 0) < 0 or (offset + count) * dtype.itemsize > storage.size:
        raise InputError(DAMAGED)

    def load() -> Tensor:
        with storage.open() as file:
            values = read_values(file, storage.start + offset * dtype.itemsize, count, dtype)
        return values.as_strided(shape, stride)

    return LazyTensor(outline, load)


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
        return load(lambda: nullcontext(io.BytesIO(content)))


def read_distributed(path: Path) -> Container:
    with path.open("rb") as file:
        metadata = unpickle(file).state
    chunks, content, skipped = _chunks(path, metadata["storage_data"]), {}, set[str]()
    for key, entry in metadata["state_dict_metadata"].items():
        if not OPTIMISER_KEYS.isdisjoint(re.sub(r"^optimizer_\d+", "optimizer", key).split(".")):
            continue
        if entry.name.endswith(".TensorStorageMetadata"):
            dtype = dtype_named(entry.state["properties"].state[0])
            outline = torch.empty(entry.state["size"].arguments[0], dtype=dtype, device="meta")
            content[key] = LazyTensor(outline, partial(_assembled, outline, chunks[key]))
        elif chunks[key][0].length <= MAX_VALUE_BYTES:
            content[key], names = chunks[key][0].load()
            skipped.update(names)
    if (meta := path.with_name(LIGHTNING_META)).is_file():
        others, names = load(lambda: meta.open("rb"))
        content, skipped = others | content, skipped | {*names}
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
