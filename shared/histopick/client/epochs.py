"""One call of `log_checkpoint`, as it is kept in the spool and as it is sent."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, NamedTuple

from histopick._utils.filenames import EPOCH, number_in
from histopick._utils.text import printable
from histopick.client.aliases import resolver
from histopick.client.api import Api
from histopick.client.axes import Position, axis_for, go_by_step
from histopick.client.rescoring import why_scored_again
from histopick.client.weights import location_of, prepare_weights, reader_of
from histopick.encoders.discovery import find_one_checkpoint
from histopick.encoders.files import CheckpointFile
from histopick.errors import InputError
from histopick.schemas.common import Epoch, Name, Request
from histopick.schemas.locations import Location
from histopick.schemas.readings import Reading
from histopick.schemas.runs import CheckpointUpdate, RunInfo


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
        from histopick.encoders.snapshot import snapshot  # brings torch

        checkpoint = snapshot(source, *reader_of(api.last_known(run)))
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
        weights = prepare_weights(api, file, *reader_of(run), is_private_copy=is_private_copy)
        update.weights, stated = weights.digest, stated if weights.epoch is None else weights.epoch
        steps = (update.step, weights.step, logged.step_in_name)
        update.step = next((step for step in steps if step is not None), None)
        update.loss = weights.loss if update.loss is None else update.loss
        update.reading = update.reading or weights.reading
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
    return not is_known and axis_for([Position(epoch, update.step)], run, known) == "step"


def _epoch_at(api: Api, run: RunInfo, step: int) -> int:
    for checkpoint in api.checkpoints(run.id):
        if checkpoint.step == step:
            return checkpoint.epoch
    raise InputError(
        f"Run {run.name} goes by epoch, and has none at step {step}. Give the epoch too."
    )
