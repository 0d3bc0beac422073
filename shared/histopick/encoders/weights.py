"""One encoder of a checkpoint and its projection head, checked tensor by tensor."""

import math
import re
from dataclasses import dataclass

import torch
from pydantic import ValidationError
from torch import nn

from histopick.encoders.architecture import Architecture
from histopick.encoders.containers import Tensors
from histopick.encoders.embedding import Embedder
from histopick.encoders.heads import build_head, check_head
from histopick.encoders.layouts.base import Hints
from histopick.encoders.vit import Encoder
from histopick.errors import InputError
from histopick.schemas.invalid import describe_invalid
from histopick.schemas.settings import EncoderSettings, Precision
from histopick.text import truncated_list

# Parts that writers keep beside the encoder, and that have no effect on its tokens.
_BESIDE_ENCODER = re.compile(r"(\w*(head|classifier|pooler|decoder|loss)\w*|fc|mask_token)(\.|$)")
_HEADS_BY_WIDTH = {1280: 16}  # timm's ViT-H is the exception to heads of width 64


@dataclass(frozen=True)
class EncoderWeights:
    name: str
    architecture: Architecture
    tensors: Tensors
    head_tensors: Tensors  # empty if the file has no projection head

    def __post_init__(self) -> None:
        blocks = {key.split(".")[1] for key in self.tensors if key.startswith("blocks.")}
        if self.architecture.depth > len(blocks):
            raise InputError(
                f"its {self.name} has {len(blocks)} of its {self.architecture.depth} blocks. "
                "Copy or export it again."
            )
        with torch.device("meta"):
            expected = Encoder(self.architecture).state_dict()
        if missing := [key for key in expected if key not in self.tensors]:
            raise _lacking(self.name, missing)
        if unknown := [key for key in self.tensors if key not in expected]:
            raise InputError(
                f"its {self.name} has tensors that no supported ViT has: "
                f"{truncated_list(unknown)}. "
                "Scores without them would be wrong."
            )
        for key, tensor in expected.items():
            if self.tensors[key].shape != tensor.shape:
                raise InputError(
                    f"its {self.name}'s {key} has the shape {tuple(self.tensors[key].shape)}, "
                    f"not {tuple(tensor.shape)}."
                )
        check_head(self.head_tensors, self.architecture.width)
        for key, tensor in (
            self.tensors | {f"head.{k}": t for k, t in self.head_tensors.items()}
        ).items():
            if not (tensor.is_floating_point() and _is_finite(tensor)):
                raise InputError(
                    f"its {self.name}'s {key} holds NaN, infinite or quantised weights. "
                    "If training diverged, use the checkpoints from before it did."
                )

    def architecture_with(self, overrides: EncoderSettings | None) -> Architecture:
        changes = overrides.model_dump(exclude_none=True) if overrides else {}
        return checked_architecture(self.architecture.model_dump() | changes)

    def encoder(self, overrides: EncoderSettings | None = None) -> Encoder:
        with torch.device("meta"):
            encoder = Encoder(self.architecture_with(overrides))
        encoder.load_state_dict({k: t.float() for k, t in self.tensors.items()}, assign=True)
        return encoder.eval()

    def embedder(
        self, overrides: EncoderSettings | None = None, precision: Precision = "float32"
    ) -> Embedder:
        return Embedder(self.encoder(overrides), precision)

    def head(self) -> nn.Module | None:
        return build_head(self.head_tensors) if self.head_tensors else None


def infer_branch(
    name: str, tensors: Tensors, hints: Hints, head_tensors: Tensors
) -> EncoderWeights:
    """Work out the architecture from tensors under timm's names."""
    tensors = {key: tensor for key, tensor in tensors.items() if not _BESIDE_ENCODER.match(key)}
    shaping = {
        "cls_token": 3,
        "pos_embed": 3,
        "patch_embed.proj.weight": 4,
        "blocks.0.mlp.fc1.weight": 2,
        "blocks.0.mlp.fc2.weight": 2,
    }
    if missing := [k for k, ndim in shaping.items() if k not in tensors or tensors[k].ndim != ndim]:
        raise _lacking(name, missing)
    width, _, patch, _ = tensors["patch_embed.proj.weight"].shape
    mlp_width = len(tensors["blocks.0.mlp.fc1.weight"])
    gated = mlp_width == 2 * tensors["blocks.0.mlp.fc2.weight"].shape[1]
    blocks = [int(match[1]) for key in tensors if (match := re.match(r"blocks\.(\d+)\.", key))]
    registers = tensors["reg_token"].numel() // max(width, 1) if "reg_token" in tensors else 0
    tensors = _with_patch_positions_only(tensors, registers)
    shown = {
        "width": width,
        "depth": max(blocks) + 1,
        "heads": _HEADS_BY_WIDTH.get(width, max(1, width // 64)),
        "patch": patch,
        "grid": math.isqrt(tensors["pos_embed"].shape[1]),
        "registers": registers,
        "mlp": "swiglu" if gated else "plain",
        "mlp_width": mlp_width,
        "experts": max((len(t) for key, t in tensors.items() if key.endswith(".slots")), default=0),
        "layer_scale": any(key.endswith(".gamma") for key in tensors),
        "pre_norm": "norm_pre.weight" in tensors,
        "qkv_bias": any(key.endswith(".qkv.bias") for key in tensors),
    }
    return EncoderWeights(name, checked_architecture(shown | hints), tensors, head_tensors)


def checked_architecture(fields: object) -> Architecture:
    try:
        return Architecture.model_validate(fields)
    except ValidationError as error:
        raise InputError(
            f"its architecture is not supported ({describe_invalid(error.errors())}). "
            "Check the config.json beside it, and the run's [encoder] settings."
        ) from None


def _with_patch_positions_only(tensors: Tensors, registers: int) -> Tensors:
    """Add the positions of the class and register tokens, which are constant, to those tokens."""
    positions = tensors["pos_embed"]
    rows = positions.shape[1]
    for prefix_rows in (0, 1, 1 + registers):
        if rows > prefix_rows and math.isqrt(rows - prefix_rows) ** 2 == rows - prefix_rows:
            break
    else:
        raise InputError(f"its pos_embed has {rows} rows, which is no square grid of patches.")
    result = tensors | {"pos_embed": positions[:, prefix_rows:]}
    if prefix_rows:
        result["cls_token"] = tensors["cls_token"].float() + positions[:, :1]
    if prefix_rows > 1:
        result["reg_token"] = tensors["reg_token"].float() + positions[:, 1:prefix_rows]
    return result


def _is_finite(tensor: torch.Tensor) -> bool:
    # The extremes carry any NaN or infinity, and take no copy of a large tensor.
    return tensor.element_size() > 1 and all(map(math.isfinite, tensor.aminmax()))


def _lacking(name: str, keys: list[str]) -> InputError:
    return InputError(
        f"its {name} lacks the tensor {truncated_list(keys)}. Copy or export it again."
    )
