"""A checkpoint of what a training loop holds in memory."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from histopick.encoders.checkpoint import Checkpoint, checkpoint_of
from histopick.encoders.containers import container_of
from histopick.encoders.vit import Encoder
from histopick.encoders.weights import EncoderWeights
from histopick.errors import InputError
from histopick.schemas.settings import EncoderSettings


def snapshot(model: object) -> Checkpoint:
    """A state dict is read as its file would be. A module also tells what tensors do not show."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        model = model.module
    model = getattr(model, "_orig_mod", model)  # of `torch.compile`
    if not isinstance(model, nn.Module | Mapping):
        raise InputError(
            f"A checkpoint must be a path, a module or a state dict, not {type(model).__name__}."
        )
    try:
        if isinstance(model, Mapping):
            return checkpoint_of(container_of(model), {})
        container = container_of(model.state_dict())
        if isinstance(model, Encoder):
            return Checkpoint(
                {"model": EncoderWeights("model", model.architecture, container.tensors, {})}
            )
        found, stated = checkpoint_of(container, _config_of(model)), _settings_of(model)
        branches = found.branches.items()
        return Checkpoint(
            {n: replace(b, architecture=b.architecture_with(stated)) for n, b in branches}
        )
    except InputError as error:
        raise InputError(f"The logged {type(model).__name__}: {error}") from None


def _config_of(module: nn.Module) -> dict[str, Any]:
    """What its library would save beside it."""
    for part in module.modules():
        if hasattr(config := getattr(part, "config", None), "to_dict"):  # transformers
            return dict(config.to_dict())  # type: ignore[union-attr]
        if isinstance(pooling := getattr(part, "global_pool", None), str):  # timm
            return {
                "architecture": getattr(part, "pretrained_cfg", {}).get("architecture"),
                "global_pool": pooling,
            }
    return {}


def _settings_of(module: nn.Module) -> EncoderSettings:
    for name, block in module.named_modules():
        if "decoder" not in name and hasattr(block, "attn") and hasattr(block, "norm1"):
            heads, eps = getattr(block.attn, "num_heads", None), getattr(block.norm1, "eps", None)
            return EncoderSettings(heads=heads, norm_eps=eps)
    return EncoderSettings()
