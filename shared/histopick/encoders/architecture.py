"""Everything but the weights that an encoder's output depends on."""

from typing import Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from histopick.schemas.datasets import TILE_SIZE
from histopick.schemas.settings import Activation, Pooling, PositionResize
from histopick.schemas.training import PATCH, ModelName, ModelSettings

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

# Width, depth and heads.
PRESETS: dict[ModelName, tuple[int, int, int]] = {
    "vit_tiny": (64, 4, 1),
    "vit_small": (384, 12, 6),
    "vit_base": (768, 12, 12),
}

# Every stored checkpoint has these, and its digest covers them. Never add to this.
_ALWAYS_STORED = {
    *("width", "depth", "heads", "patch", "grid", "registers", "mlp", "mlp_width", "experts"),
    *("activation", "layer_scale", "pre_norm", "pooling", "qkv_bias", "norm_eps"),
    *("position_resize", "mean", "std"),
}


class Architecture(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    width: PositiveInt
    depth: PositiveInt
    heads: PositiveInt
    patch: PositiveInt
    grid: PositiveInt  # the side of the position embedding, in patches
    registers: int = 0
    mlp: Literal["plain", "swiglu"] = "plain"
    mlp_width: PositiveInt  # of the first layer, which in SwiGLU holds the gate too
    experts: NonNegativeInt = (
        0  # of the Soft-MoE that replaces the MLP in the later half of the blocks
    )
    activation: Activation = "gelu"
    layer_scale: bool = False
    pre_norm: bool = False  # a norm before the first block, as in CLIP
    pooling: Pooling = "class"
    qkv_bias: bool = True
    norm_eps: PositiveFloat = 1e-6
    position_resize: PositionResize = "antialias"
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = IMAGENET_STD

    @classmethod
    def preset(cls, settings: ModelSettings, image_size: int = TILE_SIZE) -> "Architecture":
        width, depth, heads = PRESETS[settings.model]
        return cls(
            width=width,
            depth=depth,
            heads=heads,
            patch=PATCH,
            grid=image_size // PATCH,
            registers=settings.registers,
            mlp_width=4 * width,
            experts=settings.experts,
        )

    def stored(self) -> dict[str, Any]:
        """A newer field is left out at its default, so that older weights keep their digest."""
        return self.model_dump(include=_ALWAYS_STORED) | self.model_dump(exclude_defaults=True)

    @model_validator(mode="after")
    def _heads_divide_width(self) -> "Architecture":
        if self.width % self.heads:
            raise ValueError(f"{self.heads} heads do not divide a width of {self.width}")
        return self
