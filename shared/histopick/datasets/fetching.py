"""Download a public dataset. Its folder appears only once it is whole."""

import gzip
import hashlib
import shutil
import tarfile
import zipfile
import zlib
from collections import Counter
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
from filelock import FileLock
from rich.filesize import decimal
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from histopick._utils.environment import Environment
from histopick._utils.files import entries
from histopick._utils.reporting import Progress, Reporter
from histopick.datasets.layouts import read_dataset
from histopick.datasets.public import File, PublicDataset
from histopick.errors import DiskFullError, HistopickError, InputError

ATTEMPTS, FIRST_WAIT_SECONDS, TIMEOUT_SECONDS = 5, 1.0, 60
ROOM = 2.5  # times the download, since the archives lie beside their content for a while
_CORRUPT = (EOFError, gzip.BadGzipFile, tarfile.TarError, zipfile.BadZipFile, zlib.error)


def folder_of(dataset: PublicDataset, data: Path | None) -> Path:
    return (data or Environment().data).expanduser().absolute() / dataset.name


def is_there(folder: Path) -> bool:
    return folder.is_dir() and bool(entries(folder))


def by_hand(dataset: PublicDataset, folder: Path) -> str:
    return f"Get {dataset.title} at {dataset.source}, and put {dataset.contents} in {folder}."


def fetch(dataset: PublicDataset, data: Path | None, reporter: Reporter) -> Path:
    """Return the dataset's folder, once it has been checked. What is there is not fetched again."""
    folder = folder_of(dataset, data)
    if dataset.files and not is_there(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{dataset.name}.lock")):
            if not is_there(folder):  # another process may have brought it meanwhile
                _download_all(
                    dataset, folder.resolve(), reporter
                )  # a link may lead to a larger disk
                return folder
    if not is_there(folder):
        raise InputError(f"{dataset.name} cannot be downloaded. {by_hand(dataset, folder)}")
    if wrong := _miscount(dataset, folder):
        raise InputError(f"{folder} {wrong}. Complete it, or delete it and fetch it again.")
    return folder


def _download_all(dataset: PublicDataset, folder: Path, reporter: Reporter) -> None:
    (folder / ".DS_Store").unlink(missing_ok=True)
    if folder.exists():
        folder.rmdir()  # so that a folder which cannot be replaced fails before the download
    (work := folder.with_name(f".{dataset.name}.partial")).mkdir(exist_ok=True)
    shutil.rmtree(unpacked := work / "unpacked", ignore_errors=True)
    needed = ROOM * dataset.size - sum(file.stat().st_size for file in work.iterdir())
    if needed > (free := shutil.disk_usage(work).free):
        raise DiskFullError(
            f"{dataset.name} needs {decimal(int(needed))}, and {folder.parent} has "
            f"{decimal(free)} free. Choose another disk with --data."
        )
    unpacked.mkdir()
    source = (Environment().data_mirror or dataset.source).rstrip("/")
    for file in dataset.files:
        with reporter.task(f"Downloading {file.name}", file.size) as progress:
            _download(f"{source}/{file.name}", work / file.name, file, progress)
        reporter.status(f"Checking and unpacking {file.name}.")
        _unpack(work / file.name, file.md5, unpacked)
    if wrong := _miscount(dataset, unpacked):
        shutil.rmtree(work)
        raise HistopickError(f"The download of {dataset.name} {wrong}, so it was deleted.")
    unpacked.replace(folder)
    shutil.rmtree(work)


def _download(url: str, target: Path, file: File, progress: Progress) -> None:
    retrying = Retrying(
        retry=retry_if_exception_type(httpx2.TransportError),
        stop=stop_after_attempt(ATTEMPTS),
        wait=wait_exponential(FIRST_WAIT_SECONDS),
        reraise=True,
    )
    try:
        retrying(_resume, url, target, file, progress)
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise HistopickError(
            f"{file.name} could not be fetched from {urlsplit(url).hostname} ({error}). Run the "
            "command again to resume, or set HISTOPICK_DATA_MIRROR."
        ) from None


def _resume(url: str, target: Path, file: File, progress: Progress) -> None:
    have = target.stat().st_size if target.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    options = {"follow_redirects": True, "timeout": TIMEOUT_SECONDS, "headers": headers}
    with httpx2.stream("GET", url, **options) as reply:  # type: ignore[arg-type]
        if reply.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # it is all here
            return
        if not reply.is_success or "html" in reply.headers.get("Content-Type", ""):
            what = "a web page" if reply.is_success else f"status {reply.status_code}"
            raise httpx2.HTTPError(f"it answered with {what}")
        with target.open(
            "ab" if reply.status_code == httpx2.codes.PARTIAL_CONTENT else "wb"
        ) as out:
            for chunk in reply.iter_raw():
                out.write(chunk)
                progress.update(out.tell())
                if out.tell() > 2 * file.size + 2**20:
                    target.unlink()
                    raise httpx2.HTTPError("it sent far more than the file holds")


def _unpack(archive: Path, md5: str | None, folder: Path) -> None:
    try:
        if archive.suffix == ".zip":
            _require_checksum(archive, md5)
            with zipfile.ZipFile(archive) as members:
                members.extractall(folder)
        elif archive.name.endswith(".tar.gz"):
            _require_checksum(archive, md5)
            with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
                tar.extractall(folder, filter="data")
                while stream.read(2**20):  # gzip checks its own sum only at its end
                    pass
        else:
            with gzip.open(archive) as stream, (folder / archive.stem).open("wb") as content:
                shutil.copyfileobj(stream, content)
            _require_checksum(folder / archive.stem, md5)
    except _CORRUPT as error:
        archive.unlink()
        raise HistopickError(
            f"{archive.name} arrived damaged ({error}), and was deleted. Fetch it again."
        ) from None


def _require_checksum(path: Path, md5: str | None) -> None:
    with path.open("rb") as file:
        found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if md5 not in (None, found):
        raise EOFError(f"its checksum is {found}, and not {md5}")


def _miscount(dataset: PublicDataset, folder: Path) -> str | None:
    items = read_dataset(folder, for_eva=bool(dataset.named)).items
    return dataset.miscount(Counter(item.split for item in items))
