"""Zip and tar files as folders. Their members are read where they lie.

Nothing is written under a member's own name. What a library must have as a file of its own is
copied to the temporary folder, under a digest.
"""

import errno
import hashlib
import io
import lzma
import os
import posixpath
import re
import shutil
import stat
import tarfile
import tempfile
import threading
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, lru_cache, partial
from pathlib import Path, PosixPath
from typing import IO, Any, ClassVar, NamedTuple, Self

from filelock import BaseFileLock, FileLock

from histopick._utils.environment import check_limit
from histopick.errors import DiskFullError, HistopickError, InputError, LimitError, from_os_error

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
SUFFIXES = (".zip", *TAR_SUFFIXES)

_FAULTS = (EOFError, RuntimeError, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error)
_INCIDENTAL = re.compile(r"(^|/)(\.|__MACOSX|readme|licen[sc]e|thumbs\.db)", re.I)
_UNPACKED, _IN_USE = "histopick-unpacked-", "in-use.lock"
MOST_EXPANSION, LEAST_BOMB_BYTES = 200, 10**9
_copying = threading.RLock()

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


class Member(NamedTuple):
    """A file within a tar file."""

    name: str
    offset: int
    size: int


class _File(NamedTuple):
    open: Opener
    size: int
    times: tuple[int, int]  # those of its archive


class ArchivePath(PosixPath):
    """A path that leads into an archive, as `tiles.zip/tumour/1.png` does."""

    mount: ClassVar[str]
    files: ClassVar[dict[str, _File]]
    folders: ClassVar[dict[str, dict[str, None]]]

    def iterdir(self) -> Generator[Self, None, None]:
        yield from (self / name for name in self.names())

    def names(self) -> Iterable[str]:
        return self.folders.get(self._inner(), ())

    def is_dir(self, **options: Any) -> bool:
        return self._inner() in self.folders

    def is_file(self, **options: Any) -> bool:
        return self._inner() in self.files

    def exists(self, **options: Any) -> bool:
        return self.is_file() or self.is_dir()

    def stat(self, **options: Any) -> os.stat_result:
        _, size, (modified, changed) = self._file()
        times = {"st_mtime_ns": modified, "st_ctime_ns": changed}
        return os.stat_result((stat.S_IFREG, *[0] * 5, size, 0, 0, 0), times)

    def read_bytes(self) -> bytes:
        with self.opened() as file:
            return file.read()

    @contextmanager
    def opened(self) -> Iterator[IO[bytes]]:
        try:
            with self._file().open() as file:
                yield file
        except _FAULTS as error:
            raise OSError(errno.EIO, f"its archive is damaged or locked: {error}", self) from None

    def _inner(self) -> str:
        return posixpath.normpath(str(self)[len(self.mount) + 1 :] if self._is_within() else "..")

    def _is_within(self) -> bool:
        return f"{self}/".startswith(f"{self.mount}/")

    def _file(self) -> _File:
        if (file := self.files.get(self._inner())) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return file


