"""The weights that `train --init` starts from, and the settings that follow from them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from histopick._utils.files import digest_of_chunks
from histopick._utils.text import counted, listed
from histopick.checkpoints.checkpoint import Checkpoint
from histopick.checkpoints.discovery import find_one_checkpoint
from histopick.checkpoints.opening import open_branch, open_checkpoint
from histopick.client.api import Api
from histopick.client.weights import resolver
from histopick.encoders.architecture import Architecture
from histopick.encoders.base import Tensors
from histopick.encoders.weights import EncoderWeights
from histopick.errors import InputError
from histopick.schemas.readings import Reading, ReadOptions
from histopick.schemas.settings import overlaid
from histopick.schemas.suites import Suite
from histopick.schemas.training import Init, ModelSettings, TrainSettings

HEAD_EPOCHS = 1  # a random head's gradients would undo what the encoder has learnt


class Start(NamedTuple):
    settings: TrainSettings
    encoder: Tensors
    reading: Reading  # what was assumed, which the run keeps among its warnings


def continuing(
    api: Api, table: Mapping[str, Any], source: object, suite: Suite, key: str | None = None
) -> Start:
    """Read the checkpoint that a [train] table's `init` names, as the suite would score it."""
    if not (isinstance(name := table["init"], str) and name):
        raise InputError("init must name a checkpoint, such as hf:facebook/dinov2-small.")
    if shape := [setting for setting in ModelSettings.model_fields if setting in table]:
        raise InputError(
            f"With --init, the model's shape comes from {name}. Leave out {listed(shape)}."
        )
    how, overrides = ReadOptions.checked({"key": key}), suite.settings().encoder
    file = find_one_checkpoint(name, resolver(api), how)
    found = open_branch(file, suite.branch, how, api.reporter, overrides)
    if not (isinstance(found, EncoderWeights) and isinstance(found.architecture, Architecture)):
        raise InputError(
            f"{file.label} is {found.architecture.describe()}, and histopick trains only plain "
            "ViTs. Continue it with its own trainer, and give the checkpoints to `evaluate`."
        )
    weights = replace(found, name="model", head_tensors={}).overridden(overrides)
    architecture = weights.architecture
    assert isinstance(architecture, Architecture)

    init = Init(
        digest=digest_of_chunks(Checkpoint.of(weights).chunks()),
        architecture=to_jsonable_python(architecture.stored()),
    )
    defaults = _defaults(architecture.patch, table, source)
    settings = TrainSettings.checked(overlaid(defaults, table) | {"init": init}, source)
    whose = "" if found.name == "model" else f"the {found.name} of "
    api.reporter.note(
        f"Epoch 0 is {whose}{file.label}: {architecture.describe()}. It gets a new projection "
        f"head, which trains alone for {counted(settings.head_epochs, 'epoch')}."
    )
    notes = [
        f"Training started from {file.label}. {warning} Then train a new run."
        for warning in Reading(assumed=open_checkpoint(file, how).reading.assumed).warnings(
            overrides
        )
    ]
    return Start(settings, weights.tensors, Reading(notes=notes))


def _defaults(patch: int, table: Mapping[str, Any], source: object) -> dict[str, Any]:
    """Return a new run's defaults, fitted to the model's patches and to an often short run."""
    usual = TrainSettings()
    length = {"epochs": table.get("epochs", usual.epochs), "warm_up_epochs": 0}
    epochs = TrainSettings.checked(length, source).epochs  # which may be written "20" or 20.0
    tenth = max(1, epochs // 10)
    return {
        "head_epochs": HEAD_EPOCHS,
        "warm_up_epochs": min(usual.warm_up_epochs, tenth, epochs - 1),
        "save_every": min(usual.save_every, tenth),
        "crops": {
            size: max(1, round(getattr(usual.crops, size) / patch)) * patch
            for size in ("global_size", "local_size")
        },
    }
