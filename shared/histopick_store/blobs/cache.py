"""A worker's disk cache of blobs and embeddings, bounded by dropping the least recently used."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from histopick._utils.files import PARTIAL_SUFFIX, is_abandoned

SCAN_SHARE = 0.01  # of the time, at most, goes on looking through a large cache


@dataclass
class Cache:
    folder: Path
    max_bytes: int
    _trim_at: float = 0

    def trim(self) -> None:
        """Make room, unless that was done a short while ago."""
        if (started := time.monotonic()) >= self._trim_at:
            self.make_room()
            self._trim_at = started + (time.monotonic() - started) / SCAN_SHARE

    def use(self, path: Path) -> bool:
        """Tell whether the file is there. If so, it is now the last to be dropped."""
        try:
            os.utime(path)
        except FileNotFoundError:
            return False
        return True

    def make_room(self, size: int = 0) -> None:
        """Drop files to make room. One that is still mapped stays readable."""
        files = []
        for kind in ("blobs", "embeddings"):
            for path in (self.folder / kind).rglob("*"):
                with suppress(FileNotFoundError):  # workers may share the folder
                    if path.name.endswith(PARTIAL_SUFFIX):
                        if is_abandoned(path):
                            path.unlink()
                    elif path.is_file():
                        files.append(((status := path.stat()).st_mtime, status.st_size, path))
        excess = size + sum(file_size for _, file_size, _ in files) - self.max_bytes
        for _, file_size, path in sorted(files):
            if excess <= 0:
                break
            path.unlink(missing_ok=True)
            excess -= file_size
