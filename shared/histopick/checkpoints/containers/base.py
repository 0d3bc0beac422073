"""What any container holds: tensors that are read when asked for, and other values."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

import torch
from torch import Tensor

from histopick.errors import InputError, LimitError

MAX_ENTRIES, MAX_NESTING = 10**6, 16  # references let a small file repeat itself without end
OPTIMISER_KEYS = {"optimizer", "optimiser", "optimizers", "optimizer_states"}
DAMAGED = (
    "it is truncated, damaged or still being written. "
    "Wait for the trainer to finish it, or copy it again."
)


@dataclass(frozen=True)
class LazyTensor:
    outline: Tensor  # its shape and type, on the meta device
    load: Callable[[], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "LazyTensor":
        outline = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return cls(outline, tensor.detach().cpu)


@dataclass(frozen=True)
class Container:
    tensors: dict[str, LazyTensor]  # nested keys are joined with dots
    fields: dict[str, Any]  # all else, likewise
    pickled: bool = False
    skipped: list[str] = field(default_factory=list)  # the classes and functions that it names

    @classmethod
    def of(cls, content: object, skipped: list[str] | None = None) -> "Container":
        container = cls({}, {}, True, skipped or [])
        for key, value in flattened(content):
            value = LazyTensor.of(value) if isinstance(value, Tensor) else value
            (container.tensors if isinstance(value, LazyTensor) else container.fields)[key] = value
        return container


def flattened(content: object) -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested mappings, and of lists of mappings, but not an optimiser's."""
    pending: list[tuple[tuple[str, ...], Any]] = [((), content)]
    for _ in range(MAX_ENTRIES):
        if not pending:
            return
        path, value = pending.pop()
        if isinstance(value, list | tuple) and any(isinstance(v, Mapping) for v in value[:100]):
            value = dict(enumerate(value))
        if not isinstance(value, Mapping):
            yield ".".join(path), value
        elif len(path) < MAX_NESTING:
            named = [(str(k), v) for k, v in value.items() if isinstance(k, str | int)]
            pending += [((*path, k), v) for k, v in reversed(named) if k not in OPTIMISER_KEYS]
    raise LimitError(f"it holds over {MAX_ENTRIES:,} entries.")


def read_values(file: IO[bytes], start: int, count: int, dtype: torch.dtype) -> Tensor:
    """Read, and not mapped: a trainer that truncated a mapped file would kill this process."""
    values = torch.empty(count * dtype.itemsize, dtype=torch.uint8, device="cpu")
    file.seek(start)
    if file.readinto(values.numpy()) != len(values):  # type: ignore[attr-defined]
        raise InputError(DAMAGED)
    return values.view(dtype)
