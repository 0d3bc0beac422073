"""The weights that `train --init` starts from, and the settings that follow from them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic_core import to_jsonable_python

from histopick.client import Client
from histopick.client.aliases import resolver
from histopick.encoders.architecture import Architecture
from histopick.encoders.checkpoint import Checkpoint
from histopick.encoders.discovery import find_one_checkpoint
from histopick.encoders.opening import open_branch
from histopick.encoders.weights import EncoderWeights
from histopick.errors import InputError
from histopick.evaluation.config import evaluation_config, resolve
from histopick.evaluation.drafting import SuiteOptions
from histopick.files import digest_of_chunks
from histopick.schemas.readings import NO_OPTIONS
from histopick.schemas.settings import overlaid
from histopick.schemas.training import CropSettings, Init, ModelSettings, TrainSettings
from histopick.text import counted, listed

HEAD_EPOCHS = 1  # a random head's gradients would undo what the encoder has learnt


def continuing(
    client: Client, table: Mapping[str, Any], source: object, suite: SuiteOptions
) -> tuple[TrainSettings, EncoderWeights]:
    """From a [train] table whose `init` names a checkpoint."""
    name, reporter = table["init"], client.api.reporter
    if not (name and isinstance(name, str)):
        raise InputError("init must name a checkpoint, such as hf:facebook/dinov2-small.")
    if shape := [setting for setting in ModelSettings.model_fields if setting in table]:
        raise InputError(
            f"With --init, the model's shape comes from {name}. Leave out {listed(shape)}."
        )
    overrides = resolve("paper", evaluation_config(suite.config) or {}).encoder
    file = find_one_checkpoint(name, resolver(client.api))
    found = open_branch(file, suite.branch or "student", NO_OPTIONS, reporter, overrides)
    if not (isinstance(found, EncoderWeights) and isinstance(found.architecture, Architecture)):
        raise InputError(
            f"{file.label} is {found.architecture.describe()}, and histopick trains only plain "
            "ViTs. Continue it with its own trainer, and give the checkpoints to `evaluate`."
        )
    weights = replace(found, name="model", head_tensors={}).overridden(overrides)
    architecture = weights.architecture
    assert isinstance(architecture, Architecture)

    patch, crops = architecture.patch, CropSettings()
    defaults = {
        "head_epochs": HEAD_EPOCHS,
        "crops": {
            size: max(1, round(getattr(crops, size) / patch)) * patch
            for size in ("global_size", "local_size")
        },
    }
    init = Init(
        digest=digest_of_chunks(Checkpoint.of(weights).chunks()),
        architecture=to_jsonable_python(architecture.stored()),
    )
    settings = TrainSettings.checked(overlaid(defaults, table) | {"init": init}, source)
    whose = f"the {found.name} of " if found.name in ("student", "teacher") else ""
    reporter.note(
        f"Epoch 0 is {whose}{file.label}: {architecture.describe()}. It gets a new projection "
        f"head, which trains alone for {counted(settings.head_epochs, 'epoch')}."
    )
    return settings, weights
