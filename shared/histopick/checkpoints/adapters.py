"""Merge peft's LoRA adapters into the weights that they adapt, as peft's own merge does."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from histopick._utils.text import truncated_list
from histopick.checkpoints.containers import Container, LazyTensor
from histopick.checkpoints.files import ADAPTER_CONFIG
from histopick.checkpoints.layouts.libraries import plain_name
from histopick.encoders.keys import BESIDE_ENCODER, unwrapped
from histopick.errors import InputError

Config = Mapping[str, Any]
Parts = dict[str, LazyTensor]  # of one layer's adapter
# A live model's keys name the adapter, and a saved adapter's do not.
_PART = re.compile(
    r"(?P<layer>.+)\.lora_(?P<part>A|B|magnitude_vector)(\.(?!weight$|bias$)(?P<name>[^.]+))?"
    r"(\.weight|(?P<bias>\.bias))?"
)
_OTHER_KIND = re.compile(
    r"\.(ia3|hada|lokr|oft|boft|vera|vblora|fourierft|hra|bone|lora_embedding|lora_E|prompt_encoder)"
    r"[_.]"
)
_WRAPPING = re.compile(
    r"(?<![^.])(base_model\.model|base_layer|modules_to_save(\.(?!weight$|bias$)[^.]+)?)\."
)
_LEAVES_THE_BASE = ("None", "True", "False", "gaussian", "eva", "orthogonal")  # of its starts
# Variants of LoRA whose merge is not the one below.
_UNSUPPORTED = (
    *("use_qalora", "alora_invocation_tokens", "layer_replication", "target_parameters"),
    *("use_bdlora", "arrow_config", "kasa_config", "monteclora_config"),
)
_POSITIONS = re.compile(r"(.*\.)?(epoch|(global_)?steps?|iter(ation)?|(train_)?loss)")


def adapter_config(path: Path) -> Config:
    """Read the `adapter_config.json` beside a file, which is empty if there is none."""
    if not (file := path.with_name(ADAPTER_CONFIG)).is_file():
        return {}
    try:
        return dict(json.loads(file.read_bytes()))
    except (RecursionError, TypeError, ValueError) as error:
        raise InputError(f"the {file.name} beside it is not a JSON object ({error}).") from None


def is_an_adapter(container: Container, config: Config) -> bool:
    """Tell whether it holds an adapter alone, and refuse the kinds that are not merged."""
    keys = container.tensors
    other = next(filter(None, map(_OTHER_KIND.search, keys)), None)
    is_wrapped = any("base_model.model." in key or ".lora_" in key for key in keys)
    kind = str(config.get("peft_type", "LORA")).rpartition(".")[2] if is_wrapped else "LORA"
    variants = [name for name in _UNSUPPORTED if is_wrapped and config.get(name)]
    if other or kind != "LORA" or variants:
        name = kind if kind != "LORA" else other[1] if other else variants[0]
        raise InputError(
            f"it holds an adapter of the kind {name}, and only LoRA, rsLoRA and DoRA are read. "
            "Merge it with peft's merge_and_unload, and save the result."
        )
    layers = [match["layer"] for match in map(_PART.fullmatch, keys) if match]
    return bool(layers) and not any(f"{layers[0]}.{w}weight" in keys for w in ("base_layer.", ""))


def merged(container: Container, config: Config) -> Container:
    """Merge the adapters that a state dict holds beside their base, if it has any."""
    if is_an_adapter(container, config):
        raise InputError("it is an adapter alone. Give the whole model's state, or its folder.")
    adapters, rest = _adapters(container)
    if not adapters:
        return container
    tensors = {_WRAPPING.sub("", k): t for k, t in rest.items() if ".original_module." not in k}
    for layer, parts in adapters.items():
        _merge(tensors, _WRAPPING.sub("", layer), parts, _scale(layer, parts, config, container))
    return replace(container, tensors=tensors)


def merged_into(base: Container, adapter: Container, config: Config) -> Container:
    """Give the base with a saved adapter merged in, at the adapter's epoch and step."""
    if (start := str(config.get("init_lora_weights"))) not in _LEAVES_THE_BASE:
        raise InputError(
            f"its adapter began with {start}, which may change the base too. Save it with peft's "
            "path_initial_model_for_weight_conversion, or merge it first."
        )
    (adapters, replaced), tensors = _adapters(adapter), dict(base.tensors)
    keys_named = partial(_keys_named, {key: f".{plain_name(unwrapped(key))}" for key in tensors})
    for key, tensor in replaced.items():  # peft's `modules_to_save`, and trained biases
        if ".original_module." in (own := _WRAPPING.sub("", key)):
            continue
        if not (keys := keys_named(own)) and not BESIDE_ENCODER.search(own):
            raise _misfit(own)
        tensors |= dict.fromkeys(keys, tensor)
    for layer, parts in adapters.items():
        own = _WRAPPING.sub("", layer)
        if not (keys := keys_named(f"{own}.weight")) and not BESIDE_ENCODER.match(own):
            raise _misfit(own)
        for key in keys:
            scale = _scale(layer, parts, config, adapter)
            _merge(tensors, key.removesuffix(".weight"), parts, scale)
    settings = {key: value for key, value in base.fields.items() if not _POSITIONS.fullmatch(key)}
    return replace(base, tensors=tensors, fields=settings | adapter.fields)


