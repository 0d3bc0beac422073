"""Random weights, the floor that a trained encoder should clear."""

from pathlib import Path

import torch

from histopick.encoders.architecture import PRESETS, Architecture
from histopick.encoders.branch import Branch
from histopick.encoders.checkpoint import Checkpoint, cached_checkpoint, read_checkpoint
from histopick.encoders.discovery import find_one_checkpoint
from histopick.encoders.vit import Encoder
from histopick.schemas.training import ModelSettings


def random_weights(like: str) -> Path:
    """A file with newly initialised weights, for a preset's or a checkpoint's architecture."""
    if like in PRESETS:
        architecture = Architecture.preset(ModelSettings.checked({"model": like}))
    else:
        architecture = (
            read_checkpoint(find_one_checkpoint(like).path).branch("student").architecture
        )

    def initialised() -> Checkpoint:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            weights = Encoder(architecture).state_dict()
        return Checkpoint({"model": Branch("model", architecture, weights, {})})

    return cached_checkpoint(["random", architecture.stored()], initialised)
