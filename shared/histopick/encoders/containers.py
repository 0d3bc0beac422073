"""Files of tensors. They are opened without running any code that they hold."""

import argparse
import json
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save_file
from torch import Tensor

from histopick.environment import check_limit
from histopick.errors import DiskFullError, HistopickError, InputError

Tensors = dict[str, Tensor]

MAX_NESTING = 4
# One key, because safetensors writes several in random order, which would change the digest.
METADATA_KEY = "histopick"

_numpy_scalar = np.float64(0).__reduce__()[0]
_ALLOWED_GLOBALS: list[Any] = [
    argparse.Namespace,
    _numpy_scalar,
    (_numpy_scalar, "numpy.core.multiarray.scalar"),  # its name in numpy 1
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"},
]


@dataclass(frozen=True)
class Container:
    tensors: Tensors  # nested keys are joined with dots
    fields: Mapping[str, Any]  # the top-level entries that are not tensors
    pickled: bool


def read_container(path: Path, *, mapped: bool) -> Container:
    """Only a file that nobody overwrites may be `mapped`: truncating it would kill this process."""
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        container = (_from_safetensors if is_safetensors else _from_pickle)(path, mapped)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # torch raises nearly any type on a damaged file
        raise InputError(
            "it is truncated, still being written, or not a checkpoint. "
            "Wait for the trainer to finish it, or copy it again."
        ) from error
    # Strides let a small file declare tensors of any size.
    size = sum(tensor.numel() * tensor.element_size() for tensor in container.tensors.values())
    check_limit("max_checkpoint_bytes", size, "the size of its tensors")
    return container


def write_tensors(path: Path, tensors: Tensors, description: Mapping[str, Any]) -> None:
    try:
        save_file(tensors, path, {METADATA_KEY: json.dumps(description, sort_keys=True)})
    except SafetensorError as error:
        if re.search("No space left|quota exceeded", str(error)):  # it keeps no errno
            raise DiskFullError.at(path) from None
        raise HistopickError(f"{path} could not be written: {error}") from None


def _from_safetensors(path: Path, mapped: bool) -> Container:
    if not mapped:
        content = path.read_bytes()
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        return Container(load(content), header.get("__metadata__") or {}, pickled=False)
    with safe_open(path, framework="pt") as file:
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        return Container(tensors, file.metadata() or {}, pickled=False)


def _from_pickle(path: Path, mapped: bool) -> Container:
    try:
        with torch.serialization.safe_globals(_ALLOWED_GLOBALS), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about pickle protocols
            mapped = mapped and zipfile.is_zipfile(path)  # the format before torch 1.6 cannot be
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(
                f"it would run {refused[1]} when unpickled, so it was not opened. If you trust "
                "it, load it yourself and save only its state dict, or save it as safetensors."
            ) from None
        raise
    if not isinstance(content, Mapping):
        raise InputError(f"it holds a {type(content).__name__}, not a state dict.")
    return container_of(content)


def container_of(content: Mapping[Any, Any]) -> Container:
    return Container(
        {key: tensor.cpu() for key, tensor in _flattened(content)}, content, pickled=True
    )


def _flattened(
    content: Mapping[Any, Any], prefix: str = "", depth: int = 1
) -> Iterator[tuple[str, Tensor]]:
    for key, value in content.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value.detach()
        elif isinstance(value, Mapping) and depth < MAX_NESTING and key != "optimizer":
            yield from _flattened(value, f"{prefix}{key}.", depth + 1)
