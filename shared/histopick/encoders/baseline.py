"""Random weights, the floor that a trained encoder should clear."""

from pathlib import Path

import torch

from histopick.encoders.architecture import Architecture, ModelSpec
from histopick.encoders.cache import cached_checkpoint
from histopick.encoders.checkpoint import Checkpoint, read_checkpoint
from histopick.encoders.evidence import corrected, examined
from histopick.encoders.weights import EncoderWeights
from histopick.errors import InputError
from histopick.schemas.training import ModelSettings


def random_weights(like: str | Path) -> Path:
    """Write a file with new, random weights, for a preset's or a checkpoint's architecture."""
    if isinstance(like, str):
        architecture: object = Architecture.preset(ModelSettings.checked({"model": like}))
    else:
        architecture = (
            corrected(examined(read_checkpoint(like))).chosen("student").outline.architecture
        )
    if not isinstance(architecture, Architecture | ModelSpec):
        raise InputError(f"{like} holds features, so it has no architecture to initialise.")

    def initialised() -> Checkpoint:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return Checkpoint.of(EncoderWeights.initialised(architecture))

    return cached_checkpoint(["random", architecture.stored()], initialised)
