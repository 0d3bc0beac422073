"""A first look at what a path holds, besides images."""

import re
from dataclasses import dataclass
from pathlib import Path

from histopick._utils import archives
from histopick._utils.files import walk
from histopick.datasets.listing import IMAGE_SUFFIXES
from histopick.datasets.slide_files import SLIDE_SUFFIXES
from histopick.tables.records import PARQUET_SUFFIXES, SPREADSHEET_SUFFIXES

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", *SPREADSHEET_SUFFIXES, *PARQUET_SUFFIXES)
_OF_NOTE = (*archives.SUFFIXES, *HDF5_SUFFIXES, *TABLE_SUFFIXES, *SLIDE_SUFFIXES, ".h5.gz")
_PICTURES = re.compile(r"(^|/)(assets|figures|docs|thumbnails|contours|stitches|visualization)/")


@dataclass(frozen=True)
class Contents:
    source: Path
    root: Path
    images: int  # but for a README's figures, and the previews of CLAM and TRIDENT
    others: list[str]  # containers, tables and slides, below `root`

    @classmethod
    def of(cls, source: Path) -> "Contents":
        images, others = 0, []
        for name in [source.name] if source.is_file() else walk(source):
            if name.lower().endswith(IMAGE_SUFFIXES):
                images += not _PICTURES.search(name)
            elif name.lower().endswith(_OF_NOTE):
                others.append(name)
        return cls(source, source.parent if source.is_file() else source, images, sorted(others))

    def ending(self, *suffixes: str) -> list[str]:
        return [name for name in self.others if name.lower().endswith(suffixes)]
