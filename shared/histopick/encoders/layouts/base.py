"""What a layout is given, and what it gives back."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from histopick.encoders.architecture import Architecture, ModelSpec
from histopick.encoders.containers import Tensors
from histopick.encoders.inference import infer_vit
from histopick.encoders.keys import UnreadLayoutError
from histopick.encoders.sidecars import Hints


@dataclass(frozen=True)
class Source:
    """One encoder of a checkpoint file."""

    tensors: Tensors  # without the prefix
    prefix: str  # as the file spells it
    pickled: bool
    config: Mapping[str, Any]  # the `config.json` and `preprocessor_config.json` beside the file


@dataclass(frozen=True)
class Translation:
    tensors: Tensors  # under timm's names
    stated: Hints = field(default_factory=dict)
    usual: Hints = field(default_factory=dict)  # for this writer
    infer: Callable[[str, Tensors, Hints], tuple[Architecture | ModelSpec, Tensors]] = infer_vit
    notes: tuple[str, ...] = ()


class Layout(Protocol):
    def recognises(self, source: Source) -> bool: ...

    def translate(self, source: Source) -> Translation: ...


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
