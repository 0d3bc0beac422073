"""A checkpoint of what a training loop holds in memory."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from histopick.encoders.checkpoint import Checkpoint, checkpoint_of
from histopick.encoders.containers import container_of
from histopick.encoders.live import LiveEncoder, in_eval_mode
from histopick.encoders.vit import Encoder
from histopick.encoders.weights import EncoderWeights
from histopick.errors import InputError
from histopick.schemas.datasets import TILE_SIZE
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
        branches = {
            n: replace(b, architecture=b.architecture_with(stated))
            for n, b in found.branches.items()
        }
        _require_alike(model, branches.values())
        return Checkpoint(branches)
    except InputError as error:
        raise InputError(f"The logged {type(model).__name__}: {error}") from None


def _config_of(module: nn.Module) -> dict[str, Any]:
    """What its library would save beside it."""
    for part in module.modules():
        if hasattr(config := getattr(part, "config", None), "to_dict"):  # transformers
            return dict(config.to_dict())  # type: ignore[union-attr]
        if isinstance(pooling := getattr(part, "global_pool", None), str):  # timm
            stated = getattr(part, "pretrained_cfg", {})
            return {
                "architecture": stated.get("architecture"),
                "global_pool": pooling,
                "pretrained_cfg": stated,
            }
    return {}


def _settings_of(module: nn.Module) -> EncoderSettings:
    for name, block in module.named_modules():
        if "decoder" not in name and hasattr(block, "attn") and hasattr(block, "norm1"):
            heads, eps = getattr(block.attn, "num_heads", None), getattr(block.norm1, "eps", None)
            return EncoderSettings(heads=heads, norm_eps=eps)
    return EncoderSettings()


def _require_alike(module: nn.Module, stored: Iterable[EncoderWeights]) -> None:
    """timm has many variants with the same tensors, so try one image on both."""
    vit = next((part for part in module.modules() if isinstance(part, VisionTransformer)), None)
    if vit is None or not vit.global_pool:
        return
    live, random = LiveEncoder(vit, EncoderSettings()), torch.Generator().manual_seed(0)
    image = torch.randn(1, 3, *vit.patch_embed.img_size or (TILE_SIZE, TILE_SIZE), generator=random)
    with torch.no_grad(), in_eval_mode(vit):
        wanted = live(image.to(live.device, live.dtype)).float().cpu()
        error = min(
            (weights.encoder()(image) - wanted).norm() / wanted.norm() for weights in stored
        )
    is_exact = live.dtype == torch.float32 and not torch.is_autocast_enabled(live.device.type)
    if error > (0.005 if is_exact else 0.1):
        raise InputError(
            "its stored form would give other features, so its activation, "
            "blocks or pooling are not "
            "a plain ViT's. Log its state dict, with those under [encoder] in the run's config."
        )
