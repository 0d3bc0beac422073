"""Everything but the weights that an encoder's output depends on."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from histopick._utils.text import listed
from histopick.errors import InputError
from histopick.schemas.common import describe_invalid
from histopick.schemas.datasets import TILE_SIZE
from histopick.schemas.settings import Activation, EncoderSettings, Pooling, PositionResize
from histopick.schemas.training import PATCH, ModelName, ModelSettings

Spec = TypeVar("Spec", bound=BaseModel)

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


_HEADS_ARGUMENT = {"timm": "num_heads", "hf": "num_attention_heads"}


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
        0  # of a Soft-MoE, in place of the MLP in the later half of the blocks
    )
    activation: Activation = "gelu"
    class_token: bool = True
    layer_scale: bool = False
    pre_norm: bool = False  # a norm before the first block, as in CLIP
    pooling: Pooling = "class"
    qkv_bias: bool = True
    norm_eps: PositiveFloat = 1e-6
    position_resize: PositionResize = "antialias"
    crop: Annotated[float, Field(ge=0.5, le=1)] = 1  # the share of a tile's side that it is shown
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
        """Return the fields to store.

        A newer field is left out at its default, so that older weights keep their digest.
        """
        return self.model_dump(include=_ALWAYS_STORED) | self.model_dump(exclude_defaults=True)

    def describe(self) -> str:
        return f"a ViT {self.width} wide and {self.depth} deep, with patches of {self.patch}"

    @model_validator(mode="after")
    def _parts_fit(self) -> "Architecture":
        if "class" in self.pooling and not self.class_token:
            raise ValueError("it has no class token to pool")
        if self.width % self.heads:
            raise ValueError(f"{self.heads} heads do not divide a width of {self.width}")
        return self


class ModelSpec(BaseModel):
    """A model that another library, or the user's own function, builds."""

    model_config = Architecture.model_config

    kind: Literal["timm", "hf", "factory"]
    name: str  # timm's architecture, transformers' `model_type`, or py:MODULE:FUNCTION
    arguments: dict[str, JsonValue] = {}  # timm's `model_args`, or transformers' config
    code: str | None = None  # the digest of the file that holds a factory
    size: Annotated[int, Field(ge=1, le=4096)] = TILE_SIZE  # of the images that it is given
    pooling: Literal["class", "mean", "class_and_mean"] | None = None  # these two replace its own
    norm_eps: PositiveFloat | None = None
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = IMAGENET_STD

    def __hash__(self) -> int:
        return hash((self.kind, self.name))

    def stored(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)

    def describe(self) -> str:
        owner = {"timm": "timm's ", "hf": "transformers' ", "factory": ""}[self.kind]
        sizes = {"embed_dim": "wide", "hidden_size": "wide", "depth": "deep"}
        shape = [f"{self.arguments[k]} {word}" for k, word in sizes.items() if k in self.arguments]
        return owner + self.name + (f" ({' and '.join(shape)})" if shape else "")


def overridden(own: Spec, overrides: EncoderSettings | None) -> Spec:
    changes: dict[str, Any] = overrides.model_dump(exclude_none=True) if overrides else {}
    if isinstance(own, ModelSpec):
        if "heads" in changes and own.kind in _HEADS_ARGUMENT:
            heads = {_HEADS_ARGUMENT[own.kind]: changes.pop("heads")}
            changes["arguments"] = own.arguments | heads
        if fixed := changes.keys() - ModelSpec.model_fields.keys():
            raise InputError(
                f"{own.describe()} has its own {listed(sorted(fixed))}. Leave that out of "
                "[encoder]."
            )
    return checked(type(own), own.model_dump() | changes) if changes else own


def checked(kind: type[Spec], fields: object) -> Spec:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise InputError(
            f"its architecture is not supported ({describe_invalid(error.errors())}). "
            "Check the config.json beside it, and the run's [encoder] settings."
        ) from None
