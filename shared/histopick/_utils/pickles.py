"""Read a pickle as data. Each class and function that it names is replaced by a blank record."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, ClassVar

import numpy as np

MAX_DEPTH = 64
_WELL_KNOWN = ("torch.", "collections.", "argparse.", "builtins.", "__builtin__.", "_codecs.")


class Record:
    """What a pickle would have done to an object."""

    name: ClassVar[str]
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    elements: list[Any]
    state: Any = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments, record.entries, record.elements = arguments, {}, []
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.elements.append(value)


class _Unpickler(pickle._Unpickler):  # the C one allocates whatever a damaged file asks for
    identifiers: list[Any]

    def find_class(self, module: str, name: str) -> type[Record]:
        return type("Record", (Record,), {"name": f"{module}.{name}"})

    def persistent_load(self, identifier: Any) -> Any:
        self.identifiers.append(identifier)
        return identifier


def unpickle(file: IO[bytes], identifiers: list[Any] | None = None) -> Any:
    """Read a pickle as data.

    What lies outside the pickle stands in it as an identifier, which `identifiers` collects.
    """
    unpickler = _Unpickler(file, encoding="latin1")
    unpickler.identifiers = [] if identifiers is None else identifiers
    return unpickler.load()


class Simplifier:
    """Turns records into the mappings, lists and numbers that they hold."""

    def __init__(self, as_tensor: Callable[[Record], object | None]) -> None:
        self.skipped: set[str] = set()
        self._as_tensor = as_tensor
        self._done: dict[int, tuple[Any, Any]] = {}  # it keeps each value, so its id stays its own

    def __call__(self, value: Any, depth: int = 0) -> Any:
        if not isinstance(value, Record | dict | list | tuple):
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, None  # which is what a circle comes to
            if depth < MAX_DEPTH:
                self._done[id(value)] = value, self._simplified(value, depth + 1)
        return self._done[id(value)][1]

    def _simplified(self, value: Any, depth: int) -> Any:
        if isinstance(value, Record):
            return self._as_tensor(value) or self(self._content(value), depth)
        if isinstance(value, dict):
            return {key: self(each, depth) for key, each in value.items()}
        return [self(each, depth) for each in value]

    def _content(self, record: Record) -> Any:
        if record.name.startswith("torch._utils._rebuild_parameter"):
            return record.arguments[0]
        if record.name == "torch._tensor._rebuild_from_type_v2":  # a tensor with attributes
            return record.arguments[0](*record.arguments[2])
        if record.name.endswith(".multiarray.scalar"):
            return _numpy_scalar(*record.arguments)
        if not record.name.startswith(_WELL_KNOWN):
            self.skipped.add(record.name)
        if record.name == "collections.OrderedDict" and record.arguments:  # as Python 2 wrote it
            return dict(record.arguments[0])
        if record.entries or record.elements or not isinstance(state := record.state, dict):
            return record.entries or record.elements or None
        if record.name.startswith("omegaconf."):
            return state.get("_content", state.get("_val"))
        if "_modules" in state:  # a whole `nn.Module`
            parts = (state.get(part) for part in ("_parameters", "_buffers", "_modules"))
            return {k: v for p in parts for k, v in (getattr(p, "entries", p) or {}).items()}
        return state


def numeric_array(record: Record) -> "np.ndarray[Any, Any]":
    """Rebuild a pickled array of numbers, and raise ValueError, or the like, for anything else."""
    _, shape, dtype, is_fortran, content = record.state
    kind = np.dtype(str(dtype.arguments[0])).newbyteorder(dtype.state[1])
    if kind.kind not in "biuf":
        raise ValueError("it is no array of numbers")
    return np.frombuffer(content, kind).reshape(shape, order="F" if is_fortran else "C")


def _numpy_scalar(dtype: Record, content: Record | bytes) -> Any:
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        raw = content if isinstance(content, bytes) else content.arguments[0].encode("latin1")
        if (kind := np.dtype(str(dtype.arguments[0]))).kind in "biuf":
            return np.frombuffer(raw, kind).item()
    return None
