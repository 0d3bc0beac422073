"""Log the files that a trainer saves, from a thread, so that training does not wait."""

import logging
import os
import queue
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from histopick.checkpoints.checkpoint import read_checkpoint
from histopick.checkpoints.discovery import find_one_checkpoint
from histopick.checkpoints.evidence import reading_with
from histopick.checkpoints.files import configs_of, parts_of
from histopick.checkpoints.live import pixel_statistics_in, settings_of
from histopick.client import Client
from histopick.client.run import finite
from histopick.client.spool import LoggedEpoch
from histopick.client.weights import reader_of
from histopick.encoders.base import Tensors
from histopick.errors import HistopickError, InputError, UnavailableError
from histopick.evaluation.drafting import SuiteOptions
from histopick.schemas.readings import Reading
from histopick.schemas.runs import CheckpointUpdate
from histopick.selection.summary import Summary
from histopick.trackers.base import PREFIX

ADVICE_EVERY_SECONDS = 5.0
TASKS = ("benchmarks", "held_out")

logger = logging.getLogger("histopick")


class HeldCheckpoint:
    """Its files are kept open, so they can be read after the trainer deletes or replaces them."""

    def __init__(self, saved: str | os.PathLike[str] | None, path: Path, step: int) -> None:
        self.saved, self.path, self.step = saved, path, step  # `saved` is as the user knows it
        self.loss: float | None = None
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
            with _place_in(folder, part).open("wb") as copy:
                shutil.copyfileobj(file, copy)
            if _state(os.fstat(file.fileno())) != self._states[part]:
                raise InputError("it was overwritten before it could be read.")
        return folder / self.path.name

    def close(self) -> None:
        self._opened.close()


class Recorder:
    """For rank 0. A mistake in the suite is raised at once; later failures are only warned of.

    Beside other ranks, whose collectives time out, the data is packed in the thread too.
    """

    def __init__(
        self, run: str, suite: dict[str, Any], client: Client | None, model: nn.Module
    ) -> None:
        self._model, self._pixels = model, dict[str, Any]()
        self._live: Reading | None = None
        self._start: tuple[Tensors, dict[str, Any]] | None = None
        self._is_ours, self._client = client is None, client or Client()
        try:
            self._run = self._client.run(run)
            self._packing: Callable[[], None] | None = None
            if suite:
                options = SuiteOptions.checked(self._with_later_tasks(suite))
                pack = self._run._drafted(options)
                if _has_other_ranks():
                    self._packing = pack
                else:
                    pack()
            elif (info := self._client.api.last_known(self._run.id)) and info.suite:
                with suppress(UnavailableError):
                    self._run.set_suite()  # which brings a run of an earlier release up to date
        except BaseException:
            self._disconnect()
            raise
        self.reporter = self._client.api.reporter
        self.reason_to_stop: str | None = None
        self._scores: dict[int, dict[str, float]] = {}
        self._given: set[tuple[int, str]] = set()
        self._take_advice()
        self._last_step: int | None = None
        self._queue: queue.Queue[HeldCheckpoint | None] = queue.Queue()
        self._thread = threading.Thread(target=self._work, name="histopick", daemon=True)
        self._thread.start()

    def begin(self, data: Sequence[object], start: Tensors | None, fields: dict[str, Any]) -> None:
        """Look for the pixel statistics in `data`, and keep the weights that training starts with.

        They wait for the first saved file, whose format and configs say how to read them.
        """
        self._pixels = pixel_statistics_in(*data) or pixel_statistics_in(*self._model.modules())
        if start is not None:
            copies = {
                k: t.detach().to("cpu", copy=True) for k, t in start.items() if torch.is_tensor(t)
            }
            self._start = copies, fields

    def new_scores(self) -> Iterator[tuple[int, dict[str, float]]]:
        """Yield each step's scores that have landed since the last call."""
        for step, scores in self._scores.items():
            if new := {n: value for n, value in scores.items() if (step, n) not in self._given}:
                self._given |= {(step, name) for name in new}
                yield step, new

    def add(self, saved: str | os.PathLike[str], step: int, loss: float | None) -> None:
        if step == self._last_step:  # `last.ckpt` repeats the file before it
            return
        try:
            held = HeldCheckpoint(saved, find_one_checkpoint(saved).path, step)
            if self._live is None:
                # Building a model saves and restores torch's random state, so not in the thread.
                options = reader_of(self._client.api.last_known(self._run.id))
                self._live = reading_with(
                    read_checkpoint(held.path, None, options),
                    lambda branch: settings_of(self._model, branch.place) | self._pixels,
                )
        except (HistopickError, OSError) as error:
            logger.warning("histopick could not log %s: %s", saved, error)
            return
        start, self._start = self._start, None
        if start and step:
            self._add_start(*start, like=held.path)
        self._last_step, held.loss = step, loss
        self._queue.put(held)

    def _add_start(self, tensors: Tensors, fields: dict[str, Any], like: Path) -> None:
        try:
            with tempfile.TemporaryDirectory(dir=self._client.api.scratch()) as folder:
                if ".safetensors" in like.suffixes:
                    path = Path(folder, "start.safetensors")
                    save_file({key: t.contiguous() for key, t in tensors.items()}, path)
                else:
                    path = Path(folder, "start.pt")
                    torch.save(fields | {"state_dict": tensors} if fields else tensors, path)
                for config in configs_of(like):
                    shutil.copyfile(config, _place_in(Path(folder), config))
                self._queue.put(HeldCheckpoint(None, path, 0))
        except Exception as error:  # training goes on, whatever its settings hold
            logger.warning("histopick could not log the start: %s", error)

    def _with_later_tasks(self, suite: dict[str, Any]) -> dict[str, Any]:
        """Keep the tasks that the run has gained since the script was written."""
        info = self._client.api.last_known(self._run.id)
        merged = dict(suite)
        named = {str(key).partition(":")[0] for part in TASKS for key in suite.get(part) or ()}
        for part in TASKS if info and info.suite else ():
            if isinstance(given := suite.get(part), Mapping) and info:
                later = {n: t for n, t in getattr(info.suite, part).items() if n not in named}
                merged[part] = dict(given) | {
                    f"{name}:from:{task.source}"
                    if task.source
                    else f"{name}:{task.method or ''}": (task.cohort or task.dataset)
                    for name, task in later.items()
                }
        return merged

    def close(self, *, wait: bool) -> None:
        """End the recording.

        `wait` waits for the scores too, if they would stop with this process.
        """
        self._queue.put(None)
        self._thread.join()
        try:
            if wait and not self._client.api.http.embedded:
                self._client.flush()
                self._client.api.reconcile(self._run.id, trained=True)
            elif wait and self._client.api.run_info(self._run.id).suite:
                self._run.wait()
                self._take_scores()
                headline = Summary(self._run.select()).headline
                logger.warning("histopick, on run %s: %s.", self._run.name, headline)
        except HistopickError as error:
            logger.warning("histopick has no recommendation: %s", error)
        finally:
            self._disconnect()

    def _disconnect(self) -> None:
        if self._is_ours:
            self._client.close()

    def _work(self) -> None:
        try:
            if self._packing:
                self._packing()
        except Exception as error:  # the checkpoints are still recorded, for a later `evaluate`
            logger.warning("histopick could not set the suite: %s", error)
        while True:
            try:
                held = self._queue.get(timeout=ADVICE_EVERY_SECONDS)
            except queue.Empty:
                self._take_advice()
                self._take_scores()
                continue
            if held is None:
                return
            self._take_advice()  # a new checkpoint makes it provisional
            try:
                self._log(held)
            except Exception as error:  # training goes on, and so must this thread
                logger.warning("histopick could not log %s: %s", held.saved or "the start", error)
            finally:
                held.close()

    def _log(self, held: HeldCheckpoint) -> None:
        update = CheckpointUpdate(step=held.step, loss=held.loss)
        try:
            if held.saved and held.is_in_place():
                return self._run._record(held.saved, None, update, self._live)
        except HistopickError:
            if held.is_in_place():
                raise
        with tempfile.TemporaryDirectory(dir=self._client.api.scratch()) as folder:
            logged = LoggedEpoch(run=self._run.id, epoch=None, update=update, live=self._live)
            return self._run._send(logged, held.copy_to(Path(folder)))

    def _take_scores(self) -> None:
        with suppress(HistopickError):
            info, checkpoints = (
                self._client.api.run_info(self._run.id),
                self._client.api.checkpoints(self._run.id),
            )
            self._scores = {
                checkpoint.step: {
                    PREFIX + each.metric_names[each.scoring.score]: score
                    for each in info.evaluations
                    if (result := checkpoint.results.get(each.name))
                    and (score := result.scores.get(each.scoring.score)) is not None
                }
                for checkpoint in checkpoints
                if checkpoint.step is not None
            }

    def _take_advice(self) -> None:
        with suppress(HistopickError):  # logging tells of an outage
            if (advice := self._client.api.run_info(self._run.id).advice) and advice.stop:
                self.reason_to_stop = advice.reason


