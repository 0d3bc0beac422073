"""The ViTs of DINO, DINOv2 and DINOv3, as their trainers and releases name the tensors."""

from functools import partial

import torch

from histopick.checkpoints.layouts.base import (
    Source,
    Translation,
    depth_of,
    fused,
    hints_from,
    renamed,
    width_of,
)
from histopick.checkpoints.sidecars import Hints
from histopick.encoders.architecture import ModelSpec, checked
from histopick.encoders.base import Tensors
from histopick.encoders.keys import UnreadLayoutError
from histopick.encoders.weights import require_blocks

_ONLY_IN_TIMM = {"reg_token", "fc_norm.weight", "blocks.0.ls1.gamma", "blocks.0.mlp.fc1_g.weight"}
_DINOV2_RULES = {
    r"^blocks\.\d+\.(\d+)\.": r"blocks.\1.",  # the index within a chunk is already global
    r"^register_tokens$": "reg_token",
    r"\.mlp\.w12\.": ".mlp.fc1.",
    r"\.mlp\.w3\.": ".mlp.fc2.",
}
PERIODS = "rope_embed.periods"  # its values tell the architecture, so it is read with the outline
BASE, NORM_EPS = 100.0, 1e-5  # of the released models
_DINOV3_RULES = {
    r"^embeddings\.patch_embeddings\.": "patch_embed.proj.",
    r"^(storage_tokens|embeddings\.register_tokens)$": "reg_token",
    r"^embeddings\.": "",
    r"^(model\.)?layer\.": "blocks.",
    r"\.attention\.": ".attn.",
    r"\.o_proj\.": ".proj.",
    r"\.(?:ls|layer_scale)(\d)\.(gamma|lambda1)$": r".gamma_\1",
    r"\.mlp\.(w1|gate_proj)\.": ".mlp.fc1_g.",
    r"\.mlp\.w2\.": ".mlp.fc1_x.",
    r"\.mlp\.(w3|down_proj)\.": ".mlp.fc2.",
    r"\.([qv])_bias$": r".\1_proj.bias",
}
_DINOV3_CONFIG_FIELDS = {"num_attention_heads": "heads", "layer_norm_eps": "norm_eps"}


def is_dino(source: Source) -> bool:
    # The keys are timm's, so only the place where they lie tells the two apart.
    release = source.pickled and not source.prefix and "head.weight" not in source.tensors
    training = source.prefix.endswith("backbone.")
    from_timm = bool(_ONLY_IN_TIMM & source.tensors.keys()) or "cls_token" not in source.tensors
    return (release or training) and not from_timm and "architecture" not in source.config


def from_dino(source: Source) -> Translation:
    """Translate DINO's trainer and releases, and lightly's examples, which use DINO's model."""
    return Translation(source.tensors, usual={"position_resize": "offset"})


def is_dinov2(source: Source) -> bool:
    mask_token = source.tensors.get("mask_token")
    return "register_tokens" in source.tensors or (mask_token is not None and mask_token.ndim == 2)


def from_dinov2(source: Source) -> Translation:
    """Translate DINOv2's teacher checkpoints and releases."""
    resize = "antialias" if "register_tokens" in source.tensors else "offset"
    return Translation(renamed(source.tensors, _DINOV2_RULES), usual={"position_resize": resize})


def is_dinov3(source: Source) -> bool:
    keys = source.tensors.keys()
    own = {PERIODS, "storage_tokens", "embeddings.patch_embeddings.weight"}
    return "pos_embed" not in keys and bool(own & keys or _is_timms(source))


def from_dinov3(source: Source) -> Translation:
    """Translate DINOv3's ViT as its trainer, timm and transformers save it."""
    gated = any(".gate_proj." in key for key in source.tensors)
    tensors = renamed(
        source.tensors, _DINOV3_RULES | {r"\.up_proj\.": ".fc1_x." if gated else ".fc1."}
    )
    tensors = {k: t for k, t in tensors.items() if t.numel() and not k.startswith("local_cls_norm")}
    for key in [*tensors]:
        if key.endswith(".bias_mask"):  # it holds the keys' bias at zero
            tensors[key[:-5]] = tensors[key[:-5]] * tensors.pop(key)
        elif key.endswith(".q_proj.bias"):
            tensors.setdefault(key.replace(".q_", ".k_"), torch.zeros_like(tensors[key]))
    tensors = fused(tensors, ("q_proj", "k_proj", "v_proj"), "qkv")
    stated, base = hints_from(source.config, _DINOV3_CONFIG_FIELDS), source.config.get("rope_theta")
    if (periods := tensors.pop(PERIODS, None)) is not None:
        stated["heads"] = width_of("model", tensors) // (4 * len(periods))
        base = _base_of(periods.double())
    notes = () if base else (f"It is taken as DINOv3, with rotary positions of base {BASE:g}.",)
    usual = {"norm_eps": NORM_EPS, "pooling": "mean" if _is_timms(source) else "class"}
    return Translation(tensors, stated, usual, partial(_infer, float(base or BASE)), notes)


def _is_timms(source: Source) -> bool:
    return {"cls_token", "reg_token", "blocks.0.gamma_1"} <= source.tensors.keys()


def _base_of(periods: torch.Tensor) -> float:
    """Recover the periods' base, to two digits, since the trainer keeps them in bfloat16."""
    powers = torch.arange(len(periods)) / len(periods)
    base = float(f"{periods[-1] ** (1 / powers[-1]):.2g}")
    if not torch.allclose(periods, base ** powers.double(), rtol=0.005):
        raise UnreadLayoutError("its rotary periods are not the powers of one base.")
    return base


def _infer(base: float, name: str, tensors: Tensors, hints: Hints) -> tuple[ModelSpec, Tensors]:
    width, depth = width_of(name, tensors), depth_of(tensors)
    require_blocks(name, tensors, depth)
    arguments = {
        "embed_dim": width,
        "depth": depth,
        "num_heads": hints["heads"],
        "patch_size": tensors["patch_embed.proj.weight"].shape[2],
        "mlp_ratio": (tensors["blocks.0.mlp.fc2.weight"].shape[1] + 0.5) / width,  # timm truncates
        "swiglu_mlp": "blocks.0.mlp.fc1_g.weight" in tensors,
        "swiglu_align_to": 1,
        "attn_type": "rope",
        "qkv_bias": any(key.endswith(".qkv.bias") for key in tensors),
        "num_reg_tokens": tensors["reg_token"].shape[1] if "reg_token" in tensors else 0,
        "rope_temperature": base,
        "global_pool": "token" if hints["pooling"] == "class" else "avg",
    }
    fields: Hints = {"kind": "timm", "name": "vit_small_patch16_dinov3", "arguments": arguments}
    fields |= {"norm_eps": None if hints["norm_eps"] == NORM_EPS else hints["norm_eps"]}
    return checked(ModelSpec, fields | {"mean": hints["mean"], "std": hints["std"]}), tensors
