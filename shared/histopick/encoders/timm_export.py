"""Our ViT as timm's, with the tensors and shapes of the architecture that it came from."""

from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor

from histopick.encoders.architecture import Architecture
from histopick.encoders.containers import Tensors
from histopick.encoders.vit import Encoder
from histopick.schemas.datasets import TILE_SIZE

_GLOBAL_POOL = {"class": "token", "mean": "avg", "mean_then_norm": "avg", "class_and_mean": ""}
_SIZES = {192: "tiny", 384: "small", 768: "base", 1024: "large", 1280: "huge", 1536: "giant"}


def as_timm_model(encoder: Encoder, prefix_positions: int | None) -> tuple[Tensors, dict[str, Any]]:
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


def _grid_for_timm(encoder: Encoder) -> Tensor:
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
    pixels = {"input_size": [3, TILE_SIZE, TILE_SIZE], "interpolation": "bicubic", "crop_pct": 1.0}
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
