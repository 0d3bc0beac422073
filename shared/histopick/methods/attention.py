"""The attention benchmark, for labelled images that are many tiles large, such as BACH's."""

from functools import partial

import numpy as np
import torch

from histopick._utils.arrays import Array
from histopick.datasets.splits import Partition, repeated_splits
from histopick.encoders.placement import CPU
from histopick.evaluation.task import Piece, Task
from histopick.methods.attention_head import fit_attention_head
from histopick.methods.bags import Bags
from histopick.methods.classifier import decisions, score_decisions
from histopick.schemas.datasets import Index, Shard
from histopick.schemas.settings import AttentionSettings
from histopick.scores.classification import METRICS
from histopick.scores.outcome import Outcome
from histopick.scores.scorer import Predictions


def evaluate(task: Task, settings: AttentionSettings) -> Outcome:
    shards = task.dataset.manifest.shards_for(settings.tiles)
    bags = task.embedded([_bag(task, shard, settings.tiles_per_image) for shard in shards])
    return attention_probe(bags, task.index(settings.tiles), settings, task.seed, task.device)


def attention_probe(
    features: list[Array],
    index: Index,
    settings: AttentionSettings,
    seed: int,
    device: torch.device = CPU,
) -> Outcome:
    bags = Bags(features, device)
    repeats = [_predict(bags, parts, settings) for parts in repeated_splits(index, settings, seed)]
    return score_decisions(repeats, METRICS, index, seed)


def _predict(bags: Bags, parts: Partition, settings: AttentionSettings) -> Predictions:
    fit = fit_attention_head(bags, parts, settings)
    validation, test = (
        np.exp(fit.head.log_probabilities(bags, items)) for items in (parts.tuning, parts.test)
    )
    return decisions(parts, validation, test, weight_decay=fit.weight_decay, epochs=fit.epochs)


def _bag(task: Task, shard: Shard, most: int | None) -> Piece:
    """Return an image's tiles, or a seeded draw of them."""
    random = np.random.default_rng([task.seed, int(shard.digest[:8], 16)])
    rows = np.sort(random.permutation(shard.count)[:most])
    read = partial(task.dataset.read, shard, rows)
    return Piece(["bag", shard.digest, rows.tolist()], len(rows), read)
