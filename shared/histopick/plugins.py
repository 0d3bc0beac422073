"""All that a rank metric or a benchmark in another package needs. It does not import torch."""

from typing import Protocol

from histopick._utils.arrays import Array
from histopick.datasets.measurements import numbers
from histopick.datasets.splits import repeated_splits
from histopick.errors import InputError
from histopick.evaluation.methods import Method
from histopick.schemas.datasets import Index
from histopick.schemas.runs import Chart
from histopick.schemas.settings import RepeatSettings, SampleSettings, SplitSettings
from histopick.scores.neighbours import nearest
from histopick.scores.outcome import Outcome
from histopick.scores.scorer import Predictions, mean_of, score
from histopick.scores.survival import concordance

__all__ = [
    "Chart",
    "InputError",
    "Method",
    "Outcome",
    "Predictions",
    "RepeatSettings",
    "SampleSettings",
    "SplitSettings",
    "Task",
    "concordance",
    "mean_of",
    "nearest",
    "numbers",
    "repeated_splits",
    "score",
]


class Task(Protocol):
    """One checkpoint on one dataset, as a method's runner gets it."""

    @property
    def seed(self) -> int:
        """Return the config's seed. Draw all randomness from it, so that checkpoints fare alike."""

    def class_tokens(self, wanted: int | None) -> Array:
        """Return the (n, width) features of the first `wanted` tiles, or of all. They are cached.

        Where the items are slides, each has the mean of its tiles.
        """

    def index(self, wanted: int | None) -> Index:
        """Return those items' `paths`, `labels`, `splits`, `groups`, `sites` and `attributes`."""

    def tile_counts(self, wanted: int | None) -> Array:
        """Return how many tiles each of the same items has, which is 1 unless they are slides."""

    def masked_image(self, item: int) -> tuple[Array, Array]:
        """Return an (H, W, 3) image and its (H, W) classes, of which 0 is the background.

        Nuclei are 1.
        """

    def patch_tokens(self, item: int) -> tuple[Array, int]:
        """Return that image's (rows, columns, width) last patch tokens, and a patch's side in
        pixels.
        """
