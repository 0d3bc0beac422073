"""The rank metrics of a checkpoint on packed tiles."""

from functools import partial

import numpy as np
from sklearn.preprocessing import normalize

from histopick._utils.arrays import Array, Tiles
from histopick.datasets.augment import Augmentation
from histopick.evaluation.task import Piece, Task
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
        count, tiles = min(shard.count, remaining), task.dataset.tiles(shard)
        remaining -= count
        for start in range(0, count, step):
            rows = range(start, min(start + step, count))
            content = ["views", shard.digest, rows.start, rows.stop, settings.views, task.seed]
            make = partial(_views, tiles, shard, rows, settings.views, task.seed)
            pieces.append(Piece(content, len(rows) * settings.views, make))

    def embed(batch: Array) -> Array:
        """Return (tiles, views, width) embeddings of unit length."""
        features: Array = normalize(task.embedder.class_tokens(batch, task.advance, head))
        return features.reshape(-1, settings.views, features.shape[1])

    views = np.concatenate(task.embedded(pieces, embed))
    no_head = (
        "LiDAR was measured on the class token, because the checkpoint has no projection head."
    )
    return Outcome(
        {"lidar": metrics.lidar(views)},
        {"tiles": len(views)},
        warnings=[no_head] if head is None else [],
        variant="class token" if head is None else "head",
    )


def _views(tiles: Tiles, shard: Shard, rows: range, views: int, seed: int) -> Array:
    """Augment the tiles. A tile has the same views for every checkpoint."""
    augment = Augmentation()
    made = np.empty((len(rows), views, augment.size, augment.size, 3), np.uint8)
    for own, row in zip(made, rows, strict=True):
        tile, random = tiles[row], np.random.default_rng([seed, int(shard.digest[:8], 16), row])
        for view in own:
            view[:] = augment(tile, random)
    return made.reshape(-1, *made.shape[2:])
