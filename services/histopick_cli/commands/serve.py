"""`histopick serve` and `histopick worker`"""

import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Annotated, Literal, get_args

import typer

from histopick._utils.devices import ALL_CORES, Device, default_device, usable_devices
from histopick._utils.environment import serving_token_file
from histopick._utils.files import atomic_write, make_home
from histopick.errors import InputError
from histopick.schemas.jobs import POOLS
from histopick_cli import options
from histopick_store.logs import log, log_as_json

Service = Literal["registry", "selection", "dashboard"]

LOOPBACK = ("127.0.0.1", "localhost")
KEEP_ALIVE_SECONDS = 150  # longer than a proxy's, which would else reuse a closing connection


def serve(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8000,
    only: Annotated[Service | None, typer.Option(help="Serve just this service.")] = None,
    devices: options.Devices = None,
) -> None:
    """Serve the dashboard and the REST API.

    It shows this machine's runs, scores them too, and prints a link that signs you in.
    With HISTOPICK_DATABASE_URL it is a server
    of a shared platform.
    """
    import uvicorn

    from histopick_local import create_app, create_lone_dashboard
    from histopick_store import access
    from histopick_store.access import Caller
    from histopick_store.settings import StoreSettings
    from histopick_store.store import Store
    from histopick_worker.local import LocalWorkers

    log_as_json()
    settings, services = StoreSettings(), [only] if only else list(get_args(Service))
    configure = partial(
        uvicorn.Config,
        host=host,
        port=port,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        log_config=None,
        access_log=False,
        ws="none",
    )
    if only == "dashboard":
        with suppress(KeyboardInterrupt):
            uvicorn.Server(configure(create_lone_dashboard(settings))).run()
        return
    if only and host not in LOOPBACK:
        settings.require("database_url")
    if "registry" in services:
        settings.require_all_stores()
    chosen = _devices(devices) if devices else []
    if chosen and (settings.database_url or "registry" not in services):
        raise InputError("--devices is for a home's own workers. Give `worker` a --device.")
    if chosen:
        settings.default_pool = "gpu" if chosen[0].gpu else "cpu"
    store = Store(settings).open()
    make_home(settings.home)
    # Whoever starts a home's server can read its files anyway. The token ends with the process.
    owner, secret = None if store.is_shared else access.local_caller(store), secrets.token_urlsafe()

    def authenticate(token: str | None) -> Caller | None:
        if owner and access.matches(token, secret):
            return owner
        return access.authenticate(store, token)

    with ExitStack() as cleanup:
        checks: list[Callable[[], None]] = []
        if "registry" in services and store.is_shared:
            from histopick_store.broker import Broker

            broker = Broker(settings)
            store.wake, checks = broker.wake, [store.blobs.objects.check]
            broker.check()  # only at the start: without Redis, jobs merely start later
        elif "registry" in services:
            cleanup.callback((worker := LocalWorkers(store, chosen)).stop)
            store.wake = worker.wake
            worker.wake()
        for check in checks:
            check()
        config = configure(create_app(store, authenticate, services, checks))
        (listener := cleanup.enter_context(config.bind_socket())).listen()
        if owner:
            port = listener.getsockname()[1]
            with atomic_write(token_file := serving_token_file(settings.home, port)) as file:
                os.fchmod(file.fileno(), 0o600)
                file.write(secret.encode())
            cleanup.callback(token_file.unlink, missing_ok=True)
            place = (
                "127.0.0.1" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
            )
            print(f"To sign in, open http://{place}:{port}/sign-in?token={secret}", flush=True)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


def worker(
    pool: Annotated[
        list[str] | None,
        typer.Option(
            help="The kind of jobs to take: cpu, gpu or train. May be repeated. By default, all "
            "that this machine can run."
        ),
    ] = None,
    idle: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", min=0, help="End after this long without a job."),
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="A GPU's number, `last` or `cpu`. By default, the first GPU.")
    ] = None,
) -> None:
    """Run jobs of a shared platform, on one device."""
    from histopick_store.settings import StoreSettings
    from histopick_store.store import Store
    from histopick_worker.pooled import work
    from histopick_worker.worker import pools_of

    if unknown := set(pool or ()) - set(POOLS):
        raise InputError(f"There is no pool {unknown.pop()!r}. The pools are {', '.join(POOLS)}.")
    log_as_json()
    settings = StoreSettings()
    settings.require("database_url")
    settings.require_all_stores()
    own, problem = ALL_CORES, None
    if device:
        own, *more = _devices(device)
        if more:
            raise InputError("A worker has one device. Start one for each.")
    elif pool != ["cpu"] or settings.require_gpu:
        own, problem = default_device()
    if (settings.require_gpu or "gpu" in (pool or ())) and not own.gpu:
        cause = "HISTOPICK_REQUIRE_GPU" if settings.require_gpu else "--pool gpu"
        raise InputError(
            f"{cause}: {problem or 'torch finds no usable GPU.'} Check the driver and "
            "CUDA_VISIBLE_DEVICES, and that a container was given one."
        )
    if problem:
        log.warning(
            "%s This worker computes on the CPU, and takes no job of the gpu pool.", problem
        )
    make_home(settings.home)  # its cache holds tiles
    work(Store(settings).open(), own, pool or pools_of(own), idle)


def _devices(asked: str) -> list[Device]:
    devices, problems = usable_devices(asked)
    for problem in problems:
        log.warning(problem)
    return devices
