"""The table of rank metrics and benchmark methods. docs/architecture.md says how to add one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from histopick.benchmarks.nuclei import planning as nuclei
from histopick.datasets.splits import repeated_splits, slide_splits, warnings_of
from histopick.schemas.datasets import DatasetKind, Index, Manifest
from histopick.schemas.selections import Role
from histopick.schemas.settings import (
    AttentionSettings,
    LidarSettings,
    SampleSettings,
    SlideSettings,
    SplitSettings,
)
from histopick.schemas.suites import HELD_OUT

Variants = Iterable[tuple[str, Any, float | None]]  # the name, settings and µm/px of each


def _embeds_tiles(settings: SampleSettings, manifest: Manifest) -> dict[str, int]:
    return {"class tokens": sum(shard.count for shard in manifest.shards_for(settings.tiles))}


def _embeds_views(settings: LidarSettings, manifest: Manifest) -> dict[str, int]:
    return {"views": manifest.sample_size(settings.tiles) * settings.views}


def _embeds_bags(settings: AttentionSettings, manifest: Manifest) -> dict[str, int]:
    counts = [shard.count for shard in manifest.shards_for(settings.tiles)]
    return {"bags": sum(min(count, settings.tiles_per_image or count) for count in counts)}


def _embeds_slides(settings: SlideSettings, manifest: Manifest) -> dict[str, int]:
    return {"slides": sum(slide.tiles for slide in manifest.slides)}


def _only_itself(name: str, settings: Any, manifest: Manifest) -> Variants:
    return [(name, settings, manifest.mpp)]


def _check_classes(index: Index, settings: SplitSettings, seed: int) -> list[str]:
    return warnings_of(repeated_splits(index, settings, seed))


def _check_slides(index: Index, settings: SlideSettings, seed: int) -> list[str]:
    slide_splits(index, settings, seed)
    return [] if index.groups else ["it names no patients, so one may have slides on both sides."]


@dataclass(frozen=True)
class Method:
    role: Role
    # `module:function`, taking a `Task` and the settings. Named, since the API has no torch.
    runner: str
    section: str  # of `Settings`
    kinds: tuple[DatasetKind, ...]
    score: str  # the one that votes
    extras: tuple[str, ...] = ()
    work: Callable[[Any, Manifest], dict[str, int]] = _embeds_tiles
    # Raises if the data cannot serve, before any costly work; otherwise gives warnings.
    check: Callable[[Index, Any, int], list[str]] | None = None
    variants: Callable[[str, Any, Manifest], Variants] = _only_itself
    is_cheap: bool = False  # its head costs little beside the embedding, so it is repeated
    version: int = 1  # raise it when the same input would get another score

    def metric_names(self, evaluation: str, votes: bool) -> dict[str, str]:
        """The name in a run's table of each score that the method gives."""
        if self.role == "rank":
            return {self.score: evaluation}
        extras = {score: f"extra_{evaluation}_{score}" for score in self.extras}
        prefix = "" if votes or evaluation.startswith(HELD_OUT) else "extra_"
        return {self.score: f"{prefix}{evaluation}_{self.score}", **extras}


_RANK = "histopick.evaluation.rank"
_ANY_TILES: tuple[DatasetKind, ...] = ("tiles", "classes")

# A dataset's default method is the first benchmark that takes its kind.
METHODS: dict[str, Method] = {
    "rankme": Method("rank", f"{_RANK}:rankme", "rank", _ANY_TILES, "rankme"),
    "lidar": Method("rank", f"{_RANK}:lidar", "lidar", _ANY_TILES, "lidar", work=_embeds_views),
    "alpha_req": Method("rank", f"{_RANK}:alpha_req", "rank", _ANY_TILES, "alpha_req"),
    "linear": Method(
        "classification",
        "histopick.benchmarks.linear:evaluate",
        "linear",
        ("classes",),
        "f1",
        ("balanced_accuracy", "auc", "knn_accuracy", "ece"),
        check=_check_classes,
        is_cheap=True,
    ),
    "attention": Method(
        "classification",
        "histopick.benchmarks.attention:evaluate",
        "attention",
        ("bags",),
        "f1",
        ("balanced_accuracy", "auc", "ece"),
        work=_embeds_bags,
        check=_check_classes,
        is_cheap=True,
    ),
    "logistic": Method(
        "classification",
        "histopick.benchmarks.logistic:evaluate",
        "logistic",
        ("classes",),
        "auc",
        ("f1", "balanced_accuracy", "ece"),
        check=_check_classes,
        is_cheap=True,
    ),
    "slide": Method(
        "classification",
        "histopick.benchmarks.slide:evaluate",
        "slide",
        ("slides",),
        "auc",
        work=_embeds_slides,
        check=_check_slides,
    ),
    "nuclei": Method(
        "segmentation",
        "histopick.benchmarks.nuclei.benchmark:evaluate",
        "nuclei",
        ("nuclei",),
        "aji",
        ("pq", "dice"),
        work=nuclei.work,
        check=nuclei.check,
        variants=nuclei.variants,
    ),
}
