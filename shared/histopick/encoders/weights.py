"""One encoder of a checkpoint and its projection head, checked tensor by tensor."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import nn

from histopick._utils.environment import check_limit
from histopick._utils.text import truncated_list
from histopick.encoders.architecture import Architecture, ModelSpec, overridden
from histopick.encoders.building import encoder_of, is_optional, saved_tensors, skeleton_of
from histopick.encoders.containers import Tensors
from histopick.encoders.embedding import Embedder
from histopick.encoders.features import Features
from histopick.encoders.heads import build_head, check_head
from histopick.encoders.keys import UnreadLayoutError
from histopick.encoders.vit import Encoder
from histopick.encoders.wrapped import AnyEncoder
from histopick.errors import InputError
from histopick.schemas.settings import EncoderSettings, Precision


@dataclass(frozen=True)
class EncoderWeights:
    name: str
    architecture: Architecture | ModelSpec
    tensors: Tensors
    head_tensors: Tensors  # empty if the file has no projection head

    def __post_init__(self) -> None:
        expected = self._expected()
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
        if isinstance(architecture, Architecture):
            return cls("model", architecture, Encoder(architecture).state_dict(), {})
        saved = saved_tensors(architecture, encoder_of(architecture, None).module)
        return cls(
            "model", architecture, {k: t for k, t in saved.items() if not is_optional(k)}, {}
        )

    @property
    def width(self) -> int | None:
        own = self.architecture
        return own.width if isinstance(own, Architecture) else skeleton_of(own).width

    def overridden(self, overrides: EncoderSettings | None) -> "EncoderWeights":
        own = self.architecture
        changed = overridden(own, overrides)
        return self if changed is own else replace(self, architecture=changed)

    def encoder(self, overrides: EncoderSettings | None = None) -> AnyEncoder:
        architecture = self.overridden(overrides).architecture
        if isinstance(architecture, ModelSpec):
            return encoder_of(architecture, self.tensors)
        with torch.device("meta"):
            encoder = Encoder(architecture)
        # Contiguous, so that a user's file and its stored copy compute alike to the last bit.
        tensors = {key: tensor.float().contiguous() for key, tensor in self.tensors.items()}
        encoder.load_state_dict(tensors, assign=True)
        return encoder.eval()

    def embedder(
        self,
        overrides: EncoderSettings | None = None,
        precision: Precision = "float32",
        device: torch.device | None = None,
    ) -> Embedder:
        return Embedder(self.encoder(overrides), precision, device)

    def head(self) -> nn.Module | None:
        return build_head(self.head_tensors) if self.head_tensors else None

    def _expected(self) -> Tensors:
        if isinstance(self.architecture, ModelSpec):
            return skeleton_of(self.architecture).tensors
        require_blocks(self.name, self.tensors, self.architecture.depth)
        with torch.device("meta"):
            return Encoder(self.architecture).state_dict()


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
