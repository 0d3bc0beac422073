"""The rank metrics of a checkpoint on packed tiles."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from sklearn.preprocessing import normalize
from torch import nn

from histopick.arrays import Array
from histopick.datasets.augment import Augmentation
from histopick.environment import cores
from histopick.evaluation.task import Task
from histopick.rank import metrics, spectra
from histopick.schemas.datasets import Shard
from histopick.schemas.settings import LidarSettings, RankSettings
from histopick.scores.outcome import Outcome

VIEWS_AT_ONCE = 500


def rankme(task: Task, settings: RankSettings) -> Outcome:
    features = task.class_tokens(settings.tiles)
    return Outcome({"rankme": metrics.rankme(features)}, {"tiles": len(features)})


def alpha_req(task: Task, settings: RankSettings) -> Outcome:
    features = task.class_tokens(settings.tiles)
    eigenvalues = spectra.covariance_eigenvalues(features)
    warning = metrics.small_sample_warning(*features.shape)
    return Outcome(
        {"alpha_req": metrics.decay_exponent(eigenvalues, len(features))},
        {"tiles": len(features)},
        samples={"eigenvalues": eigenvalues},
        warnings=[warning] if warning else [],
    )


def lidar(task: Task, settings: LidarSettings) -> Outcome:
    head = task.model.head()
    remaining = task.dataset.manifest.sample_size(settings.tiles)
    step = max(1, VIEWS_AT_ONCE // settings.views)
    pieces = []
    for shard in task.dataset.manifest.shards_for(settings.tiles):
        count = min(shard.count, remaining)
        remaining -= count
        for start in range(0, count, step):
            rows = range(start, min(start + step, count))
            content = ["views", shard.digest, rows.start, rows.stop, settings.views, task.seed]
            compute = partial(_embedded_views, task, head, shard, rows, settings.views)
            pieces.append(task.cached(content, len(rows) * settings.views, compute))
    views = np.concatenate(pieces)
    no_head = "LiDAR was measured on the class token where a file has no projection head."
    return Outcome(
        {"lidar": metrics.lidar(views)},
        {"tiles": len(views)},
        warnings=[no_head] if head is None else [],
        variant="class token" if head is None else "head",
    )


def _embedded_views(
    task: Task, head: nn.Module | None, shard: Shard, rows: range, views: int
) -> Array:
    """(tiles, views, width), of unit length. A tile has the same views for every checkpoint."""
    tiles, augment = task.dataset.tiles(shard), Augmentation()

    def views_of(row: int) -> Array:
        random = np.random.default_rng([task.seed, int(shard.digest[:8], 16), row])
        return np.stack([augment(tiles[row], random) for _ in range(views)])

    with ThreadPoolExecutor(cores()) as pool:
        batch = np.concatenate(list(pool.map(views_of, rows)))
    features: Array = normalize(task.embedder.class_tokens(batch, task.advance, head))
    return features.reshape(len(rows), views, -1)
