"""HTTP to the API: time-outs, retries, and problem documents turned back into errors."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar
from urllib.parse import unquote

import httpx2
from pydantic import BaseModel
from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_random_exponential

from histopick import errors
from histopick._utils.devices import Device
from histopick._utils.environment import Environment
from histopick._utils.files import Chunks
from histopick.errors import HistopickError, InputError, UnavailableError
from histopick.schemas.common import DETAIL_HEADER, from_reply
from histopick.schemas.settings import Pool

if TYPE_CHECKING:
    from histopick.evaluation.result_files import StoredResult

M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")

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

    def close(self) -> None:
        if not self._http.is_closed:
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
        return from_reply(model, self.send(method, path, body).json())

    def pages(self, model: type[M], path: str, **filters: Any) -> Iterator[M]:
        params = {key: value for key, value in filters.items() if value is not None}
        after = -1
        while after is not None:
            page = self.send("GET", path, params={**params, "after": after, "limit": 1000}).json()
            yield from (from_reply(model, item) for item in page["items"])
            after = page["next"]

    @contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[httpx2.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                self._has_answered = True
                if not response.is_success:
                    raise self._named(_error(response))
                yield response
        except httpx2.TransportError as error:
            raise UnavailableError(
                f"{self.url} does not answer ({str(error) or type(error).__name__}). "
                "Check HISTOPICK_URL, and that the server is running."
            ) from None

    def _named(self, error: HistopickError) -> HistopickError:
        gone = re.fullmatch(r"Run (\d+) does not exist\.", str(error))
        name = gone and self.run_names.get(int(gone[1]))
        return (
            errors.NotFoundError(f"Run {name} has been deleted, or is no longer shared.")
            if name
            else error
        )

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
    return _ERRORS.get(status, default)(
        response.json()["detail"]
        if response.read()
        else unquote(response.headers.get(DETAIL_HEADER, "")) or detail
    )
