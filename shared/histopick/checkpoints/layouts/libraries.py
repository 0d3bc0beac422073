"""The ViTs of timm, transformers and OpenMMLab, as those libraries name the tensors."""

import re
from collections.abc import Mapping
from typing import Any

import timm
import torch
from timm.layers.create_act import get_act_layer
from timm.models.vision_transformer import VisionTransformer

from histopick.checkpoints.layouts.base import Source, Translation, fused, hints_from, renamed
from histopick.checkpoints.sidecars import Hints
from histopick.encoders.base import Tensors

# With no pooling, timm gives every token. Virchow's makers join the class token and the mean.
_POOLING = {"token": "class", "avg": "mean", "": "class_and_mean"}
_TRANSFORMERS_RULES = {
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
_SYNONYMS = {
    ".attention.attention.query.": ".attention.q_proj.",
    ".attention.attention.key.": ".attention.k_proj.",
    ".attention.attention.value.": ".attention.v_proj.",
    ".attention.output.dense.": ".attention.o_proj.",
    ".intermediate.dense.": ".mlp.fc1.",
    ".output.dense.": ".mlp.fc2.",
}
_TRANSFORMERS_CONFIG_FIELDS = {
    "num_attention_heads": "heads",
    "num_hidden_layers": "depth",
    "layer_norm_eps": "norm_eps",
    "hidden_act": "activation",
    "image_mean": "mean",
    "image_std": "std",
}
_OPENMMLAB_RULES = {
    r"^patch_embed\.projection\.": "patch_embed.proj.",
    r"^layers\.": "blocks.",
    r"^ln1\.": "norm.",
    r"^pre_norm\.": "norm_pre.",
    r"\.ln(\d)\.": r".norm\1.",
    r"\.ffn\.layers\.0\.0\.": ".mlp.fc1.",
    r"\.ffn\.layers\.1\.": ".mlp.fc2.",
    r"\.attn\.gamma1\.weight$": ".ls1.gamma",
    r"\.ffn\.gamma2\.weight$": ".ls2.gamma",
}


def from_timm(source: Source) -> Translation:
    """Translate timm's `VisionTransformer`, which most training loops and foundation models use."""
    hints = stated_by_timm(source.config, source.tensors)
    if "fc_norm.weight" in source.tensors and hints.get("pooling") != "class":
        hints["pooling"] = "mean_then_norm"
    tensors = renamed(source.tensors, {r"^fc_norm\.": "norm."})
    return Translation(fused(tensors, ("fc1_g", "fc1_x"), "fc1"), hints)


def stated_by_timm(config: Mapping[str, Any], tensors: Tensors) -> Hints:
    arguments = config.get("model_args", {})
    hints = _of_architecture(str(config.get("architecture")), tensors)
    hints |= hints_from(config.get("pretrained_cfg", {}), {"mean": "mean", "std": "std"})
    hints |= hints_from(arguments, {"num_heads": "heads", "act_layer": "activation"})
    hints |= hints_from(config.get("histopick", {}), {"norm_eps": "norm_eps"})  # our exports
    if (pooling := arguments.get("global_pool", config.get("global_pool"))) is not None:
        hints["pooling"] = _POOLING.get(pooling, pooling)
    return hints


def _of_architecture(name: str, tensors: Tensors) -> Hints:
    """Return what timm's own definition of that name says, if the tensors are of its width."""
    if name not in timm.list_models(module=["vision_transformer", "deit"]):
        return {}
    with torch.device("meta"):
        model = timm.create_model(name)
    places = tensors.get("pos_embed")
    if (
        type(model) is not VisionTransformer
        or places is None
        or places.shape[-1] != model.embed_dim
    ):
        return {}
    block = model.get_submodule("blocks.0")
    hints = {
        "heads": block.get_submodule("attn").num_heads,
        "norm_eps": block.get_submodule("norm1").eps,
        "activation": "gelu",
    }
    for activation in ("quick_gelu", "gelu_tanh"):
        if type(block.get_submodule("mlp.act")) is get_act_layer(activation):
            return hints | {"activation": activation}
    return hints


def plain_name(key: str) -> str:
    """Give one name to a tensor, whether transformers 4 or 5 named it, live or saved."""
    key = re.sub(r"(?<![^.])(encoder\.layer|(model\.)?layers?)\.(?=\d)", "blocks.", key)
    for old, new in _SYNONYMS.items():
        key = key.replace(old, new)
    return key


def is_transformers(source: Source) -> bool:
    return any(key.startswith("embeddings.") for key in source.tensors)


def from_transformers(source: Source) -> Translation:
    """Translate Hugging Face's `ViTModel`, `Dinov2Model` and `Dinov2WithRegistersModel`."""
    tensors = fused(source.tensors, ("query", "key", "value"), "qkv")
    # transformers 5 saves the old names, but a training loop's `state_dict()` has these.
    tensors = fused(tensors, ("q_proj", "k_proj", "v_proj"), "qkv")
    tensors = fused(tensors, ("gate_proj", "up_proj"), "fc1")
    tensors = renamed(tensors, _TRANSFORMERS_RULES)
    usual = {
        "norm_eps": 1e-6 if "blocks.0.ls1.gamma" in tensors else 1e-12,  # Dinov2Config, ViTConfig
        "position_resize": "antialias" if "reg_token" in tensors else "plain",
    }
    hints = stated_by_transformers(source.config, tensors)
    # Its class settles the rest.
    return Translation(tensors, usual | hints if "model_type" in source.config else hints, usual)


def stated_by_transformers(config: Mapping[str, Any], tensors: Tensors) -> Hints:
    hints = hints_from(config, _TRANSFORMERS_CONFIG_FIELDS)
    if config.get("do_normalize") is False:
        hints |= {"mean": (0, 0, 0), "std": (1, 1, 1)}
    if hints.get("activation") in ("gelu_new", "gelu_pytorch_tanh"):
        hints["activation"] = "gelu_tanh"
    if "model_type" in config:
        hints["pooling"] = "class" if "cls_token" in tensors else "mean"
    return hints


def is_openmmlab(source: Source) -> bool:
    return "patch_embed.projection.weight" in source.tensors


def from_openmmlab(source: Source) -> Translation:
    """Translate the `VisionTransformer` of OpenMMLab's mmpretrain and mmselfsup."""
    return Translation(
        renamed(source.tensors, _OPENMMLAB_RULES), usual={"position_resize": "plain"}
    )
