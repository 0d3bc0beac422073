"""The DINO head up to its bottleneck, where LiDAR is measured. Prototypes are not kept."""

import re
from collections import defaultdict
from typing import cast

from torch import Tensor, nn

from histopick.encoders.containers import Tensors
from histopick.errors import InputError

BATCH_NORM_EPS = 1e-5


class Head(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        """Project features.

        Of `class_and_mean` ones it takes the class token, as in its training.
        """
        features = input[:, : cast(nn.Linear, self[0]).in_features]
        for layer in self:
            features = layer(features)
        return features


def read_head(tensors: Tensors) -> Tensors:
    """Turn an MLP's `<index>.<parameter>` into consecutive linear layers, batch norms folded in."""
    modules: dict[int, Tensors] = defaultdict(dict)
    for key, tensor in tensors.items():
        if match := re.fullmatch(r"(?:(\d+)\.)?(\w+)", key):
            if tensor.is_complex():
                raise InputError(f"its projection head's {key} is complex.")
            modules[int(match[1] or 0)][match[2]] = tensor.float()
    layers: list[Tensors] = []
    for index, module in sorted(modules.items()):
        if "weight" not in module:
            raise InputError(f"its projection head lacks the weight of layer {index}.")
        bias = module.get("bias", module["weight"].new_zeros(len(module["weight"])))
        if "running_var" in module and layers:
            scale = module["weight"] / (module["running_var"] + BATCH_NORM_EPS).sqrt()
            layers[-1] = {
                "weight": layers[-1]["weight"] * scale[:, None],
                "bias": (layers[-1]["bias"] - module["running_mean"]) * scale + bias,
            }
        else:
            layers.append({"weight": module["weight"], "bias": bias})
    return {f"{i}.{name}": t for i, layer in enumerate(layers) for name, t in layer.items()}


def check_head(tensors: Tensors, width: int | None) -> None:
    for index in range(len(tensors) // 2):
        weight, bias = tensors[f"{index}.weight"], tensors[f"{index}.bias"]
        if weight.shape != (len(bias), width or weight.shape[-1]):
            raise InputError(f"layer {index} of its projection head does not fit the one before.")
        width = len(bias)


def build_head(tensors: Tensors) -> nn.Module:
    modules: list[nn.Module] = []
    for index in range(len(tensors) // 2):
        weight, bias = tensors[f"{index}.weight"], tensors[f"{index}.bias"]
        linear = nn.Linear(weight.shape[1], len(weight), device="meta")
        linear.load_state_dict({"weight": weight.float(), "bias": bias.float()}, assign=True)
        modules += [linear, nn.GELU()]
    return Head(*modules[:-1]).eval()
