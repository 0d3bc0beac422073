"""Open a user's or a run's checkpoint, with all that can be found out about it."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from histopick._utils.environment import Environment
from histopick._utils.files import digest_of_chunks
from histopick._utils.reporting import Reporter
from histopick.checkpoints.checkpoint import Checkpoint, read_checkpoint
from histopick.checkpoints.evidence import corrected, examined
from histopick.checkpoints.files import CheckpointFile
from histopick.encoders import factories
from histopick.encoders.features import Features
from histopick.encoders.weights import Branch, EncoderWeights
from histopick.errors import NotFoundError
from histopick.schemas.readings import Location, Reading, ReadOptions
from histopick.schemas.settings import EncoderSettings

NO_COPY = "It was evaluated in place, so there is no copy."


def open_checkpoint(file: CheckpointFile, options: ReadOptions) -> Checkpoint:
    factories.allow(options.model)
    factories.trust_home(Environment().home)
    label = file.label if file.is_in_a_cache else None
    return corrected(examined(read_checkpoint(file.path, label, options)))


def open_stored(path: Path, label: str | None, options: ReadOptions) -> Checkpoint:
    """Open a run's stored weights as its workers do. They may be any trainer's file."""
    return corrected(examined(read_checkpoint(path, label, options, is_private=True)))


def open_branch(
    file: CheckpointFile,
    branch: str,
    options: ReadOptions,
    reporter: Reporter,
    overrides: EncoderSettings | None = None,
) -> EncoderWeights | Features:
    """Open a branch, and say what was assumed, and which stands in for one that the file lacks."""
    checkpoint = open_checkpoint(file, options)
    weights = checkpoint.branch(branch)
    for warning in checkpoint.reading.warnings(overrides):
        reporter.note(warning)
    if weights.name in {"student", "teacher"} - {branch} and not options.key:
        reporter.note(f"{file.label} has no {branch}, so its {weights.name} is used.")
    return weights


def open_in_place(location: Location, digest: str, reading: Reading, version: int) -> Checkpoint:
    """Open the file if it still holds the weights of that digest.

    `reading` is how they were read.
    """
    if location.condition() == "gone":
        raise NotFoundError(
            f"{location.path} has gone. {NO_COPY} If it was moved, evaluate it where it is now, "
            "with this run's name."
        )
    options = reading.reading_options(version).model_copy(update={"base": reading.base})
    checkpoint = read_checkpoint(Path(location.path), None, options)
    now = checkpoint.reading
    is_untouched = (now.source, now.architecture) == (location.state, reading.architecture)
    # An adapter's base may have changed too.
    if not ((is_untouched and not reading.base) or digest_of_chunks(checkpoint.chunks()) == digest):
        what = "config" if now.source == location.state else "weights"
        raise NotFoundError(f"{location.path} no longer has the {what} that it had. {NO_COPY}")
    return checkpoint


class BranchInspection(BaseModel):
    key: str
    model: str
    parameters: int
    has_head: bool
    settings: dict[str, Any]  # as `[encoder]` names them
    architecture: dict[str, Any]


class Inspection(BaseModel):
    file: str
    epoch: int | None
    step: int | None
    loss: float | None
    branch: str  # the one that is scored by default
    branches: dict[str, BranchInspection]
    assumed: dict[str, Any]
    skipped: list[str]  # the pickled objects that were not built
    warnings: list[str]


def inspection_of(file: CheckpointFile, options: ReadOptions) -> Inspection:
    checkpoint = open_checkpoint(file, options)
    step = file.step_in_name() if checkpoint.step is None else checkpoint.step
    named = None if file.epoch_in_name() == step else file.epoch_in_name()
    assumed = checkpoint.reading.in_doubt()
    return Inspection(
        file=file.label,
        epoch=named if checkpoint.epoch is None else checkpoint.epoch,
        step=step,
        loss=checkpoint.loss,
        branch=checkpoint.chosen("student").outline.name,
        branches={
            name: _of_branch(b, checkpoint.reading.assumed)
            for name, b in checkpoint.branches.items()
        },
        assumed=assumed,
        skipped=checkpoint.skipped,
        warnings=checkpoint.reading.warnings(),
    )


def _of_branch(branch: Branch, assumed: dict[str, Any]) -> BranchInspection:
    weights, architecture = branch.outline, branch.outline.architecture
    settings = architecture.model_dump(include={*EncoderSettings.model_fields}, exclude_none=True)
    return BranchInspection(
        key=branch.place.removesuffix("."),
        model=architecture.describe(),
        parameters=sum(t.numel() for t in weights.tensors.values() if t.is_floating_point()),
        has_head=bool(weights.head_tensors),
        settings=assumed | settings,
        architecture=architecture.stored(),
    )
