"""One call of `log_checkpoint`, as it is kept in the spool and as it is sent."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from histopick.client.aliases import resolver
from histopick.client.api import Api
from histopick.client.weights import prepare_weights
from histopick.encoders.discovery import find_one_checkpoint
from histopick.encoders.files import CheckpointFile
from histopick.environment import check_limit
from histopick.errors import InputError
from histopick.filenames import EPOCH, number_in
from histopick.schemas.common import Epoch, Request
from histopick.schemas.runs import CheckpointUpdate, RunInfo


class LoggedEpoch(Request):
    format: Literal[1] = 1
    run: int
    epoch: Epoch | None
    epoch_in_name: int | None = None  # serves if the file stores none
    update: CheckpointUpdate


@contextmanager
def logged_file(
    api: Api, source: object, *, by_step: bool
) -> Iterator[tuple[Path | None, str | None, int | None]]:
    """A file of the weights; its label, if it is the user's; and an epoch that a copy may lose."""
    if source is None:
        yield None, None, None
    elif isinstance(source, str | os.PathLike):
        file = find_one_checkpoint(source, resolver(api))
        check_limit("max_checkpoint_bytes", file.path.stat().st_size, file.path)
        # Beside a step, a folder's number is too weak a sign of an epoch.
        is_plain = not by_step or number_in(file.path.stem) is not None or EPOCH.search(file.label)
        yield file.path, file.label, file.epoch_in_name() if is_plain else None
    else:
        from histopick.encoders.snapshot import snapshot  # brings torch

        checkpoint = snapshot(source)
        with tempfile.TemporaryDirectory(dir=api.scratch()) as folder:
            checkpoint.save(path := Path(folder, "weights"))
            yield path, None, checkpoint.epoch


def send_epoch(
    api: Api, logged: LoggedEpoch, path: Path | None, *, is_private_copy: bool = False
) -> None:
    stated, update = logged.epoch_in_name, logged.update.model_copy()
    if path:
        file = CheckpointFile(path, update.file or "The logged weights")
        weights = prepare_weights(api, file, is_private_copy=is_private_copy or not update.file)
        update.weights, stated = weights.digest, stated if weights.epoch is None else weights.epoch
        update.step = weights.step if update.step is None else update.step
        update.loss = weights.loss if update.loss is None else update.loss
    epoch = stated if logged.epoch is None else logged.epoch
    if (step := logged.update.step) is not None:
        run = api.run_info(logged.run)
        is_only_a_step = logged.epoch is None and stated in (None, 0, step)
        if run.axis == "step" or (is_only_a_step and not run.checkpoints):
            epoch, update.axis = step, "step"
        elif epoch is None:
            epoch = _epoch_at(api, run, step)
    if epoch is None:
        raise InputError(f"{update.file} stores no epoch, so log_checkpoint needs one, or a step.")
    api.put_checkpoint(logged.run, epoch, update)


def _epoch_at(api: Api, run: RunInfo, step: int) -> int:
    for checkpoint in api.checkpoints(run.id):
        if checkpoint.step == step:
            return checkpoint.epoch
    raise InputError(
        f"Run {run.name} goes by epoch, and has none at step {step}. Give the epoch too."
    )
