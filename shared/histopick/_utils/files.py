"""Digests, atomic writes, and walking users' folders."""

import atexit
import hashlib
import json
import os
import shutil
import stat
import sys
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import filterfalse
from pathlib import Path
from typing import IO, TypeVar, cast

from pydantic import BaseModel, ValidationError

from histopick._utils.archives import ArchivePath
from histopick.errors import InputError, from_os_error

PARTIAL_SUFFIX = ".partial"
CHUNK_BYTES = 2**20
ABANDONED_AFTER_SECONDS = 24 * 3600

Chunks = Iterable[bytes]
M = TypeVar("M", bound=BaseModel)


def digest_of(document: object) -> str:
    """Return the SHA-256 of a JSON document, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def digest_of_chunks(chunks: Chunks) -> str:
    hasher = hashlib.sha256()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.hexdigest()


def digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(path: Path) -> tuple[str, int, int, int, int]:
    """Return what tells, without reading a file, that it is the one seen before.

    `cp -p` and `rsync -t` keep the size and the modification time. Nothing keeps the change time.
    """
    status = path.stat()
    age = time.time() - status.st_ctime_ns / 1e9
    if status.st_ctime_ns % 10**9 == 0 and 0 <= age < 1:
        time.sleep(1 - age)  # Lustre, for one, could not show another change within this second
        status = path.stat()
    times = status.st_mtime_ns, status.st_ctime_ns
    return str(path.absolute()), status.st_size, *times, status.st_ino


def state_of(paths: Iterable[Path]) -> str:
    """Return a digest of the files' fingerprints, by whichever path they are reached."""
    return digest_of([fingerprint(path)[1:] for path in paths])


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Write a file that, even after a crash, is either whole or absent."""
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise from_os_error(error, path) from None


def write_together(folder: Path, files: Mapping[str, bytes], replacing: Sequence[str]) -> None:
    """Put files in place of those named in `replacing`, so that old and new ones never mix.

    The old files leave in reverse order before the new ones arrive in order, and an error undoes
    it all. So only a kill during those few renames leaves a part, which lacks the last file.
    """
    is_new = not folder.exists()
    staging = (folder.parent if is_new else folder) / f".{folder.name[:100]}{PARTIAL_SUFFIX}"
    moves = [(staging, folder)]
    if not is_new:
        old = [name for name in reversed(replacing) if (folder / name).exists()]
        moves = [(folder / name, staging / f"old {name}") for name in old]
        moves += [(staging / name, folder / name) for name in files]
    begun = []
    try:
        shutil.rmtree(staging, ignore_errors=True)  # a killed writer's
        for name, content in files.items():
            with atomic_write(staging / name) as file:
                file.write(content)
        for source, target in moves:
            begun.append((source, target))
            source.replace(target)
    except BaseException as error:
        for source, target in reversed(begun):
            if not source.exists():
                target.replace(source)
        if isinstance(error, OSError):
            raise from_os_error(error, folder) from None
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_chunks(path: Path, chunks: Chunks) -> None:
    try:
        with path.open("wb") as file:
            file.writelines(chunks)
    except OSError as error:
        raise from_os_error(error, path) from None


def is_abandoned(path: Path, seconds: float = ABANDONED_AFTER_SECONDS) -> bool:
    """Tell whether a temporary file is so old that its writer must have been killed."""
    return time.time() - path.stat().st_mtime > seconds


def remove_abandoned(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):  # another process was first
            if is_abandoned(folder):
                shutil.rmtree(folder)


def remove_partial(files: Iterable[Path], seconds: float) -> list[int]:
    """Delete the half-written files that no longer grow, and return their sizes."""
    sizes = []
    for file in files:
        with suppress(OSError):  # it was finished meanwhile
            if file.is_file() and is_abandoned(file, seconds):
                size = file.stat().st_size
                file.unlink()
                sizes.append(size)
    return sizes


def make_home(home: Path) -> None:
    """Make the home if it is new, and close it to other users unless it is shared on purpose.

    A mode that lets everyone in is what a plain `mkdir` gives, and shows no purpose. The
    set-group-ID bit or an access list does, though only for the users that it names.
    """
    try:
        home.mkdir(parents=True, exist_ok=True, mode=0o700)
        status = home.stat()
        mode = stat.S_IMODE(status.st_mode)
        if status.st_uid == os.geteuid() and mode & 0o007 and not mode & stat.S_ISVTX:
            has_a_list = sys.platform == "linux" and "system.posix_acl_access" in os.listxattr(home)
            home.chmod(mode & ~0o007 if mode & stat.S_ISGID or has_a_list else 0o700)
    except OSError as error:
        if not is_read_only(home):
            raise from_os_error(error, f"HISTOPICK_HOME ({home})") from None


def is_read_only(home: Path) -> bool:
    return home.is_dir() and not all(os.access(p, os.W_OK) for p in (home, *home.glob("*.db")))


def cache_of(home: Path) -> Path:
    """Return the home's cache.

    A read-only home has a temporary one, for the life of the process.
    """
    if is_read_only(home):
        return Path(_temporary_cache().name)
    make_home(home)
    return home / "cache"


@cache
def _temporary_cache() -> tempfile.TemporaryDirectory[str]:
    atexit.register((folder := tempfile.TemporaryDirectory(prefix="histopick-")).cleanup)
    return folder


def scratch_folder(home: Path) -> Path:
    """Return a place for large temporary folders, since the system's is often small."""
    folder = cache_of(home) / "scratch"
    folder.mkdir(parents=True, exist_ok=True)
    remove_abandoned(folder.iterdir())
    return folder


