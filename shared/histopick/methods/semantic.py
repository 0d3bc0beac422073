"""eva's dense probe: a linear layer on the patch tokens, upsampled to the mask."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat

from histopick.plugins import Method, SplitSettings, repeated_splits

if TYPE_CHECKING:
    from histopick.schemas.datasets import Index


class SemanticSettings(SplitSettings):
    foreground: bool = False  # every value but 0 is one class
    ignore: NonNegativeInt | None = None  # the value of pixels that nobody labelled
    patches: Annotated[int, Field(ge=100, le=10**7)] = 100_000  # the most that are trained on
    strength: PositiveFloat = 1e-3


def check(index: Index, settings: SemanticSettings, seed: int) -> list[str]:
    splits = repeated_splits(index, settings, seed, validate=False)
    return list(dict.fromkeys(warning for parts in splits for warning in parts.warnings))


semantic = Method(
    "segmentation",
    "histopick.methods.semantic_head:evaluate",
    "dice",
    settings=SemanticSettings,
    quick={"tiles": 500, "patches": 30_000},
    kinds=("masks", "nuclei"),
    check=check,
)
