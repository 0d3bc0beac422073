"""Record how far a run that histopick trains has got."""

from sqlalchemy.orm import Session

from histopick.errors import ConflictError, NotFoundError
from histopick.schemas.training import TrainingUpdate
from histopick_store.blobs.catalogue import release, require
from histopick_store.models import Run, Training
from histopick_store.recording import record_epoch


def training_of(run: Run) -> Training:
    if run.training is None:
        raise NotFoundError(f"histopick does not train run {run.name}.")
    return run.training


def record_training(db: Session, run: Run, update: TrainingUpdate) -> None:
    """Record the progress, under the caller's lock of the run. Repeating it is harmless."""
    training = training_of(run)
    if training.state not in (update.previous, update.state):
        raise ConflictError(
            f"Another process is training run {run.name} too, and has saved step "
            f"{training.step:,}. Let only one go on."
        )
    require(db, run.team_id, [update.state], "state")
    release(db, run.team_id, {update.previous or ""} - {update.state})
    training.state, training.step, training.finished = update.state, update.step, update.finished
    if update.checkpoint:
        record_epoch(db, run, update.checkpoint.epoch, update.checkpoint)
