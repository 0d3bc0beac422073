"""An encoder as its own library keeps one: safetensors, a config and a model card."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from torch import Tensor

from histopick._utils.files import write_together
from histopick.encoders.architecture import Architecture, ModelSpec
from histopick.encoders.base import Tensors
from histopick.encoders.building import library_of, saved_tensors
from histopick.encoders.features import Features
from histopick.encoders.vit import ViT
from histopick.encoders.weights import EncoderWeights
from histopick.encoders.wrapped import WrappedEncoder
from histopick.schemas.datasets import TILE_SIZE

CONFIG, PREPROCESSOR = "config.json", "preprocessor_config.json"
CARD, WEIGHTS = "README.md", "model.safetensors"
FILES = CONFIG, PREPROCESSOR, CARD, WEIGHTS
TIMM_EPS = 1e-6
_LOAD_IN_TIMM = [
    "import timm",
    "",
    # With `pretrained=True`, all but the newest timm and torch would unpickle the file.
    f'model = timm.create_model("local-dir:.", checkpoint_path="{WEIGHTS}").eval()',
]
_LOAD_HERE = [
    "import histopick",
    "",
    'model = histopick.encoders.load(".")',
    "features = model(images)",
]

Usage = tuple[str, list[str]]  # what it needs, and the code
_GLOBAL_POOL = {"class": "token", "mean": "avg", "mean_then_norm": "avg", "class_and_mean": ""}
_SIZES = {192: "tiny", 384: "small", 768: "base", 1024: "large", 1280: "huge", 1536: "giant"}


def export(
    weights: EncoderWeights | Features,
    folder: Path,
    provenance: str,
    prefix_positions: int | None = None,
) -> list[Path]:
    """Write the files, all or none. `provenance` is Markdown that says how they were chosen.

    `prefix_positions` is how many rows a ViT's position embedding had before those of the patches.
    """
    encoder, spec = weights.encoder(), weights.architecture
    if isinstance(encoder, ViT):
        own, (tensors, config) = encoder.architecture, as_timm_model(encoder, prefix_positions)
        configs, use = {CONFIG: config}, _instructions(_usage(own), TILE_SIZE, own)
    else:
        assert isinstance(spec, ModelSpec)
        assert isinstance(encoder, WrappedEncoder)
        tensors, configs = saved_tensors(spec, encoder.module), _configs_of(spec)
        use = _instructions(_usage_of(spec, encoder), spec.size, spec)
    copies = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}  # may be tied
    # The config marks the folder as ours, so it comes first. The weights make it a model.
    files = {
        **{name: json.dumps(config, indent=2).encode() for name, config in configs.items()},
        CARD: f"{provenance}\n## Use\n\n{use}".encode(),
        WEIGHTS: safetensors.torch.save(copies, {"format": "pt"}),
    }
    write_together(folder, files, replacing=FILES)
    return [folder / name for name in files]


def _instructions(usage: Usage, size: int, pixels: Architecture | ModelSpec) -> str:
    needs, lines, mean, std = usage[0], "\n".join(usage[1]), pixels.mean, pixels.std
    return (
        f"{needs} Run this in its folder. `images` are (N, 3, {size}, {size}) "
        f"in [0, 1], less the mean {mean} and over the SD {std}.\n\n```python\n{lines}\n```\n"
    )


def _configs_of(spec: ModelSpec) -> dict[str, dict[str, Any]]:
    ours = spec.model_dump(include={"pooling", "norm_eps"}, exclude_none=True)
    pixels = {"input_size": [3, spec.size, spec.size], "mean": spec.mean, "std": spec.std}
    if spec.kind == "factory":
        return {CONFIG: {"pretrained_cfg": pixels, "histopick": ours | {"model": spec.name}}}
    if spec.kind == "timm":
        model = {"architecture": spec.name, "num_classes": 0, "model_args": spec.arguments}
        return {CONFIG: model | {"pretrained_cfg": pixels | {"num_classes": 0}, "histopick": ours}}
    config = json.loads(library_of(spec)[1].to_json_string(use_diff=False))
    return {
        CONFIG: config | {"histopick": ours},
        PREPROCESSOR: {"image_mean": spec.mean, "image_std": spec.std},
    }


def _usage_of(spec: ModelSpec, encoder: WrappedEncoder) -> Usage:
    if spec.kind == "factory":
        module, _, function = spec.name.removeprefix("py:").partition(":")
        return f"It needs your module `{module}`.", [
            f"import {module}",
            "from safetensors.torch import load_file",
            "",
            f"model = {module}.{function}().eval()",
            f'model.load_state_dict(load_file("{WEIGHTS}"))',
            "features = model(images)",
        ]
    if spec.pooling or spec.norm_eps:
        return "It needs histopick, which sets its pooling and its norms as scored.", _LOAD_HERE
    if spec.kind == "timm":
        return "It needs timm.", [*_LOAD_IN_TIMM, "features = model(images)"]
    pooled = {"own": "pooler_output.flatten(1)", "class": "last_hidden_state[:, 0]"}
    output = pooled.get(encoder.pooling, "last_hidden_state.mean(1)")
    options = "".join(f", {name}={value}" for name, value in encoder.options.items())
    return "It needs transformers.", [
        "import transformers",
        "",
        'model = transformers.AutoModel.from_pretrained(".").eval()',
        f"features = model(images{options}).{output}",
    ]


def _usage(a: Architecture) -> Usage:
    if a.experts:
        lacking = f"its Soft-MoE blocks of {a.experts} experts"
        return f"It needs histopick, since timm lacks {lacking}.", _LOAD_HERE
    lines = [*_LOAD_IN_TIMM]
    if a.norm_eps != TIMM_EPS:
        lines += [
            "for layer in model.modules():  # timm's config has no place for this",
            '    if hasattr(layer, "eps"):',
            f"        layer.eps = {a.norm_eps}",
        ]
    lines.append("features = model(images)")
    if a.pooling == "class_and_mean":
        patches = f"features[:, {1 + a.registers}:].mean(1)"
        lines += [f"features = torch.cat([features[:, 0], {patches}], dim=1)"]
        lines.insert(1, "import torch")
    return "It needs timm 1.0.16 or later.", lines


def as_timm_model(encoder: ViT, prefix_positions: int | None) -> tuple[Tensors, dict[str, Any]]:
    """Give its state dict and its config. See `export` for `prefix_positions`."""
    architecture, tensors = encoder.architecture, encoder.state_dict()
    grid = _grid_for_timm(encoder)
    prefix = encoder.num_prefix_tokens
    if prefix_positions is None:
        prefix_positions = int(architecture.class_token)
    # timm has positions for all of these tokens or for none. Theirs are already added to them.
    rows = prefix if prefix_positions == prefix else 0
    tensors["pos_embed"] = F.pad(grid.flatten(2).mT, (0, 0, rows, 0))
    if architecture.pooling == "mean_then_norm":
        tensors = {f"fc_{k}" if k.startswith("norm.") else k: t for k, t in tensors.items()}
    return tensors, _config(architecture, grid.shape[-1], has_prefix_positions=rows == prefix)


def _grid_for_timm(encoder: ViT) -> Tensor:
    """Give (1, D, side, side) positions, from which timm gets those that a tile was scored with.

    Other libraries resize the grid in other ways than timm, so it gets the least change that
    makes up for that. If no change can, as when it is enlarged, it is given at a tile's size.
    """
    own_side, side = encoder.architecture.grid, TILE_SIZE // encoder.architecture.patch
    own, wanted = (encoder.positions(n, n).detach() for n in (own_side, side))
    is_as_timms = own_side == side or encoder.architecture.position_resize == "antialias"
    if TILE_SIZE % encoder.architecture.patch or (own_side < side and not is_as_timms):
        return wanted
    if is_as_timms:
        return own
    identity = torch.eye(own_side)[None, None]
    resize = F.interpolate(identity, (side, own_side), mode="bicubic", antialias=True)[0, 0]
    inverse: Tensor = torch.linalg.pinv(resize)
    return own + inverse @ (wanted - resize @ own @ resize.T) @ inverse.T


def _config(a: Architecture, grid: int, *, has_prefix_positions: bool) -> dict[str, Any]:
    is_resized = grid != TILE_SIZE // a.patch
    arguments = {
        "img_size": grid * a.patch if is_resized else TILE_SIZE,
        "dynamic_img_size": is_resized,
        "patch_size": a.patch,
        "embed_dim": a.width,
        "depth": a.depth,
        "num_heads": a.heads,
        "mlp_ratio": (a.mlp_width + 0.5) / a.width,  # timm truncates the product
        "act_layer": "silu" if a.mlp == "swiglu" else a.activation,
        "qkv_bias": a.qkv_bias,
        "init_values": 1e-5 if a.layer_scale else 0,
        "class_token": a.class_token,
        "reg_tokens": a.registers,
        "no_embed_class": not has_prefix_positions,
        "pre_norm": a.pre_norm,
        "global_pool": _GLOBAL_POOL[a.pooling],
        "fc_norm": a.pooling == "mean_then_norm",
    }
    pixels = {
        "input_size": [3, TILE_SIZE, TILE_SIZE],
        "interpolation": "bicubic",
        "crop_pct": a.crop,
    }
    return {
        "architecture": _name(a, grid, has_prefix_positions),
        "num_classes": 0,
        "model_args": arguments,
        "pretrained_cfg": {**pixels, "mean": a.mean, "std": a.std, "num_classes": 0},
        "histopick": {"norm_eps": a.norm_eps, "experts": a.experts},
    }


def _name(a: Architecture, grid: int, has_prefix_positions: bool) -> str:
    """Find the nearest of timm's architectures. The config's arguments settle the rest."""
    if a.mlp == "swiglu":  # JSON cannot name a class, so it comes from an architecture that has it
        return f"vit_giant_patch14{'_reg4' if a.registers else ''}_dinov2"
    size = _SIZES[min(_SIZES, key=lambda width: abs(width - a.width))]
    stem, names = f"{size}_patch{a.patch}", []
    if a.layer_scale and size != "giant":  # which has SwiGLU
        names.append(f"vit_{stem}{'_reg4' if a.registers else ''}_dinov2")
    if a.layer_scale and not (has_prefix_positions or a.registers):
        names.append(f"deit3_{stem}_{grid * a.patch}")
    names += [f"vit_{stem}_{grid * a.patch}", f"vit_{stem}_224"]
    names += [f"vit_{size}_patch{patch}_224" for patch in (16, 14)]
    return next(filter(timm.is_model, names))
