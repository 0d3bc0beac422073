"""HTTP to the API: retries, transfers that resume, and problems turned back into errors."""

import hashlib
import logging
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar
from urllib.parse import unquote

import httpx2
from pydantic import BaseModel, ValidationError
from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_random_exponential

import histopick
from histopick import errors
from histopick._utils.devices import Device
from histopick._utils.environment import Environment
from histopick._utils.files import CHUNK_BYTES, Chunks, atomic_write, read_range, write_chunks
from histopick.errors import (
    HistopickError,
    InputError,
    NoSuchRunError,
    NotFoundError,
    UnavailableError,
)
from histopick.schemas.common import DETAIL_HEADER, VERSION_HEADER, Parts, from_reply
from histopick.schemas.settings import Pool

if TYPE_CHECKING:
    from histopick.evaluation.result_files import StoredResult

M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")

REQUEST_LOG = logging.getLogger("httpx2")
TIMEOUT_SECONDS = 60
FIRST_CONTACT_SECONDS = 2  # a server that has never answered is more likely a wrong URL
PAUSE_SECONDS = (0.1, 5.0)  # between tries: at first, and at most

_ERRORS: dict[int, type[HistopickError]] = {
    401: errors.ForbiddenError,
    403: errors.ForbiddenError,
    404: errors.NotFoundError,
    409: errors.ConflictError,
    413: errors.LimitError,
    **dict.fromkeys((429, 502, 503, 504), UnavailableError),
    507: errors.DiskFullError,
}
PART_BYTES = 128 * 2**20  # the most that a broken upload sends again
SLOWEST_JOIN_BYTES_PER_SECOND = 10**7


class EmbeddedServer(Protocol):
    url: str
    token: str

    def check(self, pool: str | None = None) -> None:
        """Raise if no worker is left for that pool's jobs."""

    def notes(self) -> list[str]:
        """Return notes on the devices that cannot be used."""

    def working(
        self, devices: Sequence[Device], pool: Pool | None, results: Path | None
    ) -> AbstractContextManager[None]:
        """Use those workers, that pool for new runs and that folder of results, within a block."""

    def default_pool(self) -> Pool: ...

    def put_chunks(self, chunks: Chunks) -> str: ...

    def has_result(self, weights: str, protocol: str) -> bool: ...

    def add_result(self, result: "StoredResult") -> None: ...

    def blob_path(self, digest: str) -> Path: ...

    def release(self) -> None: ...


