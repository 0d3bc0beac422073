"""The training loop, apart from where its tiles come from and its checkpoints go."""

import math
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

import torch
import torch.distributed as dist

from histopick._utils.devices import explaining_gpu_memory
from histopick._utils.environment import cores
from histopick.encoders.base import Tensors
from histopick.errors import HistopickError, InputError, UnavailableError
from histopick.schemas.datasets import Shard
from histopick.schemas.readings import Reading
from histopick.schemas.selections import Advice
from histopick.schemas.training import SavedCheckpoint, TrainingUpdate, TrainSettings
from histopick.training.batches import Draws, batches
from histopick.training.learner import Learner

T = TypeVar("T")

STATE_EVERY_SECONDS = 1800  # besides every saved epoch
OUTAGE_PAUSE_SECONDS = 10
COLLAPSE_EPOCHS, COLLAPSE_MARGIN = 3, 0.005
MOST_LOADERS = 12


class Host(Protocol):
    scratch: Path

    def fetch(self, digest: str) -> Path:
        """Return a shard of the training tiles."""

    def fetch_state(self, digest: str) -> Path: ...

    def put(self, file: Path) -> str:
        """Store a blob, and give its digest."""

    def record(self, update: TrainingUpdate) -> None: ...

    def advice(self) -> Advice | None: ...

    def advance(self, steps: int) -> None: ...

    def note(self, message: str) -> None: ...


def save_start(settings: TrainSettings, encoder: Tensors, reading: Reading, host: Host) -> None:
    """Record these weights, under a new head, as epoch 0 and as the state to train from."""
    learner = Learner(settings, steps_per_epoch=1)  # it takes no step
    learner.start_from(encoder)
    _save(learner, host, None, is_saved_epoch=True, finished=False, notes=reading.notes)


def train(settings: TrainSettings, shards: Sequence[Shard], state: str | None, host: Host) -> None:
    """Train from the state of that digest, or from the start.

    Of several processes, the first saves.
    """
    rank, processes = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if settings.batch % processes:
        raise InputError(f"train.batch: {processes} processes cannot share {settings.batch} tiles.")
    if settings.init and not state:
        raise InputError("The run's first weights were not saved. Run `train --init` again.")
    learner = Learner(settings, sum(shard.count for shard in shards) // settings.batch)
    if state:
        learner.load(_patiently(host, host.fetch_state, state))
    if learner.step:
        host.note(f"Resuming from step {learner.step:,}.")
        host.advance(learner.step)
    draws = Draws(
        settings, shards, partial(_patiently, host, host.fetch), learner.step, rank, processes
    )

    saved_at = time.monotonic()
    for crops in batches(draws, _loaders(settings)):
        with explaining_gpu_memory("A lower train.micro_batch does not change what is learnt."):
            learner.learn(crops)
        host.advance(1)
        epoch, steps_into = divmod(learner.step, learner.steps_per_epoch)
        finished = epoch == settings.epochs
        if not steps_into:
            host.note(f"Epoch {epoch} of {settings.epochs}: loss {learner.losses[-1]:.4f}.")
            require_no_collapse(learner.losses, settings)
            # Asked before this epoch is saved, since that makes the picks provisional.
            finished = finished or (settings.stop_on_advice and _is_advised_to_stop(host, rank))
        is_saved_epoch = not steps_into and (finished or epoch % settings.save_every == 0)
        if rank == 0 and (is_saved_epoch or time.monotonic() - saved_at > STATE_EVERY_SECONDS):
            state = _save(learner, host, state, is_saved_epoch=is_saved_epoch, finished=finished)
            saved_at = time.monotonic()
        if finished:
            break


def require_no_collapse(losses: Sequence[float], settings: TrainSettings) -> None:
    recent = losses[settings.warm_up_epochs :][-COLLAPSE_EPOCHS:]
    uniform = math.log(settings.prototypes)
    signs = {
        uniform: f"ln({settings.prototypes:,}) = {uniform:.3f}, so every tile gives the same flat "
        "output. Start a new run with lower teacher temperatures or a lower learning_rate.",
        0: "0, so every tile has the same prototype. Start a new run with a lower centre_momentum "
        "or higher teacher temperatures.",
    }
    for level, sign in signs.items():
        if sum(abs(loss - level) < COLLAPSE_MARGIN for loss in recent) == COLLAPSE_EPOCHS:
            raise HistopickError(
                f"Training has collapsed: up to epoch {len(losses)}, the loss has stayed at {sign}"
            )


def _is_advised_to_stop(host: Host, rank: int) -> bool:
    advice: list[Advice | None] = [None]
    if rank == 0:
        with suppress(UnavailableError):
            advice[0] = host.advice()
    if dist.is_initialized():
        dist.broadcast_object_list(advice)
    if advice[0] and advice[0].stop:
        host.note(f"Stopping on advice: {advice[0].reason}.")
    return bool(advice[0] and advice[0].stop)


def _save(
    learner: Learner,
    host: Host,
    previous: str | None,
    *,
    is_saved_epoch: bool,
    finished: bool,
    notes: Sequence[str] = (),
) -> str:
    """Save the state and the checkpoint. They count only once recorded, both or neither."""
    with tempfile.TemporaryDirectory(dir=host.scratch) as folder:
        learner.save(file := Path(folder, "state"))
        state = _patiently(host, host.put, file)
        update = TrainingUpdate(
            previous=previous, state=state, step=learner.step, finished=finished
        )
        if is_saved_epoch:
            (checkpoint := learner.checkpoint()).save(file)
            update.checkpoint = SavedCheckpoint(
                epoch=len(learner.losses),
                step=learner.step,
                loss=learner.losses[-1] if learner.losses else None,
                weights=_patiently(host, host.put, file),
                reading=Reading(architecture=checkpoint.architecture, notes=[*notes]),
            )
    _patiently(host, host.record, update)
    return state


def _patiently(host: Host, call: Callable[..., T], argument: object) -> T:
    """Call until the store answers, since weeks of training should not end with an outage."""
    while True:
        try:
            return call(argument)
        except UnavailableError as error:
            host.note(f"Training waits: {error}")
            time.sleep(OUTAGE_PAUSE_SECONDS)


def _loaders(settings: TrainSettings) -> int:
    if settings.loaders is not None:
        return settings.loaders
    own = cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(MOST_LOADERS, own - 1)) if torch.cuda.is_available() else 1
