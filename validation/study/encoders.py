"""Encoders from random to good, each under both nuclei decoders and both linear heads."""

from dataclasses import replace
from pathlib import Path

import torch

import histopick
from histopick.checkpoints.checkpoint import Checkpoint, read_checkpoint
from histopick.checkpoints.discovery import find_one_checkpoint
from tools.folders import real_data
from validation.study.training import RUN, START

NOISE = (0.5, 0.25)
# Tiles lie 101 pixels apart, so each cuts a nucleus into other patches than its neighbours do.
PAPER_DECODER = {"width": 8, "epochs": 4, "batch": 4, "overlap": 0.55, "learning_rate": 3e-3}
DECODERS = {"light": {}, "paper": {"paper": PAPER_DECODER, "repeats": 2}}


def encoders(folder: Path) -> dict[str, str | Path]:
    return {
        "random": f"random:{START}",
        "toy": real_data() / "checkpoints/dino-run/checkpoint.pth",
        **{f"noise-{noise}": _with_noise(folder, noise) for noise in NOISE},
        "resnet18": "hf:timm/resnet18.a1_in1k",
        "dinov2-small": START,
        "continued": f"{RUN}@final",
    }


def score(name: str, encoder: str | Path, tiles: Path) -> None:
    """Two runs of one checkpoint, since a run has one decoder."""
    benchmarks = {"monuseg": real_data() / "MoNuSeg", "linear": tiles, "logistic:logistic": tiles}
    for decoder, settings in DECODERS.items():
        config = {"nuclei": {"decoder": decoder, **settings}}
        done = histopick.evaluate(encoder, f"{decoder}-{name}", None, benchmarks, config=config)
        assert not done.problems, done.problems


def _with_noise(folder: Path, noise: float) -> Path:
    """Each weight matrix of the blocks gets Gaussian noise, of this share of its own SD."""
    if not (path := folder / f"noise-{noise}.safetensors").exists():
        weights = read_checkpoint(find_one_checkpoint(START).path).branch("student")
        random = torch.Generator().manual_seed(0)
        noisy = {
            key: tensor + noise * tensor.std() * torch.randn(tensor.shape, generator=random)
            for key, tensor in sorted(weights.tensors.items())
            if key.startswith("blocks.") and tensor.ndim == 2
        }
        Checkpoint.of(replace(weights, tensors=weights.tensors | noisy)).save(path)
    return path
