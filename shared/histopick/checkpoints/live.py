"""Make a checkpoint of what a training loop holds, with what its model and data show."""

import inspect
import json
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn

from histopick.checkpoints.adapters import merged
from histopick.checkpoints.checkpoint import Checkpoint, checkpoint_in
from histopick.checkpoints.containers import Container
from histopick.checkpoints.evidence import examined
from histopick.checkpoints.sidecars import SidecarConfig
from histopick.encoders.architecture import Architecture
from histopick.encoders.features import Features
from histopick.encoders.keys import UnnamedModelError, unwrapped
from histopick.encoders.vit import ViT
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

_HEADS = ("num_heads", "num_attention_heads", "n_heads", "heads")
_ACTIVATIONS = {
    **dict.fromkeys(("GELU", "GELUActivation"), "gelu"),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation", "PytorchGELUTanh"), "gelu_tanh"),
    **dict.fromkeys(("QuickGELU", "QuickGELUActivation"), "quick_gelu"),
    **dict.fromkeys(("SiLU", "SiLUActivation"), "silu"),
    "ReLU": "relu",
}
# Of the search for a `Normalize`, since a dataset may hold millions of objects.
MOST_OBJECTS, MOST_MEMBERS = 20_000, 50


def settings_of(model: nn.Module, place: str) -> dict[str, Any]:
    """Read the [encoder] settings off the first block of the ViT whose keys begin with `place`."""
    parts = {unwrapped(f"{name}."): part for name, part in model.named_modules() if name}
    owner = max((name for name in parts if f".{place}".endswith(f".{name}")), key=len, default="")
    for name, block in parts.items():
        if name.startswith(owner) and "decoder" not in name.removeprefix(owner):
            attention = getattr(block, "attn", None) or getattr(block, "attention", None)
            norm = next((p for p in block.children() if isinstance(p, nn.LayerNorm)), None)
            if isinstance(attention, nn.Module) and norm and (heads := _heads_of(attention)):
                return {"heads": heads, "norm_eps": norm.eps} | _activation_of(block)
    return {}


def pixel_statistics_in(*sources: object) -> dict[str, Any]:
    """Find the mean and SD of the `Normalize` in some loaders or modules, if they agree on one."""
    found = {pair for each in _reachable(sources) if (pair := _statistics_of(each))}
    return dict(zip(("mean", "std"), found.pop(), strict=True)) if len(found) == 1 else {}


def _heads_of(attention: nn.Module) -> int | None:
    holders = [h for part in attention.modules() for h in (part, getattr(part, "config", None))]
    counts = (getattr(holder, name, None) for holder in holders for name in _HEADS)
    return next((count for count in counts if isinstance(count, int)), None)


def _activation_of(block: nn.Module) -> dict[str, str]:
    for part in block.modules():
        name = "GELUTanh" if getattr(part, "approximate", None) == "tanh" else type(part).__name__
        if name in _ACTIVATIONS:
            return {"activation": _ACTIVATIONS[name]}
    return {}


def _statistics_of(transform: Any) -> tuple[tuple[float, ...], ...] | None:
    """Take those of torchvision's, albumentations' or kornia's, or of an image processor."""
    kinds = [kind.__name__ for kind in type(transform).__mro__]
    if "Normalize" in kinds:
        pair = getattr(transform, "mean", None), getattr(transform, "std", None)
    elif "BaseImageProcessor" in kinds and getattr(transform, "do_normalize", False):
        pair = transform.image_mean, transform.image_std
    else:
        return None
    try:
        mean, std = (torch.as_tensor(each).flatten().expand(3).double().cpu() for each in pair)
    except (RuntimeError, TypeError, ValueError):
        return None
    if mean.min() < 0 or std.min() <= 0:  # one that undoes the normalisation, to show pictures
        return None
    scale = 255 if std.min() > 2 else 1  # some count in grey levels
    return tuple(tuple(round(v / scale, 6) for v in each.tolist()) for each in (mean, std))


def _reachable(sources: tuple[object, ...]) -> Iterator[object]:
    waiting, seen = deque(sources), dict[int, object]()
    while waiting and len(seen) < MOST_OBJECTS:
        if id(each := waiting.popleft()) not in seen:
            seen[id(each)] = each
            yield each
            waiting += _members_of(each)


def _members_of(holder: object) -> Iterator[object]:
    if isinstance(holder, list | tuple):
        yield from holder[:MOST_MEMBERS]
    elif isinstance(holder, dict):
        yield from islice(holder.values(), MOST_MEMBERS)
    elif isinstance(holder, partial):
        yield from (holder.func, holder.args, holder.keywords)
    elif inspect.ismethod(holder):
        yield from (holder.__self__, holder.__func__)
    elif inspect.isfunction(holder):  # such as a `collate_fn`, which uses a transform from outside
        try:
            used = inspect.getclosurevars(holder)
        except ValueError:  # one of its variables is not set yet
            return
        yield from (*used.nonlocals.values(), *used.globals.values())
    elif not (inspect.ismodule(holder) or isinstance(holder, type | torch.Tensor)):
        yield from getattr(holder, "__dict__", {}).values()


def snapshot(model: object, options: ReadOptions) -> Checkpoint:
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
            return examined(
                checkpoint_in(merged(Container.of(model), {}), SidecarConfig(), options)
            )
        if isinstance(model, ViT):
            tensors = {key: tensor.cpu() for key, tensor in model.state_dict().items()}
            return Checkpoint.of(EncoderWeights("model", model.architecture, tensors, {}))
        beside = SidecarConfig(_config_of(model))
        state = merged(Container.of(model.state_dict()), adapter_config_of(model))
        found = checkpoint_in(state, beside, options)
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
        names_flags = isinstance(error, UnnamedModelError)
        remedy = " Here, those are set_suite's `model` and `key`." if names_flags else ""
        raise InputError(f"The logged {type(model).__name__}: {error}{remedy}") from None


def adapter_config_of(module: nn.Module) -> dict[str, Any]:
    """Return the settings of the adapter that peft has put into a module, if it has."""
    configs = (getattr(part, "peft_config", None) for part in module.modules())
    own: Mapping[str, object] = next(filter(None, configs), {})
    return vars(next(iter(own.values()))) if own else {}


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
