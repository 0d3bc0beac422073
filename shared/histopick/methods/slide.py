"""The slide-level task: attention pooling over every tissue tile, in several splits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from histopick._utils.arrays import Array
from histopick.datasets.splits import Partition, slide_splits
from histopick.encoders.embedding import CPU
from histopick.evaluation.task import Piece, Task
from histopick.methods.attention import Bags, fit_attention_head
from histopick.schemas.datasets import Index, Shard
from histopick.schemas.settings import SlideSettings
from histopick.scores.classification import mean_auc
from histopick.scores.outcome import Outcome
from histopick.scores.scorer import Predictions, score
from histopick.slides.places import heat_map, places_from_csv

HEAT_MAPS = 4


@dataclass(frozen=True)
class BagsOnDisk(Sequence[Array]):
    files: Sequence[Callable[[], Path]]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, item: Any) -> Any:
        return np.load(self.files[item](), mmap_mode="c")  # torch wants it writable


def embed_slide(task: Task, shards: Sequence[Shard]) -> Array:
    """Embed a slide as (tiles, width), in half precision, since a study's bags take gigabytes."""

    def embed(tiles: Array) -> Array:
        return task.embedder.class_tokens(tiles, task.advance).astype(np.float16)

    pieces = [Piece(None, shard.count, partial(task.dataset.read, shard)) for shard in shards]
    return np.concatenate(task.embedded(pieces, embed))


def evaluate(task: Task, settings: SlideSettings) -> Outcome:
    dataset = task.dataset
    outcome, attention = slide_probe(
        BagsOnDisk(task.bags),
        dataset.index,
        settings,
        task.seed,
        task.advance,
        task.scratch,
        task.device,
    )
    for number, (item, weights) in enumerate(attention.items(), start=1):
        slide = dataset.manifest.slides[item]
        places = places_from_csv(dataset.local_path(slide.coordinates).read_bytes())
        caption = f"{slide.name}: {(dataset.index.labels or [])[item]}"
        outcome.files[f"attention-{number}.jpg"] = heat_map(
            dataset.local_path(slide.thumbnail), slide.scale, places, weights, caption
        )
    return outcome


def slide_probe(
    features: Sequence[Array],
    index: Index,
    settings: SlideSettings,
    seed: int,
    advance: Callable[[float], None] = lambda splits: None,
    kept: Callable[[str, Callable[[], Array]], Array] = lambda name, compute: compute(),
    device: torch.device = CPU,
) -> tuple[Outcome, dict[int, Array]]:
    """Score the slide task, with the attention on a few test slides. `kept` saves each split."""
    splits = slide_splits(index, settings, seed)
    bags, attention = Bags(features, device), {}

    def predict(number: int, parts: Partition) -> Array:
        head = fit_attention_head(bags, parts, settings, partial(advance, 0)).head
        if number == 0:
            attention.update({item: head.weights(bags[item]) for item in _of_each_class(parts)})
        return np.exp(head.log_probabilities(bags, parts.test))

    repeats = []
    for number, parts in enumerate(splits):
        compute = partial(predict, number, parts)
        probabilities = np.array(kept(f"split {number}", compute) if number else compute())
        values = {"labels": parts.labels[parts.test], "probabilities": probabilities}
        repeats.append(Predictions(parts.test, values))
        advance(1)
    outcome = score(repeats, {"auc": mean_auc}, index.groups, seed, pooled=True, sites=index.sites)
    outcome.details |= {"classes": splits[0].classes, "slides": len(features)}
    return outcome, attention


def _of_each_class(parts: Partition) -> list[int]:
    by_class = [parts.test[parts.labels[parts.test] == c] for c in range(len(parts.classes))]
    most = max(1, HEAT_MAPS // len(by_class))
    return [int(item) for members in by_class for item in members[:most]][:HEAT_MAPS]
