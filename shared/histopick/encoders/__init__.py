"""Encoders: new, or loaded from the checkpoints that their trainers write."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from histopick.encoders.base import Encoder
    from histopick.encoders.vit import ViT

__all__ = ["create", "load"]


def create(name: str, *, experts: int = 0, registers: int = 4) -> "ViT":
    """Make a `vit_small`, `vit_base` or `vit_tiny` with new weights, to use as one from `load`.

    With `experts`, Soft-MoE replaces the MLP in the later half of its blocks.

    >>> histopick.encoders.create(name="vit_tiny", registers=0)(torch.zeros(2, 3, 224, 224)).ndim
    2
    """
    from histopick.encoders.architecture import Architecture
    from histopick.encoders.vit import ViT
    from histopick.schemas.training import ModelSettings

    settings = ModelSettings.checked({"model": name, "experts": experts, "registers": registers})
    return ViT(Architecture.preset(settings))


def load(
    path: str | os.PathLike[str],
    branch: str = "student",
    *,
    model: str | None = None,
    key: str | None = None,
    init: str | os.PathLike[str] | None = None,
) -> "Encoder":
    """Load a checkpoint file, a folder with one model, `hf:OWNER/NAME` or `avg:FILE,FILE`.

    The module maps normalised (N, 3, H, W) images to (N, D) features: for a ViT, its class tokens
    after the final norm. A file with only one branch gives that one. `model` names the
    architecture and `key` the encoder's place in the file, as in `evaluate`. `init` is the base
    of a LoRA adapter that names none. What is assumed goes to the `histopick` logger.

    >>> encoder = histopick.encoders.load(path="checkpoints/checkpoint0004.pth", branch="teacher")
    >>> len(encoder(torch.zeros(2, 3, 224, 224)))
    2
    """
    # Imported here, so that finding checkpoint files does not wait for torch.
    from histopick._utils.reporting import Reporter
    from histopick.checkpoints.discovery import find_one_checkpoint
    from histopick.checkpoints.opening import open_branch
    from histopick.schemas.readings import ReadOptions

    options = ReadOptions.checked({"model": model, "key": key})
    options = options.with_base(None if init is None else find_one_checkpoint(init).path)
    return open_branch(
        find_one_checkpoint(path, options=options), branch, options, Reporter()
    ).encoder()
