"""Epochs on their way to a shared server, kept on disk until it has them.

An entry is a folder that appears whole, by a rename. Entries are sent in order, by whichever
process holds the lock, so one that a killed job left behind goes with the next.
"""

import atexit
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from filelock import FileLock

from histopick._utils.filenames import EPOCH, number_in
from histopick._utils.files import atomic_write, digest_of, make_home, remove_abandoned
from histopick._utils.text import printable
from histopick.checkpoints.discovery import find_one_checkpoint
from histopick.checkpoints.files import CheckpointFile, parts_of, shards_of
from histopick.client.api import Api
from histopick.client.axes import Counters, axis_for, go_by_step
from histopick.client.rescoring import why_scored_again
from histopick.client.weights import location_of, prepare_weights, reader_of, resolver
from histopick.errors import ForbiddenError, HistopickError, InputError, from_os_error
from histopick.schemas.common import Epoch, Name, Request
from histopick.schemas.readings import Location, Reading, is_features
from histopick.schemas.runs import CheckpointUpdate, RunInfo
from histopick.schemas.teams import Identity

RETRY_SECONDS = 5.0
_ENTRY, _WEIGHTS = "entry.json", "weights"


class LoggedEpoch(Request):
    format: Literal[1] = 1
    run: int
    epoch: Epoch | None
    epoch_in_name: int | None = None  # these two serve if the file stores none
    step_in_name: int | None = None
    weights_name: Name = "weights"  # of its copy, where the name tells how to read it
    update: CheckpointUpdate
    live: Reading | None = None  # with what the trainer's own model and data showed


class LoggedFile(NamedTuple):
    path: Path | None = None
    label: str | None = None  # if it is the user's
    # What a copy may lose:
    epoch: int | None = None
    step: int | None = None
    reading: Reading | None = None
    location: Location | None = None


@contextmanager
def logged_file(api: Api, run: int, source: object, *, by_step: bool) -> Iterator[LoggedFile]:
    if source is None:
        yield LoggedFile()
    elif isinstance(source, str | os.PathLike):
        file = find_one_checkpoint(source, resolver(api))
        # Beside a step, a folder's number is too weak a sign of an epoch.
        is_plain = not by_step or number_in(file.path.stem) is not None or EPOCH.search(file.label)
        epoch = file.epoch_in_name() if is_plain else None
        yield LoggedFile(
            file.path,
            printable(file.label),
            epoch,
            file.step_in_name(),
            None,
            location_of(api, file),
        )
    else:
        from histopick.checkpoints.live import snapshot  # brings torch

        checkpoint = snapshot(source, reader_of(api.last_known(run)))
        with tempfile.TemporaryDirectory(dir=api.scratch()) as folder:
            checkpoint.save(path := Path(folder, "weights"))
            yield LoggedFile(path, None, checkpoint.epoch, checkpoint.step, checkpoint.reading)


def send_epoch(
    api: Api, logged: LoggedEpoch, path: Path | None, *, is_private_copy: bool = False
) -> None:
    stated, update = logged.epoch_in_name, logged.update.model_copy(update={"in_training": True})
    run = api.run_info(logged.run) if path or update.step is not None else None
    if path and run:
        file = CheckpointFile(path, update.file or "The logged weights")
        is_private_copy = is_private_copy or not update.file
        weights = prepare_weights(api, file, reader_of(run), is_private_copy=is_private_copy)
        update.weights, stated = weights.digest, stated if weights.epoch is None else weights.epoch
        steps = (update.step, weights.step, logged.step_in_name)
        update.step = next((step for step in steps if step is not None), None)
        update.loss = weights.loss if update.loss is None else update.loss
        # A module's own reading knows what was guessed, and its copy's knows what is stored.
        stored = weights.reading.model_dump(include={"architecture", "shape"})
        update.reading = (update.reading or weights.reading).model_copy(update=stored)
        if logged.live:
            update.reading = update.reading.with_evidence_of(logged.live)
        for warning in update.reading.warnings(run.suite.settings().encoder if run.suite else None):
            api.reporter.note_once(warning)
    epoch = stated if logged.epoch is None else logged.epoch
    if run and (step := update.step) is not None:
        if _goes_by_step(api, run, logged, update, epoch):
            go_by_step(api, run)
            epoch, update.axis = step, "step"
        elif epoch is None and logged.update.step is not None:
            epoch = _epoch_at(api, run, step)
    if epoch is None:
        raise InputError(f"{update.file} stores no epoch, so log_checkpoint needs one, or a step.")
    recorded = api.put_checkpoint(logged.run, epoch, update)
    if run and update.reading and update.reading.corrections:
        for note in why_scored_again(run, api.run_info(run.id)):
            api.reporter.note_once(note)
    if update.step not in (None, recorded.step):
        api.reporter.note_once(
            "Scores and weights were logged for the same epoch at different steps, and are now "
            "taken as one checkpoint. To keep the steps apart, start a new run, and log only the "
            "step and no epoch."
        )


def _goes_by_step(
    api: Api, run: RunInfo, logged: LoggedEpoch, update: CheckpointUpdate, epoch: int | None
) -> bool:
    if not run.checkpoints:
        is_given = logged.update.step is not None
        return logged.epoch is None and (epoch in (None, update.step) or (is_given and not epoch))
    if run.axis == "step":
        return True
    if epoch is None or epoch > (run.last_epoch or 0) or update.replace or not update.weights:
        return False
    known = api.checkpoints(run.id)
    is_known = any(checkpoint.weights == update.weights for checkpoint in known)
    return not is_known and axis_for([Counters(epoch, update.step)], run, known) == "step"


def _epoch_at(api: Api, run: RunInfo, step: int) -> int:
    for checkpoint in api.checkpoints(run.id):
        if checkpoint.step == step:
            return checkpoint.epoch
    raise InputError(
        f"Run {run.name} goes by epoch, and has none at step {step}. Give the epoch too."
    )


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
