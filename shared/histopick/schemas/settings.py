"""Every setting of an evaluation. The defaults are the paper's; `quick` shrinks some.

A new setting must default to None, which protocols leave out, or it would hide the stored scores.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat
from pydantic.json_schema import SkipJsonSchema

from histopick.schemas.common import Request

Profile = Literal["paper", "quick"]
Precision = Literal["float32", "float16", "bfloat16"]
Pool = Literal["cpu", "gpu"]
Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "relu", "silu"]
PositionResize = Literal["offset", "antialias", "plain"]
# `mean` is that of the patch tokens. timm's `avg` pooling applies the final norm after it.
Pooling = Literal["class", "mean", "mean_then_norm", "class_and_mean"]

DEFAULT_PRECISION: dict[Pool, Precision] = {"cpu": "float32", "gpu": "float16"}
DEFAULT_REPEATS = 5
COMMAND_TABLES = ("tile", "train", "miso")  # of a config file, for the commands of those names

Count = Annotated[int, Field(ge=1, le=10**8)]
Several = Annotated[int, Field(ge=2, le=10**8)]
Width = Annotated[int, Field(ge=1, le=4096)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Mpp = Annotated[float, Field(ge=0.01, le=100)]
Heads = Annotated[int, Field(ge=1, le=64)]
Repeats = Annotated[int, Field(ge=1, le=100)]
Share = Annotated[float, Field(gt=0, lt=1)]
Switch = Annotated[bool | None, AfterValidator(lambda on: on or None)]  # off changes no protocol


class EncoderSettings(Request):
    """What tensors do not show. Each overrides the file's config and the writer's default."""

    heads: Count | None = None
    norm_eps: PositiveFloat | None = None
    activation: Activation | None = None
    position_resize: PositionResize | None = None
    pooling: Pooling | None = None
    crop: Annotated[float, Field(ge=0.5, le=1)] | None = None  # of a tile's side, at its centre
    mean: tuple[float, float, float] | None = None
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None


class SampleSettings(Request):
    """What every method has. A subclass adds fields with defaults, as any pydantic model does."""

    tiles: Count | None = None  # items of a dataset, in its packed order; None takes all


class RankSettings(SampleSettings):
    tiles: Several = 30_000


class LidarSettings(SampleSettings):
    tiles: Several = 1_000
    views: Annotated[int, Field(ge=2, le=1_000)] = 50


class StainSettings(SampleSettings):
    tiles: Several = 1_000
    spread: Share = 0.3  # each stain's amount is multiplied by up to so much more or less than 1


class LocalitySettings(SampleSettings):
    tiles: Count = 500


class RepeatSettings(SampleSettings):
    """Of a benchmark that draws something, and averages several draws."""

    repeats: Repeats | None = None  # in a protocol, None is one


class SplitSettings(RepeatSettings):
    """Of a benchmark that trains on one part of a dataset, and is tested on another."""

    test_share: Share = 0.2
    validation_share: Share = 0.2
    unseen_sites: Switch = None  # test each site with a head that was trained on the others


class LinearSettings(SplitSettings):
    learning_rate: PositiveFloat = 1e-3
    weight_decays: Annotated[tuple[NonNegativeFloat, ...], Field(min_length=1, max_length=100)] = (
        1e-5,
        1e-4,
        1e-3,
        1e-2,
        1e-1,
    )
    epochs: Count = 50
    patience: Count = 5


class EvaSettings(SplitSettings):
    learning_rate: PositiveFloat = 3e-4
    batch: Count = 256
    steps: Count = 12_500
    patience: Count | None = None  # in epochs; by default, as many as make 2,500 steps


class AttentionSettings(LinearSettings):
    tiles_per_image: Count | None = None
    hidden: Width = 128
    heads: Heads = 1


class LogisticSettings(SplitSettings):
    strengths: Annotated[tuple[PositiveFloat, ...], Field(min_length=1, max_length=100)] = tuple(
        10.0**power for power in range(-6, 7)
    )
    iterations: Count = 1000


class SlideSettings(LinearSettings):
    tiles: SkipJsonSchema[None] = None  # every slide is used
    repeats: SkipJsonSchema[None] = None  # it has `splits`
    test_share: Share = 0.25
    splits: Repeats = 10
    hidden: Width = 128
    heads: Heads = 4


class TilingSettings(Request):
    """How a benchmark that is given as slides is cut. Its dataset then stands for these."""

    view: Literal["20x", "40x", "pseudo-20x", "both"] = "20x"  # for a table of slides
    outlines_mpp: Mpp = 2  # for slides with outlines
    per_slide: Count | None = None
    slide_mpp: Mpp | None = None


class PaperDecoderSettings(Request):
    width: Width = 64  # at full size; it doubles at each level
    epochs: Count = 100
    batch: Count = 16
    overlap: Annotated[float, Field(ge=0, le=0.9)] = 0.75
    learning_rate: PositiveFloat = 3e-4
    weight_decay: NonNegativeFloat = 1e-4


class LightDecoderSettings(Request):
    zoom: Annotated[int, Field(ge=1, le=4)] = 2
    width: Width = 96
    steps: Count = 500
    batch: Count = 16
    learning_rate: PositiveFloat = 3e-3
    weight_decay: NonNegativeFloat = 0.05


class NucleiSettings(SplitSettings):
    decoder: Literal["paper", "light"] = "paper"
    crop: Count | None = None  # the side of a centre crop
    shrink: Annotated[int, Field(ge=1, le=8)] = 1  # after the crop
    mixed_precision: Switch = None  # the paper's decoder in the run's precision, not float32
    paper: PaperDecoderSettings = PaperDecoderSettings()
    light: LightDecoderSettings = LightDecoderSettings()


class Settings(Request):
    """Those that belong to no method. Each installed method adds a table of its own."""

    seed: Seed = 0
    repeats: Repeats | None = None  # of the cheap benchmarks; None leaves these three to the server
    pool: Pool | None = None
    precision: Precision | None = None
    floor: bool = True  # also score the run's architecture with random weights
    encoder: EncoderSettings = EncoderSettings()
    benchmark_slides: TilingSettings = TilingSettings()


PROFILES: dict[Profile, dict[str, Any]] = {
    "paper": {},
    "quick": {"benchmark_slides": {"per_slide": 100}},
}


def overlaid(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Lay settings over others, table within table."""
    merged = dict(defaults)
    for key, value in overrides.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = overlaid(merged[key], value) if both_tables else value
    return merged
