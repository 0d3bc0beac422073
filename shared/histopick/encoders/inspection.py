"""What a checkpoint holds, and what is assumed about it."""

from typing import Any

from pydantic import BaseModel

from histopick.encoders.files import CheckpointFile
from histopick.encoders.opening import open_checkpoint
from histopick.encoders.weights import Branch
from histopick.schemas.readings import ReadOptions
from histopick.schemas.settings import EncoderSettings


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