class Connection:
    def __init__(self, environment: Environment) -> None:
        url, token = environment.url, environment.token_for_url()
        self.embedded: EmbeddedServer | None = None
        if url is None:
            launch = entry_points(group="histopick.launchers")["embedded"].load()
            server: EmbeddedServer = launch(environment.home)
            self.embedded, url, token = server, server.url, server.token
        if not url.startswith(("http://", "https://")):
            raise InputError(f"HISTOPICK_URL must begin with http:// or https://, and is {url!r}.")
        token = (token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise InputError("HISTOPICK_TOKEN holds characters that no token has. Copy it again.")
        self.url, self.token = url.rstrip("/"), token
        self._retry_seconds = 0 if self.embedded else environment.retry_seconds
        self._has_answered = False
        self.run_names: dict[int, str] = {}  # by which errors call the runs that have gone
        self._http = httpx2.Client(
            base_url=f"{self.url}/v1",
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=httpx2.Timeout(TIMEOUT_SECONDS, connect=10),
            trust_env=self.embedded is None,  # no proxy stands between two threads
        )
        REQUEST_LOG.addFilter(self._is_worth_logging)

    def _is_worth_logging(self, record: logging.LogRecord) -> bool:
        """Keep our polling out of a trainer's log, and leave its own requests there."""
        return (
            REQUEST_LOG.isEnabledFor(logging.DEBUG) or f"{self.url}/v1/" not in record.getMessage()
        )

    def close(self) -> None:
        if not self._http.is_closed:
            REQUEST_LOG.removeFilter(self._is_worth_logging)
            self._http.close()
            if self.embedded:
                self.embedded.release()

    def send(
        self,
        method: str,
        path: str,
        body: BaseModel | None = None,
        *,
        retry: bool = True,
        **options: Any,
    ) -> httpx2.Response:
        """Send a request.

        `retry` repeats it through an outage, so repeating it must be harmless.
        """
        if body is not None:
            options["json"] = body.model_dump(mode="json")

        def once() -> httpx2.Response:
            with self.stream(method, path, **options) as response:
                response.read()
                return response

        return self.retrying(once) if retry else once()

    def fetch(self, model: type[M], method: str, path: str, body: BaseModel | None = None) -> M:
        return _parsed(model, reply := self.send(method, path, body), reply.json())

    def pages(self, model: type[M], path: str, **filters: Any) -> Iterator[M]:
        params = {key: value for key, value in filters.items() if value is not None}
        after = -1
        while after is not None:
            reply = self.send("GET", path, params={**params, "after": after, "limit": 1000})
            page = reply.json()
            yield from (_parsed(model, reply, item) for item in page["items"])
            after = page["next"]

    @contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[httpx2.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                self._has_answered = True
                if not response.is_success:
                    raise self._named(_error(response), path, options.get("json") or {})
                yield response
        except httpx2.TransportError as error:
            raise UnavailableError(
                f"{self.url} does not answer ({str(error) or type(error).__name__}). "
                "Check HISTOPICK_URL, and that the server is running."
            ) from None

    def _named(self, error: HistopickError, path: str, body: dict[str, Any]) -> HistopickError:
        """Call a run that has gone by its name, since its user never saw its id."""
        asked = [
            *map(int, re.findall(r"^/runs/(\d+)", path)),
            body.get("run"),
            *body.get("others", ()),
        ]
        names = [self.run_names[run] for run in asked if run in self.run_names]
        if isinstance(error, NoSuchRunError) and names:
            return NoSuchRunError(
                f"Run {' or '.join(names)} has been deleted, or is no longer shared."
            )
        return error

    def retrying(self, attempt: Callable[[], T]) -> T:
        failures: list[float] = []  # from the first, since an upload may have run long before it

        def is_too_late(state: RetryCallState) -> bool:
            failures.append(time.monotonic())
            patience = self._retry_seconds
            if not self._has_answered:
                patience = min(patience, FIRST_CONTACT_SECONDS)
            return (
                failures[-1] + state.upcoming_sleep - failures[0] > patience or self._http.is_closed
            )

        wait = wait_random_exponential(PAUSE_SECONDS[0], PAUSE_SECONDS[1], min=PAUSE_SECONDS[0])
        outage = retry_if_exception_type(UnavailableError)
        return Retrying(stop=is_too_late, wait=wait, retry=outage, reraise=True)(attempt)


def _error(response: httpx2.Response) -> HistopickError:
    status = response.status_code
    detail = f"{response.url} answered {status} {response.reason_phrase}."
    if response.headers.get("content-type") != "application/problem+json":
        # A proxy's word, which says nothing about the request itself.
        return (UnavailableError if _ERRORS.get(status) is UnavailableError else HistopickError)(
            detail
        )
    default = InputError if response.is_client_error else HistopickError
    kind = _ERRORS.get(status, default)
    if not response.read():
        return kind(unquote(response.headers.get(DETAIL_HEADER, "")) or detail)
    problem = response.json()
    kind = NoSuchRunError if problem.get("type") == NoSuchRunError.problem_type else kind
    is_not_understood = status in (405, 422) or problem["detail"] == response.reason_phrase
    advice = is_not_understood and _what_to_upgrade(response)
    return kind(f"{problem['detail']} {advice}" if advice else problem["detail"])


def _parsed(model: type[M], response: httpx2.Response, document: Any) -> M:
    try:
        return from_reply(model, document)
    except ValidationError:
        if advice := _what_to_upgrade(response):
            raise HistopickError(f"The server's answer was not understood. {advice}") from None
        raise


def _what_to_upgrade(response: httpx2.Response) -> str | None:
    """Name the older side, if they are of different releases. Up to 0.2.0, servers did not say."""
    theirs, ours = response.headers.get(VERSION_HEADER, "0.2.0 or earlier"), histopick.__version__
    server, client = ([*map(int, re.findall(r"\d+", text)[:2])] for text in (theirs, ours))
    if server == client:
        return None
    older = "the server" if server < client else "histopick here"
    return f"The server runs histopick {theirs}, and this is {ours}. Upgrade {older}."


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
