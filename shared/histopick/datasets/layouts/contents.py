"""What the readers of containers share: a first look at a path, and rows in any order."""

import os
import re
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histopick._utils import archives
from histopick._utils.files import walk
from histopick.datasets.listing import IMAGE_SUFFIXES, Content, Item
from histopick.datasets.slide import SLIDE_SUFFIXES
from histopick.errors import from_os_error
from histopick.schemas.datasets import StatedColumns
from histopick.tables.formats import PARQUET_SUFFIXES, SPREADSHEET_SUFFIXES

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", *SPREADSHEET_SUFFIXES, *PARQUET_SUFFIXES)
_OF_NOTE = (*archives.SUFFIXES, *HDF5_SUFFIXES, *TABLE_SUFFIXES, *SLIDE_SUFFIXES, ".h5.gz")
_PICTURES = re.compile(r"(^|/)(assets|figures|docs|thumbnails|contours|stitches|visualization)/")
# Gives the content of each of one file's items, which are in the order of their rows.
Pass = Callable[[list[Item]], Iterator[Content]]


@dataclass(frozen=True)
class Contents:
    source: Path
    root: Path
    images: int  # but for a README's figures, and the previews of CLAM and TRIDENT
    others: list[str]  # containers, tables and slides, below `root`
    stated: StatedColumns
    for_eva: bool = False

    @classmethod
    def of(cls, source: Path, stated: StatedColumns | None = None) -> "Contents":
        images, others = 0, []
        for name in [source.name] if source.is_file() else walk(source):
            if name.lower().endswith(IMAGE_SUFFIXES):
                images += not _PICTURES.search(name)
            elif name.lower().endswith(_OF_NOTE):
                others.append(name)
        return cls(
            source,
            source.parent if source.is_file() else source,
            images,
            sorted(others),
            stated or {},
        )

    def ending(self, *suffixes: str) -> list[str]:
        return [name for name in self.others if name.lower().endswith(suffixes)]


def _place(item: Item) -> tuple[int, str]:
    return item.row or 0, item.name


class Spooled:
    """At the first item of a file, one pass copies its wanted items to a temporary file."""

    def __init__(self, read: Pass, wanted: list[Item]) -> None:
        self._read, self._lock = read, threading.Lock()
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it goes with this object)
        self._pending: dict[str, list[Item]] = defaultdict(list)
        for item in wanted:
            self._pending[item.path].append(item)
        self._places: dict[str, tuple[int, int, tuple[str, tuple[int, ...]] | None]] = {}

    def __call__(self, item: Item) -> Content:
        if item.name not in self._places:
            with self._lock:
                if item.name not in self._places:
                    self._copy(sorted(self._pending[item.path], key=_place))
        offset, size, form = self._places[item.name]
        content = os.pread(self._file.fileno(), size, offset)
        return np.frombuffer(content, form[0]).reshape(form[1]) if form else content

    def _copy(self, items: list[Item]) -> None:
        for item, content in zip(items, self._read(items), strict=True):
            form = (content.dtype.str, content.shape) if isinstance(content, np.ndarray) else None
            data, offset = (
                content if isinstance(content, bytes) else content.tobytes(),
                self._file.tell(),
            )
            try:
                self._file.write(data)
            except OSError as error:
                raise from_os_error(error, f"{tempfile.gettempdir()} (TMPDIR)") from None
            self._places[item.name] = offset, len(data), form
