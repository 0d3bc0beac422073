"""What the layouts share: renaming tensors to timm's, and reading a ViT's shape from those."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from histopick.checkpoints.sidecars import Hints
from histopick.encoders.architecture import Architecture, ModelSpec, checked
from histopick.encoders.base import Tensors
from histopick.encoders.keys import UnreadLayoutError
from histopick.encoders.weights import lacking

_SHAPING = {"patch_embed.proj.weight": 4, "blocks.0.mlp.fc2.weight": 2}


@dataclass(frozen=True)
class Source:
    """One encoder of a checkpoint file."""

    tensors: Tensors  # without the prefix
    prefix: str  # as the file spells it
    pickled: bool
    config: Mapping[str, Any]  # the `config.json` and `preprocessor_config.json` beside the file


def renamed(tensors: Tensors, rules: Mapping[str, str]) -> Tensors:
    """Apply each regular expression and its replacement, in order, to every key."""
    result = {}
    for key, tensor in tensors.items():
        for pattern, replacement in rules.items():
            key = re.sub(pattern, replacement, key)
        result[key] = tensor
    return result


def fused(tensors: Tensors, parts: tuple[str, ...], whole: str) -> Tensors:
    """Stack layers that the writer keeps apart and timm keeps as one."""
    result = dict(tensors)
    for key in tensors:
        part = next((part for part in parts if f".{part}." in key), None)
        if part is None or key not in result:
            continue
        keys = [key.replace(f".{part}.", f".{other}.") for other in parts]
        if missing := [other for other in keys if other not in tensors]:
            raise UnreadLayoutError(f"it lacks the tensor {missing[0]}.")
        result[key.replace(f".{part}.", f".{whole}.")] = torch.cat([result.pop(k) for k in keys])
    return result


def hints_from(config: Mapping[str, Any], fields: Mapping[str, str]) -> Hints:
    return {ours: config[theirs] for theirs, ours in fields.items() if theirs in config}


def width_of(name: str, tensors: Tensors) -> int:
    _require(name, tensors, _SHAPING)
    return len(tensors["patch_embed.proj.weight"])


def depth_of(tensors: Tensors) -> int:
    return 1 + max(int(match[1]) for key in tensors if (match := re.match(r"blocks\.(\d+)\.", key)))


def infer_vit(name: str, tensors: Tensors, hints: Hints) -> tuple[Architecture, Tensors]:
    """Infer the architecture, and return it with the tensors as `ViT` takes them."""
    width = width_of(name, tensors)
    _require(name, tensors, {"pos_embed": 3, "blocks.0.mlp.fc1.weight": 2})
    mlp_width = len(tensors["blocks.0.mlp.fc1.weight"])
    gated = mlp_width == 2 * tensors["blocks.0.mlp.fc2.weight"].shape[1]
    registers = tensors["reg_token"].numel() // max(width, 1) if "reg_token" in tensors else 0
    if "class" in hints["pooling"] or "cls_token" in tensors:
        _require(name, tensors, {"cls_token": 3})
    tensors = _with_patch_positions_only(name, tensors, registers)
    shown = {
        "width": width,
        "depth": depth_of(tensors),
        "patch": tensors["patch_embed.proj.weight"].shape[2],
        "grid": math.isqrt(tensors["pos_embed"].shape[1]),
        "registers": registers,
        "class_token": "cls_token" in tensors,
        "mlp": "swiglu" if gated else "plain",
        "mlp_width": mlp_width,
        "experts": max((len(t) for key, t in tensors.items() if key.endswith(".slots")), default=0),
        "layer_scale": any(key.endswith(".gamma") for key in tensors),
        "pre_norm": "norm_pre.weight" in tensors,
        "qkv_bias": any(key.endswith(".qkv.bias") for key in tensors),
    }
    return checked(Architecture, shown | hints), tensors


def _require(name: str, tensors: Tensors, dimensions: dict[str, int]) -> None:
    if missing := [k for k, n in dimensions.items() if k not in tensors or tensors[k].ndim != n]:
        raise lacking(name, missing)


def _with_patch_positions_only(name: str, tensors: Tensors, registers: int) -> Tensors:
    """Add the positions of the class and register tokens, which are constant, to those tokens."""
    positions, classes = tensors["pos_embed"], int("cls_token" in tensors)

    def leaves_a_grid(prefix_rows: int) -> bool:
        rest = positions.shape[1] - prefix_rows
        return rest > 0 and math.isqrt(rest) ** 2 == rest

    prefix_rows = next(filter(leaves_a_grid, (0, classes, classes + registers)), None)
    if prefix_rows is None:
        if not classes and (leaves_a_grid(1) or leaves_a_grid(1 + registers)):
            raise lacking(name, ["cls_token"])
        rows = positions.shape[1]
        raise UnreadLayoutError(
            f"its pos_embed has {rows} rows, which is no square grid of patches."
        )
    result = tensors | {"pos_embed": positions[:, prefix_rows:]}
    if prefix_rows and classes:
        result["cls_token"] = tensors["cls_token"].float() + positions[:, :1]
    if prefix_rows > classes:
        result["reg_token"] = tensors["reg_token"].float() + positions[:, classes:prefix_rows]
    return result


@dataclass(frozen=True)
class Translation:
    tensors: Tensors  # under timm's names
    stated: Hints = field(default_factory=dict)
    usual: Hints = field(default_factory=dict)  # for this writer
    infer: Callable[[str, Tensors, Hints], tuple[Architecture | ModelSpec, Tensors]] = infer_vit
    notes: tuple[str, ...] = ()
