"""safetensors, read and written a tensor at a time, which its own library cannot do."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from histopick._utils.files import CHUNK_BYTES
from histopick.checkpoints.as_scored import MAX_HEADER_BYTES, METADATA_KEY
from histopick.checkpoints.containers.base import DAMAGED, Container, LazyTensor, read_values
from histopick.encoders.base import Tensors
from histopick.errors import InputError

# In the order in which its own writer lays them out, on which the digests of stored weights depend.
DTYPES = {
    "U64": torch.uint64,
    "I64": torch.int64,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F32": torch.float32,
    "U32": torch.uint32,
    "I32": torch.int32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def read(path: Path) -> Container:
    with path.open("rb") as file:
        length = min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES)
        header, size = json.loads(file.read(length)), file.seek(0, 2)
    container = Container({}, dict(header.pop("__metadata__", None) or {}))
    for key, entry in header.items():
        if entry["dtype"] not in DTYPES:
            raise InputError(f"its {key} is quantised to {entry['dtype']}, which is not read.")
        outline = torch.empty(entry["shape"], dtype=DTYPES[entry["dtype"]], device="meta")
        start, end = (8 + length + offset for offset in entry["data_offsets"])
        if not 0 <= start == end - outline.nbytes <= end <= size:
            raise InputError(DAMAGED)
        container.tensors[key] = LazyTensor(outline, partial(_load, path, start, outline))
    return container


def serialised(
    outlines: Tensors, load: Callable[[str], Tensor], description: Mapping[str, Any]
) -> tuple[int, Iterator[bytes]]:
    """Return a file's size and content.

    `load` gives the values of each outline, when its turn comes.
    """
    metadata = {METADATA_KEY: json.dumps(description, sort_keys=True)}
    header: dict[str, Any] = {"__metadata__": metadata}
    order, end = [*_NAMES], 0
    keys = sorted(outlines, key=lambda key: (order.index(outlines[key].dtype), key))
    for key in keys:
        tensor = outlines[key]
        offsets = [end, end := end + tensor.nbytes]
        header[key] = {
            "dtype": _NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)

    def chunks() -> Iterator[bytes]:
        yield len(text).to_bytes(8, "little") + text
        for key in keys:
            values = load(key).detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            for start in range(0, len(values), CHUNK_BYTES):
                yield values[start : start + CHUNK_BYTES].tobytes()

    return 8 + len(text) + end, chunks()


def _load(path: Path, start: int, outline: Tensor) -> Tensor:
    with path.open("rb") as file:
        return read_values(file, start, outline.numel(), outline.dtype).view(outline.shape)
