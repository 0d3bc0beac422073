"""The measures that need no labels: the rank metrics, and two diagnostics that have no vote."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch.nn.functional as F
from sklearn.preprocessing import normalize
from torch import Tensor

from histopick import rank
from histopick._utils.arrays import Array, Tiles
from histopick.datasets.augment import Augmentation
from histopick.errors import InputError
from histopick.evaluation.task import Piece, Task
from histopick.methods.classifier import nearest
from histopick.schemas.datasets import Shard
from histopick.schemas.settings import LidarSettings, LocalitySettings, RankSettings, StainSettings
from histopick.scores.outcome import Outcome

VIEWS_AT_ONCE = 500
# The optical densities of haematoxylin and eosin in red, green and blue (Ruifrok and Johnston).
_STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]])
_BASIS = np.vstack([_STAINS, np.cross(*_STAINS)])


def rankme(task: Task, settings: RankSettings) -> Outcome:
    features = task.class_tokens(settings.tiles)
    return Outcome({"rankme": rank.rankme(features)}, {"tiles": len(features)})


def alpha_req(task: Task, settings: RankSettings) -> Outcome:
    features = task.class_tokens(settings.tiles)
    eigenvalues = rank.covariance_eigenvalues(features)
    warning = rank.small_sample_warning(*features.shape)
    return Outcome(
        {"alpha_req": rank.decay_exponent(eigenvalues, len(features))},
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
        {"lidar": rank.lidar(views)},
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


def stain_stability(task: Task, settings: StainSettings) -> Outcome:
    """Measure how often a restained tile's nearest original is its own.

    A cosine would reward collapse.
    """

    def tiles(shard: Shard, count: int) -> Array:
        random = np.random.default_rng([task.seed, int(shard.digest[:8], 16)])
        amounts = 1 + random.uniform(-settings.spread, settings.spread, (count, 2))
        return np.stack([*map(restained, task.dataset.read(shard, np.arange(count)), amounts)])

    originals = task.class_tokens(settings.tiles)
    pieces = _pieces(task, settings.tiles, ["restained", settings.spread, task.seed], tiles)
    found = nearest(originals, np.concatenate(task.embedded(pieces)), 1, task.device)[0][:, 0]
    share = float(np.mean(found == np.arange(len(found))))
    return Outcome({"stain_stability": share}, {"tiles": len(found)})


def patch_locality(task: Task, settings: LocalitySettings) -> Outcome:
    """Measure the mean cosine of the class token and the patch tokens.

    It rises as they lose their own.
    """

    def mean_direction(images: Tensor) -> Tensor:
        patches = task.embedder.encoder.token_maps(images, normed=True)[-1]
        return F.normalize(patches.float(), dim=-1).mean(dim=(1, 2))

    def tiles(shard: Shard, count: int) -> Array:
        return task.dataset.read(shard, np.arange(count))

    pooled, pieces = (
        task.class_tokens(settings.tiles),
        _pieces(task, settings.tiles, ["patches"], tiles),
    )
    patches = np.concatenate(
        task.embedded(pieces, lambda batch: task.embedder.run(mean_direction, batch, task.advance))
    )
    if pooled.shape[1] not in (patches.shape[1], 2 * patches.shape[1]):
        raise InputError("This model projects its features, so it has no patch_locality.")
    # Where the patches' mean is appended, the class token comes first.
    cosines = (normalize(pooled[:, : patches.shape[1]]) * patches).sum(axis=1)
    return Outcome({"patch_locality": float(cosines.mean())}, {"tiles": len(cosines)})


def restained(tile: Array, amounts: Array) -> Array:
    """Multiply a tile's haematoxylin and its eosin by the two amounts."""
    change = (np.linalg.inv(_BASIS) * [*amounts, 1] @ _BASIS).astype(np.float32)
    density = -np.log((tile.astype(np.float32) + 1) / 256)
    return np.asarray((256 * np.exp(-density @ change) - 1).round().clip(0, 255), np.uint8)


def _pieces(
    task: Task, wanted: int, content: list[object], tiles: Callable[[Shard, int], Array]
) -> list[Piece]:
    pieces, left = [], wanted
    for shard in task.dataset.manifest.shards_for(wanted):
        count, left = min(shard.count, left), left - shard.count
        pieces.append(Piece([*content, shard.digest, count], count, partial(tiles, shard, count)))
    return pieces
