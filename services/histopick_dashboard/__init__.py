"""The dashboard service: pages made from the REST API's answers to the visitor's own token."""

import hashlib
from collections.abc import Awaitable, Callable
from functools import cache
from importlib.resources import files
from typing import Literal
from urllib.parse import urlencode

import httpx2
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.gzip import GZipMiddleware

from histopick.errors import ForbiddenError
from histopick.render.charts.rendering import browser_script
from histopick.schemas.common import describe_invalid
from histopick_dashboard import access, datasets, jobs, runs
from histopick_dashboard.visit import Services, templates, visit_of
from histopick_store.web import refuse_other_sites

HEADERS = {
    # Vega styles its elements inline. It interprets its expressions, so it needs no eval.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
    "style-src 'self' 'unsafe-inline'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
Asset = Literal["style.css", "dashboard.js", "vega.js"]


def create_dashboard(http: httpx2.AsyncClient, registry: str, selection: str) -> FastAPI:
    """Build the dashboard's app. `http` reaches the two services at those URLs."""
    app = FastAPI(openapi_url=None)
    app.state.services = Services(http, registry.rstrip("/"), selection.rstrip("/"))
    for module in (runs, datasets, jobs, access):
        app.include_router(module.router)

    @app.get("/static/{name}")
    def asset(request: Request, name: Asset) -> Response:
        content, tag = _asset(name)
        headers = {"ETag": tag, "Cache-Control": "no-cache"}
        if request.headers.get("if-none-match") == tag:
            return Response(status_code=304, headers=headers)
        return Response(content, 200, headers, "text/css" if "css" in name else "text/javascript")

    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> Response:
        if error.status_code == 401:
            wanted = f"{request.url.path}?{request.url.query}".removesuffix("?")
            back = (
                f"?{urlencode({'to': wanted})}" if request.method == "GET" and wanted != "/" else ""
            )
            return visit_of(request).go_to(f"/sign-in{back}")
        return _failure(request, error.status_code, error.detail)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        return _failure(request, 422, describe_invalid(error.errors()))

    @app.middleware("http")
    async def guard(
        request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        try:
            refuse_other_sites(request)
        except ForbiddenError as error:
            return _failure(request, 403, str(error))
        response = await call_next(request)
        for name, value in HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    app.add_middleware(GZipMiddleware, compresslevel=3)
    return app


def _failure(request: Request, status: int, detail: str) -> Response:
    return visit_of(request).page("failure.html", status, code=status, detail=detail)


@cache
def _asset(name: Asset) -> tuple[str, str]:
    if name == "style.css":
        content = "".join(templates().get_template(n).render() for n in (name, "dashboard.css"))
    else:
        content = (
            browser_script() if name == "vega.js" else files(__package__).joinpath(name).read_text()
        )
    return content, f'"{hashlib.sha256(content.encode()).hexdigest()[:16]}"'