def read_range(path: Path, start: int, length: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(start)
        while chunk := file.read(min(CHUNK_BYTES, start + length - file.tell())):
            yield chunk


def is_file(typed: Path) -> bool:
    """Do as `Path.is_file`, but do not raise on what cannot be a name, such as a very long cell."""
    return typed.is_file() if isinstance(typed, ArchivePath) else os.path.isfile(typed)  # noqa: PTH113


def is_clutter(name: str) -> bool:
    """Tell whether an archiver, a file manager or a notebook left this entry behind."""
    return name.startswith(".") or name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_clutter(path.name))


def subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def walk(folder: Path, _ancestors: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Yield the relative POSIX paths of the files below a folder. Follow links, but no circles."""
    if isinstance(folder, ArchivePath):
        for name in filterfalse(is_clutter, folder.names()):
            path = folder / name
            yield from (f"{name}/{inner}" for inner in walk(path)) if path.is_dir() else [name]
        return
    real = folder.resolve()
    if real in _ancestors:
        return
    with os.scandir(folder) as scan:
        for entry in scan:
            if is_clutter(entry.name):
                continue
            if entry.is_dir():
                below = walk(Path(entry.path), _ancestors | {real})
                yield from (f"{entry.name}/{path}" for path in below)
            else:
                yield entry.name


def as_path(value: object, subject: str) -> str:
    """Return a path or a name, as the caller spelt it."""
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{subject} must be a path or a name, not {type(value).__name__}.")
    return os.fsdecode(value)


def as_paths(value: object, subject: str) -> list[str]:
    """Return a list of paths or names, from one or from several."""
    several = isinstance(value, Iterable) and not (
        isinstance(value, str) or hasattr(value, "keys") or hasattr(value, "model_dump")
    )
    return [
        as_path(each, subject) for each in (cast(Iterable[object], value) if several else [value])
    ]


@dataclass(frozen=True)
class Memo:
    folder: Path

    def get(self, key: object, model: type[M]) -> M | None:
        try:
            return model.model_validate_json((self.folder / digest_of(key)).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def put(self, key: object, value: BaseModel) -> None:
        with atomic_write(self.folder / digest_of(key)) as file:
            file.write(value.model_dump_json().encode())
