"""All that a rank metric or a benchmark in another package needs. It does not import torch."""

from typing import Protocol

from histopick.arrays import Array
from histopick.datasets.splits import repeated_splits
from histopick.errors import InputError
from histopick.evaluation.methods import Method
from histopick.schemas.datasets import Index
from histopick.schemas.settings import SampleSettings, SplitSettings
from histopick.scores.outcome import Outcome
from histopick.scores.scorer import Predictions, mean_of, score

__all__ = [
    "InputError",
    "Method",
    "Outcome",
    "Predictions",
    "SampleSettings",
    "SplitSettings",
    "Task",
    "mean_of",
    "repeated_splits",
    "score",
]


class Task(Protocol):
    """One checkpoint on one dataset, as a method's runner gets it."""

    @property
    def seed(self) -> int:
        """The config's. Draw all randomness from it, so that checkpoints are treated alike."""

    def class_tokens(self, wanted: int | None) -> Array:
        """The (n, width) features of the first `wanted` tiles, or of all. They are cached."""

    def index(self, wanted: int | None) -> Index:
        """The `paths`, `labels`, `splits` and `groups` of the first `wanted` tiles, or of all."""
