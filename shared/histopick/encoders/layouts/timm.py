"""timm's `VisionTransformer`, which most home-made training loops and foundation models use."""

from collections.abc import Mapping
from typing import Any

import timm
import torch
from timm.layers.create_act import get_act_layer
from timm.models.vision_transformer import VisionTransformer

from histopick.encoders.containers import Tensors
from histopick.encoders.layouts.base import Source, Translation, fused, hints_from, renamed
from histopick.encoders.sidecars import Hints

# With no pooling, timm gives every token. Virchow's makers join the class token and the mean.
_POOLING = {"token": "class", "avg": "mean", "": "class_and_mean"}


def recognises(source: Source) -> bool:
    return True


def translate(source: Source) -> Translation:
    hints = stated_in(source.config, source.tensors)
    if "fc_norm.weight" in source.tensors and hints.get("pooling") != "class":
        hints["pooling"] = "mean_then_norm"
    tensors = renamed(source.tensors, {r"^fc_norm\.": "norm."})
    return Translation(fused(tensors, ("fc1_g", "fc1_x"), "fc1"), hints)


def stated_in(config: Mapping[str, Any], tensors: Tensors) -> Hints:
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
