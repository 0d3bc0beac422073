"""What the numerical modules share."""

import io
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from histopick.errors import InputError

Array = NDArray[Any]


class Tiles(Protocol):
    """(count, height, width, 3) uint8, which may be decoded only when it is indexed."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Any, /) -> Array: ...


def as_array(values: Any) -> Array:
    """Return a numpy view of an array, a nested list or a tensor, without importing torch."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() < 4:
            values = values.float()  # numpy has no bfloat16
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError("The rows of the array differ in length.") from None


def npy_bytes(array: Array) -> bytes:
    # Through memory, because numpy's own writes lose the errno that tells a full disk.
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def npz_bytes(arrays: Mapping[str, Array]) -> bytes:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()
