"""The services assembled in one process: for `histopick serve`, or embedded in the caller's."""

import threading
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import cache
from importlib.metadata import version
from typing import Any

import httpx2
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import Receive, Scope, Send

import histopick_registry
import histopick_selection
from histopick._utils.files import Chunks
from histopick.errors import InputError, UnavailableError
from histopick.render.pages import render
from histopick_registry.upkeep import keep_up
from histopick_store.settings import StoreSettings
from histopick_store.store import Store
from histopick_store.web import Authenticator, in_time
from histopick_store.web.observing import Observer, prometheus_registry
from histopick_store.web.problems import install_problem_handlers

ROUTERS = {"registry": histopick_registry.ROUTERS, "selection": histopick_selection.ROUTERS}


def create_app(
    store: Store,
    authenticate: Authenticator,
    services: Collection[str] = tuple(ROUTERS),
    checks: Sequence[Callable[[], None]] = (),
) -> FastAPI:
    """Build the app. Each of `checks` raises while a store that its services need is down."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        stopping = threading.Event()
        if "registry" in services:
            threading.Thread(target=keep_up, args=(store, stopping), daemon=True).start()
        yield
        stopping.set()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.state.store, app.state.authenticate = store, authenticate
    app.state.read_in_place = _read_in_place
    metrics_registry = prometheus_registry(store)
    app.add_middleware(Observer, registry=metrics_registry)
    install_problem_handlers(app)
    _include(app, [service for service in services if service in ROUTERS])
    app.get("/healthz")(health)

    @app.get("/openapi.json")
    def openapi() -> dict[str, Any]:
        return api_schema()

    @app.get("/docs", response_class=HTMLResponse)
    def docs() -> str:
        return render("api.html", api=api_schema())

    @app.get("/readyz")
    async def readiness(request: Request) -> dict[str, str]:
        for check in (store.check_database, *checks):
            try:
                await in_time(request, run_in_threadpool(check))
            except InputError as error:  # the database was upgraded under this process
                raise UnavailableError(str(error)) from None
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def prometheus(request: Request) -> Response:
        text = await in_time(request, run_in_threadpool(generate_latest, metrics_registry))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    if "dashboard" in services:
        from histopick_dashboard import create_dashboard  # of no use to an embedded server

        http, url = httpx2.AsyncClient(transport=httpx2.ASGITransport(app)), "http://127.0.0.1"
        pages = create_dashboard(http, url, url)

        async def pages_or_problem(scope: Scope, receive: Receive, send: Send) -> None:
            await (not_found if scope["path"].startswith("/v1/") else pages)(scope, receive, send)

        not_found, app.router.default = app.router.default, pages_or_problem
    return app


def create_lone_dashboard(settings: StoreSettings) -> FastAPI:
    """Build a dashboard that has no store, and reaches the other services over HTTP."""
    from histopick_dashboard import create_dashboard

    settings.require("url")
    http = httpx2.AsyncClient(timeout=2 * settings.request_seconds, trust_env=False)
    app = create_dashboard(http, str(settings.url), str(settings.selection_url or settings.url))
    for path in ("/healthz", "/readyz"):
        app.get(path)(health)
    return app


async def health() -> dict[str, str]:
    return {"status": "ok"}


@cache
def api_schema() -> dict[str, Any]:
    """Return the schema of every service, served here or not, since all stand behind one URL."""
    app = FastAPI(
        title="histopick",
        version=version("histopick"),
        generate_unique_id_function=lambda route: route.name,
    )
    _include(app, ROUTERS)
    return app.openapi()


def _include(app: FastAPI, services: Iterable[str]) -> None:
    for service in services:
        for router in ROUTERS[service]:
            app.include_router(router)


def _read_in_place(*place: Any) -> tuple[int, Chunks]:
    from histopick.checkpoints.opening import open_in_place  # brings torch, which every home has

    checkpoint = open_in_place(*place)
    return checkpoint.size, checkpoint.chunks()
