"""What a page's handler works with: the API as its visitor, and the templates."""

from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, TypeVar
from urllib.parse import parse_qsl, urlencode

import httpx2
from fastapi import Depends, HTTPException, Request
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import ChoiceLoader, Environment, PackageLoader
from pydantic import BaseModel

from histopick.render import pages
from histopick.schemas.common import Page, from_reply
from histopick.schemas.teams import Identity
from histopick_store.web import TOKEN_COOKIE

M = TypeVar("M", bound=BaseModel)

MAX_FORM_BYTES = 4096
PAGE_ROWS = 50
SELECTION_ROUTES = ("/selections", "/comparison")


@dataclass(frozen=True)
class Services:
    http: httpx2.AsyncClient
    registry: str
    selection: str


@cache
def templates() -> Environment:
    shared = pages.templates()
    assert shared.loader is not None
    return shared.overlay(loader=ChoiceLoader([PackageLoader(__package__), shared.loader]))


@dataclass
class _Visit:
    request: Request
    me: Identity | None = None

    async def send(
        self, method: str, path: str, token: str = "", **options: Any
    ) -> httpx2.Response:
        """Call the API. Its refusals pass on, and become the page."""
        services: Services = self.request.app.state.services
        token = token or self.request.cookies.get(TOKEN_COOKIE, "")
        headers = options.pop("headers", {})
        if token and token.isascii() and token.isprintable():
            headers["Authorization"] = f"Bearer {token.strip()}"
        base = services.selection if path in SELECTION_ROUTES else services.registry
        try:
            reply = await services.http.request(
                method, f"{base}/v1{path}", headers=headers, **options
            )
        except httpx2.TransportError:
            raise HTTPException(503, "The API does not answer.") from None
        if not reply.is_success:
            is_problem = "problem+json" in reply.headers.get("content-type", "")
            raise HTTPException(reply.status_code, reply.json()["detail"] if is_problem else None)
        return reply

    async def get(self, model: type[M], path: str, **params: Any) -> M:
        given = {name: value for name, value in params.items() if value not in (None, "")}
        return from_reply(model, (await self.send("GET", path, params=given)).json())

    async def rows(self, model: type[M], path: str, **params: Any) -> Page[M]:
        page = await self.get(Page[Any], path, **{"limit": PAGE_ROWS} | params)
        return Page(items=[from_reply(model, item) for item in page.items], next=page.next)

    async def form(self) -> dict[str, str]:
        if int(self.request.headers.get("content-length", MAX_FORM_BYTES + 1)) > MAX_FORM_BYTES:
            raise HTTPException(413, "The form is too long.")
        return dict(parse_qsl((await self.request.body()).decode(errors="replace")))

    def page(self, template: str, status: int = 200, **values: Any) -> HTMLResponse:
        values |= {"path": self.request.url.path, "query": self.query, "me": self.me}
        values["signed_in"] = TOKEN_COOKIE in self.request.cookies
        return HTMLResponse(templates().get_template(template).render(values), status)

    def query(self, **changes: object) -> str:
        """Return this page's query, with some parameters set."""
        kept = [pair for pair in self.request.query_params.multi_items() if pair[0] not in changes]
        return f"?{urlencode([*kept, *changes.items()])}"

    def go_to(self, path: str) -> RedirectResponse:
        return RedirectResponse(path, 303)


def visit_of(request: Request) -> _Visit:
    return _Visit(request)


async def _identified(request: Request) -> _Visit:
    visit = visit_of(request)
    if request.url.path not in ("/sign-in", "/sign-out"):
        visit.me = await visit.get(Identity, "/me")
    return visit


Visit = Annotated[_Visit, Depends(_identified)]
