"""Uploads and downloads that stream, resume, and are checked by their digest."""

import hashlib
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from histopick._utils.files import CHUNK_BYTES, Chunks, atomic_write, read_range, write_chunks
from histopick.client.connection import TIMEOUT_SECONDS, Connection
from histopick.errors import HistopickError, NotFoundError
from histopick.schemas.uploads import Parts

PART_BYTES = 128 * 2**20  # the most that a broken upload sends again
SLOWEST_JOIN_BYTES_PER_SECOND = 10**7


@dataclass(frozen=True)
class Transfers:
    http: Connection

    def has(self, digest: str) -> bool:
        try:
            self.http.send("HEAD", f"/uploads/{digest}")
        except NotFoundError as error:
            # Its traceback is in a circle, which would keep the caller's shard in memory.
            error.__traceback__ = None
            return False
        return True

    def put(self, content: bytes) -> str:
        def chunks() -> Iterable[bytes]:  # or each layer below would copy all of it
            return (content[at : at + CHUNK_BYTES] for at in range(0, len(content), CHUNK_BYTES))

        return self._put(hashlib.sha256(content).hexdigest(), chunks, len(content))

    def put_file(self, path: Path) -> str:
        size, whole, parts = path.stat().st_size, hashlib.sha256(), []
        step = size if self.http.embedded else PART_BYTES  # nothing to resume within one process
        for start in range(0, size, step):
            length, hasher = min(step, size - start), hashlib.sha256()
            for chunk in read_range(path, start, length):
                whole.update(chunk)
                hasher.update(chunk)
            parts.append((hasher.hexdigest(), partial(read_range, path, start, length), length))
        digest = whole.hexdigest()
        if not self.has(digest):
            joined = Parts(parts=[self._put(*part) for part in parts])
            if len(parts) > 1:
                self.http.send("POST", f"/uploads/{digest}", joined, timeout=_timeout(size))
        return digest

    def put_chunks(self, chunks: Chunks, scratch: Path) -> str:
        """Store the chunks as one blob.

        An embedded home writes them just once. A server's upload needs a file, to resume.
        """
        if self.http.embedded:
            return self.http.embedded.put_chunks(chunks)
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            write_chunks(file := Path(folder, "blob"), chunks)
            return self.put_file(file)

    def download(self, path: str, target: Path) -> Path:
        # Weights that lie in place may have to be read whole before their first byte is sent.
        hasher, timeout = hashlib.sha256(), None if self.http.embedded else TIMEOUT_SECONDS
        with atomic_write(target) as file:

            def rest() -> str:
                headers = {"Range": f"bytes={file.tell()}-"} if file.tell() else {}
                with self.http.stream("GET", path, headers=headers, timeout=timeout) as response:
                    for chunk in response.iter_bytes():
                        hasher.update(chunk)
                        file.write(chunk)
                    return response.headers.get("etag", "")

            if self.http.retrying(rest).removeprefix("W/").strip('"') != hasher.hexdigest():
                raise HistopickError(f"{target} arrived damaged, and was not kept. Try again.")
        return target

    def _put(self, digest: str, chunks: Callable[[], Iterable[bytes]], size: int) -> str:
        def once() -> None:
            options = {"headers": {"Content-Length": str(size)}, "timeout": _timeout(size)}
            self.http.send(
                "PUT", f"/uploads/{digest}", None, retry=False, content=iter(chunks()), **options
            )

        if not self.has(digest):
            self.http.retrying(once)
        return digest


def _timeout(size: int) -> float:
    """Allow for the size, since the server answers only when the blob store has all of it."""
    return TIMEOUT_SECONDS + size / SLOWEST_JOIN_BYTES_PER_SECOND
