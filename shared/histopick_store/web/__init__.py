"""What every route has: it is closed by default, and bounded in size, in time and by pages."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from operator import gt, lt
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from fastapi.security.utils import get_authorization_scheme_param
from sqlalchemy import BigInteger, Select, literal, tuple_
from sqlalchemy.orm import InstrumentedAttribute, Session
from starlette.types import Message

from histopick._utils.environment import check_limit
from histopick._utils.text import truncated_list
from histopick.errors import ConflictError, ForbiddenError, InputError, UnavailableError
from histopick.schemas.common import MAX_EPOCH, MAX_ID, Page
from histopick.schemas.teams import TokenRole
from histopick_store.access import Caller
from histopick_store.web.problems import Problem

T = TypeVar("T")

# From a bearer token, or the lack of one, to its caller; None refuses it.
Authenticator = Callable[[str | None], Caller | None]

ROLE_KEY = "x-role"
TOKEN_COOKIE = "histopick_token"
RowId = Annotated[int, Path(ge=1, le=MAX_ID)]
EpochInPath = Annotated[int, Path(ge=0, le=MAX_EPOCH)]
DigestInPath = Annotated[str, Path(pattern=r"^[0-9a-f]{64}$")]
Row = TypeVar("Row")
Item = TypeVar("Item")


def needs(role: TokenRole) -> dict[str, Any]:
    """Return a route's `openapi_extra`.

    Without it, GET needs a reader and every other method a writer.
    """
    return {ROLE_KEY: role}


async def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


Authenticated = Annotated[Caller, Depends(_caller)]


async def in_time(request: Request, work: Awaitable[T]) -> T:
    """Limit the wait, since a frozen store keeps its connections open, and no driver times out."""
    task = asyncio.ensure_future(work)
    await asyncio.wait([task], timeout=request.app.state.store.settings.request_seconds)
    if not task.done():
        task.add_done_callback(lambda late: late.cancelled() or late.exception())
        raise UnavailableError("A store did not answer in time. The request may still take effect.")
    return task.result()


def refuse_other_sites(request: Request) -> None:
    """Refuse a request by which a page elsewhere would make a browser change something."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    is_foreign = (
        site not in ("same-origin", "none")
        if site
        else origin and origin.partition("://")[2] != request.headers.get("host")
    )
    if is_foreign and request.method not in ("GET", "HEAD"):
        raise ForbiddenError("This request came from a page of another site.")


class _ClosedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        stated_role = (self.openapi_extra or {}).get(ROLE_KEY)
        parameters = {field.alias for field in self.dependant.query_params}
        transfers = inspect.iscoroutinefunction(self.endpoint)  # these take as long as they take

        async def guarded(request: Request) -> Response:
            refuse_other_sites(request)
            # Before the body is read, so that a stranger cannot make the server parse or store it.
            caller = request.state.caller = await _authenticated(request)
            caller.require(stated_role or ("reader" if request.method == "GET" else "writer"))
            if request.method != "GET" and (unknown := request.query_params.keys() - parameters):
                raise InputError(
                    f"{truncated_list(unknown)}: no such parameter; check its spelling."
                )
            if self.body_field:
                request = await _with_bounded_json(request)
            return await (handle(request) if transfers else in_time(request, handle(request)))

        return guarded


async def _authenticated(request: Request) -> Caller:
    scheme, token = get_authorization_scheme_param(request.headers.get("authorization"))
    authenticate: Authenticator = request.app.state.authenticate
    # A browser's cookie only ever reads: it serves the dashboard's pictures and downloads.
    from_browser = request.cookies.get(TOKEN_COOKIE) if request.method == "GET" else None
    secret = token if scheme.lower() == "bearer" else from_browser
    caller = await in_time(request, run_in_threadpool(authenticate, secret))
    if caller is None:
        detail = "The token is missing, wrong or revoked. Set HISTOPICK_TOKEN."
        raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
    return caller


async def _with_bounded_json(request: Request) -> Request:
    subject = "The request's body"
    check_limit("max_json_bytes", int(request.headers.get("content-length", 0)), subject)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        check_limit("max_json_bytes", len(body), subject)
    if body and "json" not in request.headers.get("content-type", ""):
        raise HTTPException(415, "Send the body with Content-Type: application/json.")

    async def replay() -> Message:
        return {"type": "http.request", "body": bytes(body)}

    return Request(request.scope, replay)


def closed_router(tag: str) -> APIRouter:
    return APIRouter(
        prefix="/v1",
        tags=[tag],
        route_class=_ClosedRoute,
        dependencies=[Depends(HTTPBearer(auto_error=False))],  # declares the scheme in OpenAPI
        responses={"4XX": {"model": Problem}, "5XX": {"model": Problem}},
    )


@dataclass
class _Paging:
    after: Annotated[int, Query(ge=-1, le=MAX_EPOCH)] = -1
    limit: Annotated[int, Query(ge=1, le=1000)] = 100

    def page(
        self,
        db: Session,
        query: Select[Row],
        key: InstrumentedAttribute[int],
        describe: Callable[[Sequence[Row]], list[Item]],
        *,
        descending: bool = False,
        by: InstrumentedAttribute[str] | None = None,
    ) -> Page[Item]:
        """Return a page, in the order of `by` and then of `key`.

        The cursor is its last row's key.
        """
        order = [key] if by is None else [by, key]
        if self.after >= 0:
            cursor: list[Any] = [literal(self.after, BigInteger)]
            if by is not None:
                place = db.scalar(query.with_only_columns(by).where(key == cursor[0]))
                if place is None:
                    raise ConflictError("The last page's last item is gone. Start from the first.")
                cursor.insert(0, place)
            query = query.where((lt if descending else gt)(tuple_(*order), tuple_(*cursor)))
        query = query.order_by(*(column.desc() if descending else column for column in order))
        rows = db.scalars(query.limit(self.limit + 1)).all()
        last = getattr(rows[self.limit - 1], key.key) if len(rows) > self.limit else None
        return Page(items=describe(rows[: self.limit]), next=last)


Paging = Annotated[_Paging, Depends()]
