"""A request id, a log line and Prometheus figures for every request."""

import logging
import re
import time
import uuid
from collections.abc import Iterator
from http import HTTPMethod
from itertools import product

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import histopick
from histopick.errors import UnavailableError
from histopick.schemas.common import VERSION_HEADER
from histopick.schemas.jobs import POOLS
from histopick_store.logs import log, request_id
from histopick_store.models import Blob, Job
from histopick_store.store import Store
from histopick_store.web.problems import problem

_GAUGED_STATES = ("queued", "running", "failed")


def prometheus_registry(store: Store) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_StoreFigures(store))
    return registry


class _StoreFigures(Collector):
    """Absent while the database does not answer."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[GaugeMetricFamily]:
        query = select(Job.pool, Job.state, func.count()).where(Job.state.in_(_GAUGED_STATES))
        try:
            with self._store.transaction() as db:
                rows = db.execute(query.group_by(Job.pool, Job.state))
                counts: dict[tuple[str, str], int] = {(pool, state): n for pool, state, n in rows}
                stored = db.scalar(select(func.sum(Blob.size))) or 0
        except UnavailableError:
            return
        jobs = GaugeMetricFamily("histopick_jobs", "Jobs of all teams.", labels=["pool", "state"])
        for labels in product(POOLS, _GAUGED_STATES):
            jobs.add_metric(labels, counts.get(labels, 0))
        yield jobs
        yield GaugeMetricFamily("histopick_blob_bytes", "What the blob store holds.", int(stored))
        if capacity := self._store.settings.blob_capacity_bytes:
            yield GaugeMetricFamily("histopick_blob_capacity_bytes", "What it may hold.", capacity)


class Observer:
    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._seconds = Histogram(
            "histopick_request_seconds",
            "Requests.",
            ["method", "route", "status"],
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id", "")
        identifier = given if re.fullmatch(r"[\w.-]{1,64}", given, re.ASCII) else uuid.uuid4().hex
        request_id.set(identifier)
        started, status = time.perf_counter(), None

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                own = {"x-request-id": identifier, VERSION_HEADER: histopick.__version__}
                MutableHeaders(scope=message).update(own)
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            if status is not None:
                raise
            log.exception("Unexpected error")
            detail = f"The server met an unexpected error. Its log has it under {identifier}."
            await problem(500, detail)(scope, receive, send_with_id)
        finally:
            self._record(scope, status, time.perf_counter() - started)

    def _record(self, scope: Scope, status: int | None, seconds: float) -> None:
        # Labels come from closed sets, so that no caller can grow the registry.
        route = getattr(scope.get("route"), "path", "unknown")
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "OTHER"
        self._seconds.labels(method, route, status).observe(seconds)
        caller = scope.get("state", {}).get("caller")
        fields = {"status": status, "seconds": round(seconds, 4), "caller": caller and caller.name}
        # An embedded server's log is that of its user's program.
        is_news = scope["path"].startswith("/v1") and not (caller and caller.in_process)
        level = logging.INFO if is_news else logging.DEBUG
        logging.getLogger("histopick.requests").log(
            level, "%s %s", method, scope["path"], extra={"fields": fields}
        )
