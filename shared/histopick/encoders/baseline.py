"""Random weights, the floor that a trained encoder should clear."""

from pathlib import Path

import torch

from histopick.encoders.architecture import Architecture
from histopick.encoders.cache import cached_checkpoint
from histopick.encoders.checkpoint import Checkpoint, read_checkpoint
from histopick.encoders.vit import Encoder
from histopick.encoders.weights import EncoderWeights
from histopick.schemas.training import ModelSettings


def random_weights(like: str | Path) -> Path:
    """A file with newly initialised weights, for a preset's or a checkpoint's architecture."""
    if isinstance(like, str):
        architecture = Architecture.preset(ModelSettings.checked({"model": like}))
    else:
        architecture = read_checkpoint(like).branch("student").architecture

    def initialised() -> Checkpoint:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            weights = Encoder(architecture).state_dict()
        return Checkpoint({"model": EncoderWeights("model", architecture, weights, {})})

    return cached_checkpoint(["random", architecture.stored()], initialised)
