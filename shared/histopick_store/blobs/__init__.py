"""Weights, shards and artifacts, addressed by team and content: knowing a digest grants nothing."""

import hashlib
import io
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from histopick._utils.files import CHUNK_BYTES, atomic_write, digest_of_file, read_range
from histopick._utils.text import truncated_list
from histopick.errors import DamagedError, InputError, NotFoundError
from histopick_store.blobs.cache import Cache
from histopick_store.blobs.objects import Objects, Staged, staged_in
from histopick_store.database import insert
from histopick_store.models import Blob

LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)
MAX_PARAMETERS = 10_000  # SQLite takes 32,766 in a statement


def key_of(team: int, digest: str) -> str:
    return f"{team}/{digest[:2]}/{digest}"


def hold(db: Session, team: int, digests: Collection[str]) -> dict[str, int]:
    """Spare the blobs for the collector's grace period, and return the sizes of those stored."""
    stored = update(Blob).where(Blob.team_id == team, Blob.size.is_not(None))
    touch = stored.values(wanted_at=func.now()).returning(Blob.digest, Blob.size)
    ordered, sizes = sorted(digests), dict[str, int]()
    for start in range(0, len(ordered), MAX_PARAMETERS):
        rows = db.execute(touch.where(Blob.digest.in_(ordered[start : start + MAX_PARAMETERS])))
        sizes |= {digest: size or 0 for digest, size in rows}
    return sizes


def require(db: Session, team: int, digests: Collection[str], field: str) -> dict[str, int]:
    """Hold the blobs that a request refers to, which must all be stored."""
    sizes = hold(db, team, digests)
    if missing := [digest for digest in digests if digest not in sizes]:
        raise InputError(f"{field}: upload {truncated_list(missing, 2)} first, to /v1/uploads.")
    return sizes


def release(db: Session, team: int, digests: Collection[str]) -> None:
    """Let the next collection take these, unless something refers to them or holds them again."""
    own = (Blob.team_id == team, Blob.digest.in_(digests))
    db.execute(update(Blob).where(*own).values(wanted_at=LONG_AGO))


def size_of(db: Session, team: int, digest: str) -> int:
    size = db.scalar(select(Blob.size).filter_by(team_id=team, digest=digest))
    if size is None:
        raise NotFoundError(f"Nothing with the digest {digest} is stored. Upload it first.")
    return size


@dataclass(frozen=True)
class Blobs:
    objects: Objects
    cache: Cache
    incoming: Path  # on the disk of a home's blobs, so that keeping a staged one is a rename
    transaction: Callable[[], AbstractContextManager[Session]]

    def put(self, team: int, content: bytes) -> str:
        digest = hashlib.sha256(content).hexdigest()
        self.write(team, digest, [content], len(content))
        return digest

    def put_file(self, team: int, path: Path) -> str:
        digest, size = digest_of_file(path), path.stat().st_size
        self.write(team, digest, read_range(path, 0, size), size)
        return digest

    def put_chunks(self, team: int, chunks: Iterable[bytes]) -> str:
        with staged_in(self.incoming) as staged:
            for chunk in chunks:
                staged.write(chunk)
            return self.keep(team, staged)

    def keep(self, team: int, staged: Staged) -> str:
        digest, size = staged.digest, staged.size
        self._upsert(team, digest, wanted_at=func.now())
        self.objects.take(key_of(team, digest), staged.finished())
        self._upsert(team, digest, wanted_at=func.now(), size=size)
        return digest

    def write(
        self,
        team: int,
        digest: str,
        chunks: Iterable[bytes],
        size: int,
        mismatch: type[Exception] = InputError,
    ) -> None:
        """Store the chunks or, if they turn out not to have this digest, raise `mismatch`."""
        # The row comes first, so that the collector finds an object whose writer died.
        self._upsert(team, digest, wanted_at=func.now())
        self.objects.write(key_of(team, digest), checked(chunks, digest, size, mismatch), size)
        self._upsert(team, digest, wanted_at=func.now(), size=size)

    def are_whole(self, team: int, sizes: Mapping[str, int]) -> bool:
        """Ask the objects' store, which may have lost what the database lists."""
        return all(self.objects.size(key_of(team, d)) == size for d, size in sizes.items())

    def read(self, team: int, digest: str, start: int, length: int) -> Iterator[bytes]:
        return self.objects.read(key_of(team, digest), start, length)

    def local_path(self, team: int, digest: str) -> Path:
        """Return the blob as a local file, for workers, which map it into memory."""
        key = key_of(team, digest)
        if path := self.objects.path(key):
            return path
        path = self.cache.folder / "blobs" / key
        if not self.cache.use(path):
            with self.transaction() as db:
                size = size_of(db, team, digest)
            self.cache.make_room(size)
            source = checked(self.objects.read(key, 0, size), digest, size, DamagedError)
            with atomic_write(path) as file:
                while chunk := source.read(CHUNK_BYTES):
                    file.write(chunk)
        return path

    def _upsert(self, team: int, digest: str, **values: Any) -> None:
        with self.transaction() as db:
            row = insert(db, Blob).values(team_id=team, digest=digest, **values)
            db.execute(
                row.on_conflict_do_update(index_elements=[Blob.team_id, Blob.digest], set_=values)
            )


def checked(chunks: Iterable[bytes], digest: str, size: int, error: type[Exception]) -> IO[bytes]:
    return io.BufferedReader(_CheckedStream(iter(chunks), digest, size, error))


class _CheckedStream(io.RawIOBase):
    """Raises in place of giving the last chunk, so that a wrong file is never completed."""

    def __init__(
        self, chunks: Iterator[bytes], digest: str, size: int, error: type[Exception]
    ) -> None:
        self._chunks, self._digest, self._left, self._error = chunks, digest, size, error
        self._hasher, self._pending = hashlib.sha256(), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._pending and self._left > 0:
            chunk = next(filter(None, self._chunks), b"")
            self._hasher.update(chunk)
            self._left -= len(chunk)
            if (self._left <= 0 or not chunk) and self._hasher.hexdigest() != self._digest:
                raise self._error(
                    f"The content's SHA-256 is {self._hasher.hexdigest()}, not {self._digest}."
                )
            self._pending = memoryview(chunk)
        count = min(len(buffer), len(self._pending))
        buffer[:count], self._pending = self._pending[:count], self._pending[count:]
        return count
