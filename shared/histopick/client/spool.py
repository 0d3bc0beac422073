"""Epochs on their way to a shared server, kept on disk until it has them.

An entry is a folder that appears whole, by a rename. Entries are sent in order, by whichever
process holds the lock, so one that a killed job left behind goes with the next.
"""

import atexit
import shutil
import tempfile
import threading
import time
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from histopick._utils.files import atomic_write, digest_of, make_home, remove_abandoned
from histopick.client.api import Api
from histopick.client.epochs import LoggedEpoch, send_epoch
from histopick.encoders.files import is_features
from histopick.encoders.parts import parts_of, shards_of
from histopick.errors import ForbiddenError, HistopickError, InputError, from_os_error
from histopick.schemas.teams import Identity

RETRY_SECONDS = 5.0
_ENTRY, _WEIGHTS = "entry.json", "weights"


class Spool:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._refusals: list[str] = []
        self._added, self._closing = threading.Event(), threading.Event()
        self._sender: threading.Thread | None = None

    @cached_property
    def identity(self) -> Identity:
        return self._api.identity()

    @cached_property
    def _folder(self) -> Path:
        """Return the team's folder, not the token's, so that a new token sends what an old one
        left.
        """
        return self._api.home / "spool" / digest_of([self._api.http.url, self.identity.team])[:16]

    def refused(self) -> list[Path]:
        return sorted(self._folder.glob("refused-*"))

    def add(self, entry: LoggedEpoch, file: Path | None) -> None:
        try:
            make_home(self._api.home)
            self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            remove_abandoned(self._folder.glob(".tmp*"))
            with tempfile.TemporaryDirectory(dir=self._folder, prefix=".tmp") as staging:
                (new := Path(staging) / "entry").mkdir()
                if file:
                    entry = entry.model_copy(update={"weights_name": _copy(file, new)})
                with atomic_write(new / _ENTRY) as record:
                    record.write(entry.model_dump_json().encode())
                new.rename(self._folder / f"{time.time_ns():020}{Path(staging).name}")
        except OSError as error:
            raise from_os_error(error, error.filename or self._folder) from None
        if self._sender is None:
            self._sender = threading.Thread(target=self._send_forever, name="spool", daemon=True)
            self._sender.start()
            atexit.register(self.close)
        self._added.set()

    def flush(self) -> None:
        """Send everything now. Raises if the server is down, or has refused an entry."""
        self._send_all()
        refusals, self._refusals = self._refusals, []
        if refusals:
            raise InputError("\n".join(refusals))

    def close(self) -> None:
        if self._sender is None or self._closing.is_set():
            return
        atexit.unregister(self.close)
        self._closing.set()
        self._added.set()
        self._sender.join()
        if self._entries():
            self._api.reporter.note(
                f"{len(self._entries())} logged epochs wait in {self._folder}. "
                "The next log_checkpoint, or `histopick doctor`, sends them."
            )

    def _send_forever(self) -> None:
        is_down = False
        while True:
            self._added.wait(RETRY_SECONDS if is_down else None)
            self._added.clear()
            last_round = self._closing.is_set()
            try:
                self._send_all()
                is_down = False
            except (HistopickError, OSError) as error:
                if not is_down:
                    self._api.reporter.note(f"Logged epochs are kept, and sent later: {error}")
                is_down = True
            if last_round or (is_down and self._closing.is_set()):
                return

    def _send_all(self) -> None:
        if not self._entries():
            return
        with FileLock(self._folder / ".lock"):
            for folder in self._entries():
                try:
                    entry = LoggedEpoch.checked((folder / _ENTRY).read_bytes(), _ENTRY)
                    weights = folder / entry.weights_name
                    has_weights = entry.update.file or weights.exists()
                    send_epoch(
                        self._api,
                        entry,
                        weights if has_weights else None,
                        is_private_copy=True,
                    )
                except ForbiddenError:
                    raise  # it goes once the token is put right
                except InputError as error:
                    kept = folder.rename(folder.with_name(f"refused-{folder.name}"))
                    self._refusals.append(f"{error} What was logged is kept in {kept}.")
                    self._api.reporter.note(self._refusals[-1])
                else:
                    shutil.rmtree(folder.rename(folder.with_name(f".tmp-sent-{folder.name}")))

    def _entries(self) -> list[Path]:
        return sorted(self._folder.glob("[0-9]*"))


def _copy(file: Path, folder: Path) -> str:
    """Copy a checkpoint with its shards and configs, and return the name of the copy."""
    name = file.name if is_features(file.name) or shards_of(file) else _WEIGHTS
    # Copies and not links, since trainers overwrite their files in place.
    for part in parts_of(file):
        place = folder / (name if part == file else part.name)
        place = folder / ".hydra" / part.name if part.parent.name == ".hydra" else place
        with part.open("rb") as source, atomic_write(place) as copy:
            shutil.copyfileobj(source, copy, 2**20)
    return name
