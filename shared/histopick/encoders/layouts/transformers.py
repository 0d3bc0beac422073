"""Hugging Face's `ViTModel`, `Dinov2Model` and `Dinov2WithRegistersModel`."""

from collections.abc import Mapping
from typing import Any

from histopick.encoders.containers import Tensors
from histopick.encoders.layouts.base import Source, Translation, fused, hints_from, renamed
from histopick.encoders.sidecars import Hints

_RULES = {
    r"^embeddings\.patch_embeddings\.projection\.": "patch_embed.proj.",
    r"^embeddings\.position_embeddings$": "pos_embed",
    r"^embeddings\.register_tokens$": "reg_token",
    r"^embeddings\.": "",
    r"^layernorm\.": "norm.",
    r"^(encoder\.layer|layers)\.": "blocks.",
    r"\.attention\.attention\.": ".attn.",
    r"\.attention\.(output\.dense|o_proj)\.": ".attn.proj.",
    r"\.attention\.qkv\.": ".attn.qkv.",
    r"\.layernorm_before\.": ".norm1.",
    r"\.layernorm_after\.": ".norm2.",
    r"\.(intermediate\.dense|mlp\.weights_in)\.": ".mlp.fc1.",
    r"\.(output\.dense|mlp\.weights_out|mlp\.down_proj)\.": ".mlp.fc2.",
    r"\.layer_scale(\d)\.lambda1$": r".ls\1.gamma",
}
_CONFIG_FIELDS = {
    "num_attention_heads": "heads",
    "num_hidden_layers": "depth",
    "layer_norm_eps": "norm_eps",
    "hidden_act": "activation",
    "image_mean": "mean",
    "image_std": "std",
}


def recognises(source: Source) -> bool:
    return any(key.startswith("embeddings.") for key in source.tensors)


def translate(source: Source) -> Translation:
    tensors = fused(source.tensors, ("query", "key", "value"), "qkv")
    # transformers 5 saves the old names, but a training loop's `state_dict()` has these.
    tensors = fused(tensors, ("q_proj", "k_proj", "v_proj"), "qkv")
    tensors = fused(tensors, ("gate_proj", "up_proj"), "fc1")
    tensors = renamed(tensors, _RULES)
    usual = {
        "norm_eps": 1e-6 if "blocks.0.ls1.gamma" in tensors else 1e-12,  # Dinov2Config, ViTConfig
        "position_resize": "antialias" if "reg_token" in tensors else "plain",
    }
    hints = stated_in(source.config, tensors)
    # Its class settles the rest.
    return Translation(tensors, usual | hints if "model_type" in source.config else hints, usual)


def stated_in(config: Mapping[str, Any], tensors: Tensors) -> Hints:
    hints = hints_from(config, _CONFIG_FIELDS)
    if hints.get("activation") in ("gelu_new", "gelu_pytorch_tanh"):
        hints["activation"] = "gelu_tanh"
    if "model_type" in config:
        hints["pooling"] = "class" if "cls_token" in tensors else "mean"
    return hints