def _keys_named(names: Mapping[str, str], wanted: str) -> list[str]:
    """Find a tensor among the base's. Either side may have a prefix that the other lacks."""
    own = f".{plain_name(unwrapped(wanted))}"
    longer = [key for key, name in names.items() if name.endswith(own)]
    shorter = [key for key, name in names.items() if own.endswith(name)]
    depth = min((names[key].count(".") for key in longer), default=0)  # `conv1` is no block's
    longer = [key for key in longer if names[key].count(".") == depth]
    return longer or sorted(shorter, key=lambda key: len(names[key]))[-1:]


def _misfit(name: str) -> InputError:
    return InputError(f"its base has no {name} to adapt. Give the right base with --init.")


def _adapters(container: Container) -> tuple[dict[str, Parts], dict[str, LazyTensor]]:
    """Return each layer's adapter, and the other tensors."""
    adapters, rest, names = defaultdict[str, Parts](dict), {}, set()
    for key, tensor in container.tensors.items():
        if match := _PART.fullmatch(key):
            adapters[match["layer"]][match["part"] + (match["bias"] or "")] = tensor
            names.add(match["name"])
        else:
            rest[key] = tensor
    if len(names) > 1:
        raise InputError(f"it holds several adapters ({truncated_list(names)}). Save only one.")
    return adapters, rest


def _scale(layer: str, parts: Parts, config: Config, container: Container) -> float:
    """Return what the product of a layer's two matrices is multiplied by."""
    if not {"A", "B"} <= parts.keys():
        raise InputError(f"the adapter of its {layer} lacks lora_A or lora_B.")
    saved = {key.rpartition(".")[2]: value for key, value in container.fields.items()}
    settings = config if "lora_alpha" in config else saved  # such as Lightning's hyperparameters
    pairs = ((key.partition("alpha_pattern.")[2], alpha) for key, alpha in container.fields.items())
    patterns = config.get("alpha_pattern") if "lora_alpha" in config else dict(pairs)
    own = _WRAPPING.sub("", layer.rpartition("base_model.model.")[2])
    try:
        special = iter(
            [
                a
                for p, a in dict(patterns or {}).items()
                if p and re.fullmatch(rf"(.*\.)?({p})", own)
            ]
        )
    except (re.error, TypeError, ValueError) as error:
        raise InputError(f"its adapter's alpha_pattern cannot be read ({error}).") from None
    if (alpha := next(special, settings.get("lora_alpha"))) is None:
        raise InputError(
            f"it holds LoRA adapters, and not their alpha. Put peft's {ADAPTER_CONFIG} beside it, "
            'or one with {"lora_alpha": ALPHA}.'
        )
    rank = len(parts["A"].outline)
    return float(alpha) / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _merge(tensors: dict[str, LazyTensor], layer: str, parts: Parts, scale: float) -> None:
    weight, shape = (
        tensors[f"{layer}.weight"],
        (len(parts["B"].outline), *parts["A"].outline.shape[1:]),
    )
    if weight.outline.shape != shape:
        raise InputError(f"the adapter of its {layer} does not fit the base's weights.")

    def weights() -> Tensor:
        up, down = (parts[name].load().float().flatten(1) for name in "BA")
        result = weight.load().float().flatten(1) + scale * up @ down
        if magnitudes := parts.get("magnitude_vector"):  # DoRA
            result *= magnitudes.load().float().view(-1, 1) / result.norm(dim=1, keepdim=True)
        return result.view(shape)

    tensors[f"{layer}.weight"] = LazyTensor(weight.outline.float(), weights)
    if added := parts.get("B.bias"):
        bias = tensors[f"{layer}.bias"]
        tensors[f"{layer}.bias"] = LazyTensor(
            bias.outline.float(), lambda: bias.load().float() + scale * added.load().float()
        )
