"""A checkpoint of what a training loop holds in memory."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from histopick.encoders.architecture import Architecture
from histopick.encoders.checkpoint import Checkpoint, checkpoint_in
from histopick.encoders.containers import Container
from histopick.encoders.evidence import examined
from histopick.encoders.features import Features
from histopick.encoders.live import settings_of
from histopick.encoders.sidecars import SidecarConfig
from histopick.encoders.vit import Encoder
from histopick.encoders.weights import EncoderWeights
from histopick.encoders.wrapped import (
    WrappedEncoder,
    guessed_pixels,
    in_eval_mode,
    without_wrappers,
)
from histopick.errors import InputError
from histopick.schemas.datasets import TILE_SIZE
from histopick.schemas.readings import ReadOptions
from histopick.schemas.settings import EncoderSettings


def snapshot(model: object, options: ReadOptions, version: int) -> Checkpoint:
    """Make a checkpoint from memory.

    A state dict is read as its file would be. A module also tells what tensors do not show.
    """
    model = without_wrappers(model) if isinstance(model, nn.Module) else model
    if not isinstance(model, nn.Module | Mapping):
        raise InputError(
            f"A checkpoint must be a path, a module or a state dict, not {type(model).__name__}."
        )
    try:
        if isinstance(model, Mapping):
            return examined(checkpoint_in(Container.of(model), SidecarConfig(), options, version))
        if isinstance(model, Encoder):
            tensors = {key: tensor.cpu() for key, tensor in model.state_dict().items()}
            return Checkpoint.of(EncoderWeights("model", model.architecture, tensors, {}))
        beside = SidecarConfig(_config_of(model))
        found = checkpoint_in(Container.of(model.state_dict()), beside, options, version)
        shown = {name: settings_of(model, b.place) for name, b in found.branches.items()}
        branches = [_with(shown[name], branch.load()) for name, branch in found.branches.items()]
        _require_alike(model, branches)
        assumed = {
            name: value
            for name, value in found.reading.assumed.items()
            if not all(name in own for own in shown.values())
        }
        assumed |= guessed_pixels(model).model_dump(mode="json", exclude_none=True)
        reading = found.reading.model_copy(update={"assumed": assumed})
        return examined(replace(Checkpoint.of(*branches), reading=reading))
    except InputError as error:
        names_flags = "--model" in str(error)
        remedy = " Here, those are set_suite's `model` and `key`." if names_flags else ""
        raise InputError(f"The logged {type(model).__name__}: {error}{remedy}") from None


def _library_model(module: nn.Module) -> Any:
    """Find the module's first part that is timm's or transformers'."""
    for part in module.modules():
        if hasattr(part, "forward_head") or hasattr(getattr(part, "config", None), "to_dict"):
            return getattr(part, "base_model", part)
    return None


def _config_of(module: nn.Module) -> dict[str, Any]:
    """Return what its library would save beside it."""
    if hasattr(part := _library_model(module), "config"):
        return dict(json.loads(part.config.to_json_string(use_diff=False)))
    stated, pooling = getattr(part, "pretrained_cfg", {}), getattr(part, "global_pool", None)
    stated = {name: value for name, value in stated.items() if name not in ("mean", "std")}
    stated |= guessed_pixels(module).model_dump(exclude_none=True)
    config = {"architecture": stated.get("architecture"), "pretrained_cfg": stated} if part else {}
    return config | ({"global_pool": pooling} if isinstance(pooling, str) else {})


def _with(shown: dict[str, Any], weights: EncoderWeights | Features) -> EncoderWeights | Features:
    if not isinstance(architecture := weights.architecture, Architecture):
        return weights
    if architecture.mlp == "swiglu":  # whose activation is fixed
        shown = shown | {"activation": None}
    return weights.overridden(EncoderSettings.checked(shown))


def _require_alike(module: nn.Module, stored: Iterable[EncoderWeights | Features]) -> None:
    """Try one image on both models, since timm has many variants with the same tensors."""
    part = _library_model(module)
    if not hasattr(part, "forward_head") or getattr(part, "global_pool", None) == "":
        return
    live, random = WrappedEncoder(part), torch.Generator().manual_seed(0)
    size = getattr(getattr(part, "patch_embed", None), "img_size", None) or (TILE_SIZE, TILE_SIZE)
    image = torch.randn(1, 3, *size, generator=random)
    with torch.no_grad(), in_eval_mode(part), torch.random.fork_rng(devices=[]):
        wanted = live(image.to(live.like)).float().cpu()
        encoders = (weights.encoder() for weights in stored)
        given = (WrappedEncoder(getattr(e, "module", e))(image) for e in encoders)
        errors = [(g - wanted).norm() / wanted.norm() for g in given if g.shape == wanted.shape]
    like = live.like
    is_exact = like.dtype == torch.float32 and not torch.is_autocast_enabled(like.device.type)
    if not errors or min(errors) > (0.005 if is_exact else 0.1):
        raise InputError(
            "its stored form would give other features, so its activation, blocks or pooling are "
            'not the usual ones. Name a function that builds it: set_suite(model="py:MODULE:NAME").'
        )
