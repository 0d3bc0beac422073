"""Encoders: new, or loaded from the checkpoints that their trainers write."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from histopick.encoders.vit import Encoder
    from histopick.encoders.wrapped import AnyEncoder

__all__ = ["create", "load"]


def create(name: str, *, experts: int = 0, registers: int = 4) -> "Encoder":
    """Make a `vit_small`, `vit_base` or `vit_tiny` with new weights, to use as one from `load`.

    With `experts`, Soft-MoE replaces the MLP in the later half of its blocks.

    >>> histopick.encoders.create(name="vit_tiny", registers=0)(torch.zeros(2, 3, 224, 224)).ndim
    2
    """
    from histopick.encoders.architecture import Architecture
    from histopick.encoders.vit import Encoder
    from histopick.schemas.training import ModelSettings

    settings = ModelSettings.checked({"model": name, "experts": experts, "registers": registers})
    return Encoder(Architecture.preset(settings))


def load(
    path: str | os.PathLike[str],
    branch: str = "student",
    *,
    model: str | None = None,
    key: str | None = None,
) -> "AnyEncoder":
    """Load a checkpoint file, a folder with one model, `hf:OWNER/NAME` or `avg:FILE,FILE`.

    The module maps normalised (N, 3, H, W) images to (N, D) features: for a ViT, its class tokens
    after the final norm. A file with only one branch gives that one. `model` names the
    architecture and `key` the encoder's place in the file, as in `evaluate`. What is assumed goes
    to the `histopick` logger.

    >>> encoder = histopick.encoders.load(path="checkpoints/checkpoint0004.pth", branch="teacher")
    >>> len(encoder(torch.zeros(2, 3, 224, 224)))
    2
    """
    # Imported here, so that finding checkpoint files does not wait for torch.
    from histopick._utils.reporting import Reporter
    from histopick.encoders.discovery import find_one_checkpoint
    from histopick.encoders.opening import open_branch
    from histopick.schemas.readings import ReadOptions

    options = ReadOptions.checked({"model": model, "key": key})
    return open_branch(
        find_one_checkpoint(path, options=options), branch, options, Reporter()
    ).encoder()
