"""Content whose digest is known only at its end, on its way into the blob store."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from histopick._utils.environment import check_limit
from histopick._utils.files import remove_abandoned
from histopick.errors import from_os_error


@dataclass
class Staged:
    file: IO[bytes]
    _hasher: "hashlib._Hash" = field(default_factory=hashlib.sha256)

    @property
    def digest(self) -> str:
        return self._hasher.hexdigest()

    @property
    def size(self) -> int:
        return self.file.tell()

    def write(self, chunk: bytes) -> None:
        check_limit("max_checkpoint_bytes", self.size + len(chunk), "The upload")
        self._hasher.update(chunk)
        self.file.write(chunk)

    def finished(self) -> Path:
        self.file.flush()
        os.fsync(self.file.fileno())
        return Path(self.file.name)


@contextmanager
def staged_in(folder: Path) -> Iterator[Staged]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        remove_abandoned(folder.iterdir())
        with tempfile.TemporaryDirectory(dir=folder) as own, Path(own, "blob").open("wb") as file:
            yield Staged(file)
    except OSError as error:
        raise from_os_error(error, folder) from None
