"""Encoders from random to good, each under both linear heads."""

from dataclasses import replace
from pathlib import Path

import torch

import histopick
from histopick.checkpoints.checkpoint import Checkpoint, read_checkpoint
from histopick.checkpoints.discovery import find_one_checkpoint
from tools.folders import real_data
from validation.study.training import RUN, START

NOISE = (0.5, 0.25)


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
    benchmarks = {"linear": tiles, "logistic:logistic": tiles}
    done = histopick.evaluate(encoder, f"heads-{name}", None, benchmarks)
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
