"""Where the bytes of blobs lie, and how they are staged on their way there. S3 is in `s3`."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Protocol

from histopick._utils.environment import check_limit
from histopick._utils.files import CHUNK_BYTES, atomic_write, read_range, remove_abandoned
from histopick.errors import DamagedError, from_os_error

LOST = (
    "A stored file has been lost. Add its dataset or evaluate its checkpoint again, which stores "
    "it anew. Or take it from a backup, with `histopick admin restore --blobs-only`."
)


class Objects(Protocol):
    def prepare(self) -> None: ...

    def check(self) -> None:
        """Raise unless the store answers."""

    def write(self, key: str, source: IO[bytes], size: int) -> None:
        """Write all of it or, if reading `source` raises, nothing."""

    def take(self, key: str, file: Path) -> None:
        """Do as `write`, from a file that it may move."""

    def read(self, key: str, start: int, length: int) -> Iterator[bytes]:
        """Stream a range. It raises at once, and not at the first chunk, if the store is down."""

    def size(self, key: str) -> int | None:
        """Return the object's size, or None if there is no such object."""

    def delete(self, key: str) -> None: ...

    def path(self, key: str) -> Path | None:
        """Return the object as a file, if the store is one of files."""


@dataclass(frozen=True)
class Folder:
    folder: Path

    def prepare(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)

    def check(self) -> None:
        self.folder.stat()

    def write(self, key: str, source: IO[bytes], size: int) -> None:
        with atomic_write(self.folder / key) as file:
            while chunk := source.read(CHUNK_BYTES):
                file.write(chunk)

    def take(self, key: str, file: Path) -> None:
        (path := self.folder / key).parent.mkdir(parents=True, exist_ok=True)
        file.replace(path)

    def read(self, key: str, start: int, length: int) -> Iterator[bytes]:
        def chunks(path: Path) -> Iterator[bytes]:
            try:
                yield from read_range(path, start, length)
            except OSError as error:  # or whoever is writing it elsewhere would blame that place
                raise from_os_error(error, path) from None

        return chunks(self.path(key))

    def size(self, key: str) -> int | None:
        return path.stat().st_size if (path := self.folder / key).is_file() else None

    def delete(self, key: str) -> None:
        (self.folder / key).unlink(missing_ok=True)

    def path(self, key: str) -> Path:
        if not (path := self.folder / key).exists():
            raise DamagedError(LOST)
        return path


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
