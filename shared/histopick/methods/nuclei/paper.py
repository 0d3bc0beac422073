"""Train the paper's decoder on overlapping tiles, and segment whole images with it."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from histopick._utils.arrays import Array
from histopick.datasets.splits import Partition
from histopick.encoders.placement import autocast
from histopick.encoders.token_grids import padded, window_side
from histopick.evaluation.task import Task
from histopick.methods.nuclei import instances, tiling
from histopick.methods.nuclei.cellvit import CellViTDecoder
from histopick.methods.nuclei.losses import offset_loss
from histopick.methods.nuclei.planning import PAPER_TILE_WORK
from histopick.methods.nuclei.samples import Samples
from histopick.methods.nuclei.targets import offset_targets
from histopick.methods.nuclei.training import Training
from histopick.schemas.datasets import TILE_SIZE
from histopick.schemas.settings import PaperDecoderSettings, Precision

T = TypeVar("T")
Tile = tuple[int, int, int]  # an item, and a top left corner in it


class PaperSegmenter:
    def __init__(
        self,
        task: Task,
        samples: Samples,
        settings: PaperDecoderSettings,
        seed: int,
        precision: Precision = "float32",
    ) -> None:
        self.task, self.samples, self.settings, self.seed = task, samples, settings, seed
        torch.manual_seed(seed)
        self.decoder = CellViTDecoder(task.embedder.map_widths(), settings.width)
        self.decoder.to(task.embedder.device).eval()
        self.dtype = getattr(torch, precision)
        if self.dtype != torch.float32:  # the layout that tensor cores work in
            self.decoder.to(memory_format=torch.channels_last)
        self.side = window_side(samples.longest_side, TILE_SIZE, samples.multiple)
        self._whole = lru_cache(maxsize=64)(self._with_targets)

    def fit(self, parts: Partition) -> None:
        self.training(parts).run(self.decoder, self.task, self.seed)

    def training(self, parts: Partition) -> Training:
        settings, seed = self.settings, self.seed
        train, validation = self._tiles(parts.train), self._tiles(parts.tuning)
        per_epoch = math.ceil(len(train) / settings.batch)

        def loss(step: int) -> Tensor:
            epoch, number = divmod(step, per_epoch)
            order = np.random.default_rng([seed, epoch]).permutation(len(train))
            return self._loss([train[i] for i in np.array_split(order, per_epoch)[number]])

        @torch.no_grad()
        def validation_loss() -> float:
            batches = self._batches(validation)
            return sum(self._loss(tiles).item() * len(tiles) for tiles in batches) / len(validation)

        return Training(
            steps=settings.epochs * per_epoch,
            learning_rate=settings.learning_rate,
            weight_decay=settings.weight_decay,
            loss=loss,
            work_per_step=PAPER_TILE_WORK * len(train) / per_epoch,
            validation_loss=validation_loss if validation else None,
            validate_every=per_epoch,
            scales_gradients=self.dtype == torch.float16,
        )

    @torch.no_grad()
    def segment(self, image: Array, scale: instances.Scale) -> Array:
        whole, side = padded(image, self.side, self.side), self.side

        def tile_maps() -> Iterator[tuple[tuple[int, int], Array]]:
            for batch in self._batches(tiling.corners(whole.shape, side, self.settings.overlap)):
                maps = self._predict(
                    np.stack([whole[y : y + side, x : x + side] for y, x in batch])
                )
                maps[:, 0].sigmoid_()
                self.task.advance(len(batch) * PAPER_TILE_WORK / 3)
                yield from zip(batch, maps.cpu().numpy(), strict=True)

        maps = tiling.blend(tile_maps(), (3, whole.shape[0], whole.shape[1]))
        maps = maps[:, : image.shape[0], : image.shape[1]]
        return instances.from_offsets(maps[0], maps[1:], scale)

    def _predict(self, tiles: Array) -> Tensor:
        embedder = self.task.embedder
        images = embedder.encoder.normalise(torch.from_numpy(tiles).to(embedder.device))
        with embedder.frozen():
            token_maps = embedder.encoder.token_maps(images, normed=False)
        with autocast(embedder.device, self.dtype):
            maps: Tensor = self.decoder(images, token_maps)
        return maps.float()

    def _loss(self, tiles: Sequence[Tile]) -> Tensor:
        images, targets = [], []
        for item, top, left in tiles:
            window = np.s_[top : top + self.side, left : left + self.side]
            image, target = self._whole(item)
            images.append(image[window])
            targets.append(target[window])
        predicted = self._predict(np.stack(images))
        return offset_loss(
            predicted, torch.from_numpy(np.stack(targets)).permute(0, 3, 1, 2).to(predicted)
        )

    def _with_targets(self, item: int) -> tuple[Array, Array]:
        """Make targets from the whole image, so a nucleus that a tile cuts keeps its centre."""
        image, labels = self.samples[item]
        target = np.dstack([labels > 0, *offset_targets(labels)])
        extra = [(0, max(0, self.side - length)) for length in labels.shape]
        # White glass, since a mirrored nucleus would need mirrored offsets.
        return np.pad(image, [*extra, (0, 0)], constant_values=255), np.pad(
            target, [*extra, (0, 0)]
        )

    def _tiles(self, items: Array) -> list[Tile]:
        return [
            (item, top, left)
            for item in items.tolist()
            for top, left in tiling.corners(
                self.samples.shape(item), self.side, self.settings.overlap
            )
        ]

    def _batches(self, things: Sequence[T]) -> Iterator[Sequence[T]]:
        size = self.settings.batch
        return (things[start : start + size] for start in range(0, len(things), size))
