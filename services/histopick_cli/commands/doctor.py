"""`histopick doctor`"""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from importlib.metadata import version
from importlib.util import find_spec

import typer
from pydantic import BaseModel
from rich.filesize import decimal

from histopick._utils.devices import default_device
from histopick._utils.files import make_home
from histopick._utils.text import counted, truncated_list
from histopick.errors import HistopickError, with_cause
from histopick.schemas.teams import Identity
from histopick_cli import options
from histopick_cli.terminal import print_json, print_table


class Finding(BaseModel):
    check: str
    ok: bool
    detail: str


def doctor(as_json: options.Json = False) -> None:
    """Check this machine and its servers, and send any logged checkpoints that still wait."""
    findings = []
    for name, check in _checks():
        try:
            findings.append(Finding(check=name, ok=True, detail=check() or "answers"))
        except (HistopickError, OSError) as error:
            findings.append(Finding(check=name, ok=False, detail=with_cause(error)))
    if as_json:
        print_json(findings)
    else:
        print_table(
            ["check", "", "detail"],
            ((f.check, "ok" if f.ok else "FAILED", f.detail) for f in findings),
        )
    raise typer.Exit(0 if all(finding.ok for finding in findings) else 1)


def _checks() -> Iterator[tuple[str, Callable[[], str | None]]]:
    from histopick_store.settings import StoreSettings
    from histopick_store.store import Store

    settings = StoreSettings()

    def home() -> str:
        make_home(settings.home)
        with tempfile.TemporaryFile(dir=settings.home):
            return f"{settings.home}, {decimal(shutil.disk_usage(settings.home).free)} free"

    def stores() -> str:
        settings.require_all_stores()
        return "PostgreSQL, current" if Store(settings).open().is_shared else "SQLite, current"

    yield "home", home
    yield "device", _device
    if settings.url:
        yield "server", _server
    if settings.database_url or not settings.url:
        yield "database", stores
    if settings.s3_endpoint:
        yield "blob store", lambda: Store(settings).blobs.objects.check()
    if settings.broker_url:
        from histopick_store.broker import Broker

        yield "broker", lambda: Broker(settings).check()


def _device() -> str:
    if find_spec("torch") is None:
        return "no torch, so no jobs can run here"
    device, problem = default_device()
    found = f"GPU {device.gpu} computes" if device.gpu else problem or "no usable GPU"
    return f"torch {version('torch')}, {found}"


def _server() -> str:
    from histopick.client.spool import Spool

    with options.connect() as client:
        identity = client.api.http.fetch(Identity, "GET", "/me")
        client.flush()
        if refused := Spool(client.api).refused():
            raise HistopickError(
                f"The server refused {truncated_list(refused)}. "
                "Delete each, or take `refused-` off its name to send it again."
            )
        waiting = counted(len(client.api.jobs(state="queued")), "job")
    return f"{client.api.http.url}, as a {identity.role} of {identity.team}; {waiting} waiting"
