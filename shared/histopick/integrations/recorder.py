"""Log the files that a trainer saves, from a thread, so that training does not wait."""

import logging
import os
import queue
import shutil
import tempfile
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from histopick.client import Client
from histopick.client.epochs import LoggedEpoch
from histopick.client.weights import reader_of
from histopick.encoders.checkpoint import read_checkpoint
from histopick.encoders.discovery import find_one_checkpoint
from histopick.encoders.parts import parts_of
from histopick.errors import HistopickError, InputError
from histopick.wording import headline

ADVICE_EVERY_SECONDS = 5.0

logger = logging.getLogger("histopick")


class HeldCheckpoint:
    """Its files are kept open, so they can be read after the trainer deletes or replaces them."""

    def __init__(self, saved: str | os.PathLike[str], step: int) -> None:
        self.saved, self.step = saved, step
        self.path = find_one_checkpoint(saved).path
        with ExitStack() as stack:
            self._files = {
                part: stack.enter_context(part.open("rb")) for part in parts_of(self.path)
            }
            self._opened = stack.pop_all()
        self._states = {part: _state(os.fstat(f.fileno())) for part, f in self._files.items()}

    def is_in_place(self) -> bool:
        return all(p.exists() and _state(p.stat()) == state for p, state in self._states.items())

    def copy_to(self, folder: Path) -> Path:
        for part, file in self._files.items():
            place = folder / (".hydra" if part.parent.name == ".hydra" else "") / part.name
            place.parent.mkdir(exist_ok=True)
            with place.open("wb") as copy:
                shutil.copyfileobj(file, copy)
            if _state(os.fstat(file.fileno())) != self._states[part]:
                raise InputError("it was overwritten before it could be read.")
        return folder / self.path.name

    def close(self) -> None:
        self._opened.close()


class Recorder:
    """For rank 0. A mistake in the suite is raised at once; later failures are only warned of."""

    def __init__(self, run: str, suite: dict[str, Any], client: Client | None) -> None:
        self._is_ours, self._client = client is None, client or Client()
        try:
            self._run = self._client.run(run)
            if suite:
                self._run.set_suite(**suite)
        except BaseException:
            self._disconnect()
            raise
        self.reporter = self._client.api.reporter
        self.reason_to_stop: str | None = None
        self._take_advice()
        self._last_step: int | None = None
        self._queue: queue.Queue[HeldCheckpoint | None] = queue.Queue()
        self._thread = threading.Thread(target=self._work, name="histopick", daemon=True)
        self._thread.start()

    def add(self, saved: str | os.PathLike[str], step: int) -> None:
        if step == self._last_step:  # `last.ckpt` repeats the file before it
            return
        try:
            held = HeldCheckpoint(saved, step)
            if self._last_step is None:
                # Building a model saves and restores torch's random state, so not in the thread.
                options, version = reader_of(self._client.api.last_known(self._run.id))
                read_checkpoint(held.path, None, options, version=version)
        except (HistopickError, OSError) as error:
            logger.warning("histopick could not log %s: %s", saved, error)
        else:
            self._last_step = step
            self._queue.put(held)

    def close(self, *, wait: bool) -> None:
        """`wait` is for the scores too, if they would stop with this process."""
        self._queue.put(None)
        self._thread.join()
        try:
            if (
                wait
                and self._client.api.http.embedded
                and self._client.api.run_info(self._run.id).suite
            ):
                self._run.wait()
                if best := (selection := self._run.select()).recommended:
                    logger.warning(
                        "histopick, on run %s: %s.", self._run.name, headline(selection, best)
                    )
        except HistopickError as error:
            logger.warning("histopick has no recommendation: %s", error)
        finally:
            self._disconnect()

    def _disconnect(self) -> None:
        if self._is_ours:
            self._client.close()

    def _work(self) -> None:
        while True:
            try:
                held = self._queue.get(timeout=ADVICE_EVERY_SECONDS)
            except queue.Empty:
                self._take_advice()
                continue
            if held is None:
                return
            self._take_advice()  # a new checkpoint makes it provisional
            try:
                self._log(held)
            except Exception as error:  # training goes on, and so must this thread
                logger.warning("histopick could not log %s: %s", held.saved, error)
            finally:
                held.close()

    def _log(self, held: HeldCheckpoint) -> None:
        try:
            if held.is_in_place():
                return self._run.log_checkpoint(held.saved, step=held.step)
        except HistopickError:
            if held.is_in_place():
                raise
        with tempfile.TemporaryDirectory(dir=self._client.api.scratch()) as folder:
            logged = LoggedEpoch.checked(
                {"run": self._run.id, "epoch": None, "update": {"step": held.step}}
            )
            return self._run._record(logged, held.copy_to(Path(folder)))

    def _take_advice(self) -> None:
        with suppress(HistopickError):  # logging tells of an outage
            if (advice := self._client.api.run_info(self._run.id).advice) and advice.stop:
                self.reason_to_stop = advice.reason


def _state(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass
class Recording:
    """What a callback holds. It can be pickled until training starts, as spawned ranks need."""

    run: str
    suite: dict[str, Any]
    client: Client | None
    stop_on_advice: bool
    _recorder: Recorder | None = None

    def start(self, *, is_rank_0: bool) -> None:
        self.end(wait=False)
        self._recorder = Recorder(self.run, self.suite, self.client) if is_rank_0 else None

    def saved(self, path: str | os.PathLike[str], step: int) -> bool:
        """Gives whether to stop, which only rank 0 knows."""
        if self._recorder is None:
            return False
        self._recorder.add(path, step)
        if self.stop_on_advice and (reason := self._recorder.reason_to_stop):
            self._recorder.reporter.note_once(f"histopick stops training: {reason}.")
            return True
        return False

    def end(self, *, wait: bool) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder:
            recorder.close(wait=wait)
