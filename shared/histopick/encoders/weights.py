"""One encoder of a checkpoint and its projection head, checked tensor by tensor."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from histopick._utils.environment import check_limit
from histopick._utils.text import truncated_list
from histopick.encoders.architecture import Architecture, ModelSpec, overridden
from histopick.encoders.base import Encoder, Tensors
from histopick.encoders.building import encoder_of, is_optional, saved_tensors, skeleton_of
from histopick.encoders.embedding import Embedder
from histopick.encoders.features import Features
from histopick.encoders.keys import UnreadLayoutError
from histopick.encoders.vit import ViT
from histopick.errors import InputError
from histopick.schemas.settings import EncoderSettings, Precision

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


class _OwnViT(NamedTuple):
    """Builds a plain ViT, which histopick computes itself."""

    spec: Architecture

    def width(self) -> int | None:
        return self.spec.width

    def expected(self, name: str, tensors: Tensors) -> Tensors:
        require_blocks(name, tensors, self.spec.depth)
        with torch.device("meta"):
            return self.initial()

    def initial(self) -> Tensors:
        return ViT(self.spec).state_dict()

    def build(self, tensors: Tensors) -> Encoder:
        with torch.device("meta"):
            encoder = ViT(self.spec)
        # Contiguous, so that a user's file and its stored copy compute alike to the last bit.
        encoder.load_state_dict(
            {k: t.float().contiguous() for k, t in tensors.items()}, assign=True
        )
        return encoder.eval()


class _NamedModel(NamedTuple):
    """Has a library, or the user's function, build any other model."""

    spec: ModelSpec

    def width(self) -> int | None:
        return skeleton_of(self.spec).width

    def expected(self, name: str, tensors: Tensors) -> Tensors:
        return skeleton_of(self.spec).tensors

    def initial(self) -> Tensors:
        saved = saved_tensors(self.spec, encoder_of(self.spec, None).module)
        return {key: tensor for key, tensor in saved.items() if not is_optional(key)}

    def build(self, tensors: Tensors) -> Encoder:
        return encoder_of(self.spec, tensors)


def _builder(spec: Architecture | ModelSpec) -> _OwnViT | _NamedModel:
    return _OwnViT(spec) if isinstance(spec, Architecture) else _NamedModel(spec)


@dataclass(frozen=True)
class EncoderWeights:
    name: str
    architecture: Architecture | ModelSpec
    tensors: Tensors
    head_tensors: Tensors  # empty if the file has no projection head

    def __post_init__(self) -> None:
        expected = _builder(self.architecture).expected(self.name, self.tensors)
        if missing := [key for key in expected if key not in self.tensors]:
            raise lacking(self.name, missing)
        if unknown := [key for key in self.tensors if key not in expected]:
            raise UnreadLayoutError(
                f"its {self.name} has tensors that {self.architecture.describe()} does not have: "
                f"{truncated_list(unknown)}. Scores without them would be wrong."
            )
        for key, tensor in expected.items():
            if self.tensors[key].shape != tensor.shape:
                raise UnreadLayoutError(
                    f"its {self.name}'s {key} has the shape {tuple(self.tensors[key].shape)}, "
                    f"not {tuple(tensor.shape)}."
                )
        check_head(self.head_tensors, self.width)
        every = self.tensors | {f"head.{key}": t for key, t in self.head_tensors.items()}
        # Strides let a small file declare tensors of any size.
        size = sum(tensor.nbytes for tensor in every.values())
        check_limit("max_checkpoint_bytes", size, "the size of its tensors")
        for key, tensor in every.items():
            if (key not in expected or expected[key].is_floating_point()) and not _is_sound(tensor):
                raise InputError(
                    f"its {self.name}'s {key} holds NaN, infinite or quantised weights. "
                    "If training diverged, use the checkpoints from before it did."
                )

    @classmethod
    def initialised(cls, architecture: Architecture | ModelSpec) -> "EncoderWeights":
        """Draw random weights, which are the same each time."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return cls("model", architecture, _builder(architecture).initial(), {})

    @property
    def width(self) -> int | None:
        return _builder(self.architecture).width()

    def overridden(self, overrides: EncoderSettings | None) -> "EncoderWeights":
        own = self.architecture
        changed = overridden(own, overrides)
        return self if changed is own else replace(self, architecture=changed)

    def encoder(self, overrides: EncoderSettings | None = None) -> Encoder:
        return _builder(self.overridden(overrides).architecture).build(self.tensors)

    def embedder(
        self,
        overrides: EncoderSettings | None = None,
        precision: Precision = "float32",
        device: torch.device | None = None,
    ) -> Embedder:
        return Embedder(self.encoder(overrides), precision, device)

    def head(self) -> nn.Module | None:
        return build_head(self.head_tensors) if self.head_tensors else None


@dataclass(frozen=True)
class Branch:
    """Weights that are read from their file when they are needed."""

    outline: EncoderWeights | Features  # with its tensors on the meta device
    load: Callable[[], EncoderWeights | Features]
    place: str = ""  # the prefix of its keys


def require_blocks(name: str, tensors: Tensors, depth: int) -> None:
    """Check the blocks before a model so deep is built, which a stray key could make endless."""
    blocks = {key.split(".")[1] for key in tensors if key.startswith("blocks.")}
    if depth > len(blocks):
        raise InputError(f"its {name} has {len(blocks)} of its {depth} blocks. Save it again.")


def lacking(name: str, keys: list[str]) -> InputError:
    return UnreadLayoutError(f"its {name} lacks the tensor {truncated_list(keys)}.")


def _is_sound(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return False
    # The extremes carry any NaN or infinity, and take no copy of a large tensor.
    return tensor.is_meta or not tensor.numel() or all(map(math.isfinite, tensor.aminmax()))