def _has_other_ranks() -> bool:
    return torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1


def _place_in(folder: Path, part: Path) -> Path:
    place = folder / (".hydra" if part.parent.name == ".hydra" else "") / part.name
    place.parent.mkdir(exist_ok=True)
    return place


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

    def start(self, model: nn.Module, *, is_rank_0: bool) -> None:
        self.end(wait=False)
        self._recorder = Recorder(self.run, self.suite, self.client, model) if is_rank_0 else None

    def begin(self, data: Sequence[object], start: Tensors | None, **fields: Any) -> None:
        """Begin to record.

        `start` is None if training is resumed. `fields` lie beside it in the trainer's files.
        """
        if self._recorder:
            self._recorder.begin(data, start, fields)

    def new_scores(self) -> list[tuple[int, dict[str, float]]]:
        return [*self._recorder.new_scores()] if self._recorder else []

    def saved(self, path: str | os.PathLike[str], step: int, loss: Any = None) -> bool:
        """Log a saved checkpoint, and return whether to stop, which only rank 0 knows."""
        if self._recorder is None:
            return False
        self._recorder.add(path, step, finite("loss", loss))
        if self.stop_on_advice and (reason := self._recorder.reason_to_stop):
            self._recorder.reporter.note_once(f"histopick stops training: {reason}.")
            return True
        return False

    def end(self, *, wait: bool) -> list[tuple[int, dict[str, float]]]:
        """End the recording, and return the last scores. Beside other ranks it ends at exit."""
        recorder, self._recorder = self._recorder, None
        if recorder and wait and _has_other_ranks():
            # As concurrent.futures does. By `atexit`, no thread could be given work any more.
            threading._register_atexit(partial(recorder.close, wait=True))  # type: ignore[attr-defined]
        elif recorder:
            recorder.close(wait=wait)
        return [*recorder.new_scores()] if recorder else []