def is_archive(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def mounted(
    source: Path, parts: Iterable[Path], folder_for: Callable[[Path, list[str]], str]
) -> ArchivePath:
    """Show each archive among `parts` as if unpacked where it lies. `source` is or holds them.

    `folder_for` takes an archive and its members' names, and gives the folder to unpack it into.
    """
    files, folders = dict[str, _File](), defaultdict[str, dict[str, None]](dict, {".": {}})
    for part in parts:
        members = {name.replace("\\", "/"): file for name, file in _files_of(part)}
        above = "." if part == source else part.parent.relative_to(source).as_posix()
        if part != source and is_archive(part.name):
            above += f"/{folder_for(part, [*map(posixpath.normpath, members)])}"
        for name, file in members.items():
            if ".." in name.split("/"):
                raise InputError(f"{part} holds {name}, which leads out of it. Pack it again.")
            inner = posixpath.normpath(f"{above}/{name}")
            if files.setdefault(inner, file) is not file and not _INCIDENTAL.search(inner):
                raise InputError(
                    f"{part} holds {name}, as something beside it does. Give one archive, unpack "
                    "each into a folder of its own, or take the tiles as unlabelled."
                )
            while inner != ".":
                parent, _, own = inner.rpartition("/")
                folders[inner := parent or "."][own] = None
    fields = {"mount": str(source), "files": files, "folders": dict(folders)}
    root: ArchivePath = type("ArchivePath", (ArchivePath,), fields)(source)
    return root


def on_disk(path: Path) -> Path:
    """Return a real file with this content, for a library that opens files itself."""
    return _copy_of(path, path.opened, path.suffix) if isinstance(path, ArchivePath) else path


def tar_members(path: Path) -> list[Member]:
    return _tar_members(plain_tar(path), str(path), _times(path))


def read_member(tar: Path, member: Member) -> bytes:
    """Read one member of a file from `plain_tar`."""
    with tar.open("rb", buffering=0) as file:
        return os.pread(file.fileno(), member.size, member.offset)


def plain_tar(path: Path) -> Path:
    """Decompress a tar file, since only then can its members be read in any order."""
    with on_disk(path).open("rb") as file:
        if not file.read(5).startswith((b"\x1f\x8b", b"BZh9", b"\xfd7zXZ")):
            return on_disk(path)

    @contextmanager
    def stream() -> Iterator[IO[bytes]]:
        with _whole(path), tarfile.open(on_disk(path)) as tar:
            compressed: Any = tar.fileobj
            compressed.seek(0)
            yield compressed

    return _copy_of(path, stream, ".tar")


def _files_of(part: Path) -> Iterator[tuple[str, _File]]:
    times = _times(part)
    if part.name.lower().endswith(TAR_SUFFIXES):
        tar = plain_tar(part)
        for member in tar_members(part):
            yield member.name, _File(partial(_window, tar, member), member.size, times)
    elif is_archive(part.name):
        with _whole(part):
            archive = zipfile.ZipFile(part)
        for info in archive.infolist():
            name = info.filename
            with suppress(UnicodeError):  # `zip` writes UTF-8 without the flag that says so
                name = name if info.flag_bits & 0x800 else name.encode("cp437").decode()
            if not name.endswith(("/", "\\")):
                yield name, _File(partial(archive.open, info), info.file_size, times)
    else:
        yield part.name, _File(lambda: part.open("rb"), part.stat().st_size, times)


def _times(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_mtime_ns, status.st_ctime_ns


@lru_cache(maxsize=1)  # a tar is looked at once to tell its layout, and once to read it
def _tar_members(plain: Path, name: str, times: object) -> list[Member]:
    members, links = dict[str, Member](), {}
    with _whole(name), plain.open("rb") as file, tarfile.open(plain, "r:") as tar:
        while info := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]
            if info.isreg():
                members[info.name] = Member(info.name, info.offset_data, info.size)
            elif info.islnk() or info.issym():
                above = posixpath.dirname(info.name) if info.issym() else ""
                links[info.name] = posixpath.normpath(posixpath.join(above, info.linkname))
        file.seek(tar.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile would just stop
            raise EOFError("it lacks its end")
    by_path = {posixpath.normpath(key): member for key, member in members.items()} if links else {}
    links = {link: to for link, to in links.items() if to in by_path or Path(link).suffix}
    if strays := [link for link, target in links.items() if target not in by_path]:
        raise InputError(f"{name}: {strays[0]} links to no file in it. Pack it with `tar -h`.")
    return [*members.values(), *(by_path[to]._replace(name=link) for link, to in links.items())]


class _Window(io.RawIOBase):
    """A member of a plain tar file."""

    def __init__(self, file: IO[bytes], member: Member) -> None:
        self._file, self._left = file, member.size
        file.seek(member.offset)

    def read(self, size: int = -1) -> bytes:
        content = self._file.read(self._left if size < 0 else min(size, self._left))
        self._left -= len(content)
        return content


@contextmanager
def _window(tar: Path, member: Member) -> Iterator[Any]:
    with tar.open("rb") as file:
        yield _Window(file, member)


@contextmanager
def _whole(archive: object) -> Iterator[None]:
    try:
        yield
    except _FAULTS as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{archive} is not a whole archive ({cause}). Copy it again.") from None


@cache
def _scratch() -> tuple["tempfile.TemporaryDirectory[str]", BaseFileLock]:
    """Make this process's folder, and delete those whose processes were killed."""
    for lock in Path(tempfile.gettempdir()).glob(f"{_UNPACKED}*/{_IN_USE}"):
        with suppress(OSError), FileLock(lock, blocking=False):  # its Timeout is an OSError
            shutil.rmtree(lock.parent)
    folder = tempfile.TemporaryDirectory(prefix=_UNPACKED)
    (held := FileLock(Path(folder.name, _IN_USE), thread_local=False)).acquire()
    return folder, held


def _copy_of(path: Path, opener: Opener, suffix: str) -> Path:
    key = os.fsencode(f"{path.absolute()} {path.stat().st_size} {_times(path)}")
    with _copying:
        copy = Path(_scratch()[0].name, hashlib.sha256(key).hexdigest() + suffix)
        if not copy.exists():
            new = copy.with_suffix(".partial")
            try:
                _write(new, _chunks(path, opener, shutil.disk_usage(copy.parent).free))
                new.rename(copy)
            finally:
                new.unlink(missing_ok=True)
    return copy


def _chunks(path: Path, opener: Opener, free: int) -> Iterator[bytes]:
    """Yield the unpacked content, and stop at a bomb or before the disk is full."""
    size, packed = 0, path.stat().st_size
    try:
        with opener() as source:
            while chunk := source.read(2**20):
                size += len(chunk)
                check_limit("max_unpacked_bytes", size, f"{path}, unpacked,")
                if size > max(LEAST_BOMB_BYTES, MOST_EXPANSION * packed):
                    raise LimitError(
                        f"{path} unpacks to over {MOST_EXPANSION} times its size, as no images "
                        "do. If it is sound, unpack it yourself."
                    )
                if size > 0.95 * free:
                    raise DiskFullError(
                        f"{tempfile.gettempdir()} has too little room to unpack {path}. Point "
                        "TMPDIR at a larger disk, or unpack it yourself."
                    )
                yield chunk
    except OSError as error:
        raise from_os_error(error, path) from None


def _write(path: Path, chunks: Iterable[bytes]) -> None:
    try:
        with path.open("wb") as file:
            file.writelines(chunks)
    except OSError as error:
        raise HistopickError(
            f"{path.parent} could not be written ({error.strerror}). Point TMPDIR at another disk."
        ) from None
