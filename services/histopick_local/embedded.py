"""The API and a worker inside the caller's process, on SQLite and a folder."""

import atexit
import secrets
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import uvicorn

from histopick._utils.devices import Device
from histopick._utils.files import Chunks, is_read_only, scratch_folder
from histopick.errors import InputError, UnavailableError
from histopick.evaluation.result_files import StoredResult
from histopick.schemas.settings import Pool
from histopick_local import create_app
from histopick_registry.upkeep import reconcile_due
from histopick_store.access import Caller, local_caller, matches
from histopick_store.database import copy_database
from histopick_store.results import add_result, has_result, put_artifacts
from histopick_store.settings import StoreSettings
from histopick_store.store import Store
from histopick_worker.local import LocalWorkers

_running: dict[Path, "EmbeddedServer"] = {}
_lock = threading.Lock()


class EmbeddedServer:
    """It listens on loopback behind a one-time token, since other users share a cluster's nodes."""

    def __init__(self, home: Path) -> None:
        # A server's variables may be set in this shell too; they are not this home's.
        self._home, self._is_read_only = home, is_read_only(home)
        own = _stand_in_for(home) if self._is_read_only else home
        self._store = Store(StoreSettings(home=own, database_url=None, s3_endpoint=None)).open()
        caller = replace(local_caller(self._store), in_process=True)
        if self._is_read_only:
            refusal = f"HISTOPICK_HOME ({home}) is read-only, so nothing in it can be changed."
            caller = replace(caller, role="reader", refusal=refusal)
        self._caller = caller
        self._team = caller.team_id
        reconcile_due(self._store)  # there is no upkeep here to move the aliases
        self._hire([])
        self.clients = 0
        self.token = secrets.token_urlsafe()

        def authenticate(token: str | None) -> Caller | None:
            return caller if matches(token, self.token) else None

        app = create_app(self._store, authenticate)
        # log_config=None leaves the host program's logging alone.
        config = uvicorn.Config(app, port=0, log_config=None, access_log=False, ws="none")
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, name="api", daemon=True)
        self._thread.start()
        while not self._server.started:
            if not self._thread.is_alive():
                raise UnavailableError("The embedded server could not listen on 127.0.0.1.")
            time.sleep(0.005)
        self.url = f"http://127.0.0.1:{self._server.servers[0].sockets[0].getsockname()[1]}"
        atexit.register(self._stop)

    def check(self, pool: str | None = None) -> None:
        self._workers.check(pool)

    def notes(self) -> list[str]:
        return self._workers.notes()

    @contextmanager
    def working(
        self, devices: Sequence[Device], pool: Pool | None, results: Path | None
    ) -> Iterator[None]:
        before, devices_before = self._store.settings, self._devices
        self._workers.stop()
        changes = {"default_pool": pool or before.default_pool, "results": results}
        self._store.settings = before.model_copy(update=changes)
        self._hire(devices)
        try:
            yield
        finally:
            self._workers.stop()
            self._store.settings = before
            self._hire(devices_before)

    def default_pool(self) -> Pool:
        return self._store.default_pool

    def put_chunks(self, chunks: Chunks) -> str:
        self._caller.require("writer")
        return self._store.blobs.put_chunks(self._team, chunks)

    def has_result(self, weights: str, protocol: str) -> bool:
        with self._store.transaction() as db:
            return has_result(db, self._team, weights, protocol)

    def add_result(self, result: StoredResult) -> None:
        artifacts = put_artifacts(self._store.blobs, self._team, result)
        with self._store.transaction() as db:
            add_result(db, self._team, result, artifacts)

    def blob_path(self, digest: str) -> Path:
        return self._store.blobs.local_path(self._team, digest)

    def release(self) -> None:
        with _lock:
            self.clients -= 1
            if not self.clients:
                del _running[self._home]
                atexit.unregister(self._stop)
                self._stop()

    def _hire(self, devices: Sequence[Device]) -> None:
        self._devices = devices
        self._workers = LocalWorkers(self._store, devices, is_the_users_own=True)
        if not self._is_read_only:
            self._store.wake = self._workers.wake

    def _stop(self) -> None:
        self._workers.stop()
        self._server.should_exit = True
        self._thread.join()
        self._store.engine.dispose()


def _stand_in_for(home: Path) -> Path:
    """Return a temporary home with its blobs, and a copy of its database to upgrade."""
    own = Path(tempfile.mkdtemp(dir=scratch_folder(home)))
    if not (database := StoreSettings(home=home).database_path).exists():
        raise InputError(f"HISTOPICK_HOME ({home}) is read-only, and holds no database.")
    copy_database(database, own)
    (own / "blobs").symlink_to(home / "blobs")
    return own


def launch(home: Path) -> EmbeddedServer:
    """Start the home's server, which all the clients of one process share."""
    with _lock:
        if home not in _running:
            _running[home] = EmbeddedServer(home)
        _running[home].clients += 1
        return _running[home]
