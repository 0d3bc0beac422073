"""The paper's decoder, which is CellViT's U shape without its class branch, and its training."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from histopick._utils.arrays import Array
from histopick.datasets.splits import Partition
from histopick.encoders.embedding import autocast, padded, window_side
from histopick.evaluation.task import Task
from histopick.methods.nuclei import instances, planning
from histopick.methods.nuclei.planning import PAPER_TILE_WORK
from histopick.methods.nuclei.samples import DECODER_PATCH, Samples, offset_targets
from histopick.methods.nuclei.training import Training, offset_loss
from histopick.schemas.datasets import TILE_SIZE
from histopick.schemas.settings import PaperDecoderSettings, Precision

T = TypeVar("T")
Tile = tuple[int, int, int]  # an item, and a top left corner in it


class CellViTDecoder(nn.Module):
    """The image and three token maps are brought to 1, 1/2, 1/4 and 1/8 of the image's size.

    Each branch climbs from the deepest token map, and takes one of those in at each doubling.
    """

    def __init__(self, token_widths: Sequence[int], width: int) -> None:
        super().__init__()
        widths = [8 * width, 4 * width, 2 * width, width]  # from 1/8 to full size
        deepest, *shallower = reversed(token_widths)
        paths = (widths[:1], widths[1:2] * 2, [widths[1], widths[2], widths[2]])
        self.skips = nn.ModuleList(
            nn.Sequential(*(_doubling(a, b) for a, b in pairwise([token_width, *path])))
            for token_width, path in zip(shallower, paths, strict=True)
        )
        self.pixels = _convolutions(3, max(1, width // 2), width)
        self.foreground = _Branch(deepest, widths, outputs=1)
        self.offsets = _Branch(deepest, widths, outputs=2)

    def forward(self, images: Tensor, token_maps: Sequence[Tensor]) -> Tensor:
        """Map (N, 3, H, W) and four (N, rows, columns, D), shallowest first, to (N, 3, H, W).

        The channels are the foreground's logit and the horizontal and vertical offsets.
        """
        grid = [side // DECODER_PATCH for side in images.shape[2:]]
        maps = [tokens.permute(0, 3, 1, 2).float() for tokens in reversed(token_maps)]
        deepest, *shallower = (F.interpolate(m, grid, mode="bilinear") for m in maps)
        skips = [skip(tokens) for skip, tokens in zip(self.skips, shallower, strict=True)]
        skips.append(self.pixels(images))
        return torch.cat([self.foreground(deepest, skips), self.offsets(deepest, skips)], dim=1)


class _Branch(nn.Module):
    def __init__(self, token_width: int, widths: list[int], outputs: int) -> None:
        super().__init__()
        self.doublings = nn.ModuleList(
            nn.ConvTranspose2d(a, b, 2, stride=2) for a, b in pairwise([token_width, *widths])
        )
        self.merges = nn.ModuleList(_convolutions(2 * width, width, width) for width in widths)
        self.output = nn.Conv2d(widths[-1], outputs, 1)

    def forward(self, features: Tensor, skips: Sequence[Tensor]) -> Tensor:
        for double, merge, skip in zip(self.doublings, self.merges, skips, strict=True):
            features = merge(torch.cat([skip, double(features)], dim=1))
        maps: Tensor = self.output(features)
        return maps


def _convolutions(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


def _doubling(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.ConvTranspose2d(inputs, outputs, 2, stride=2), _convolutions(outputs, outputs)
    )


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
            for batch in self._batches(planning.corners(whole.shape, side, self.settings.overlap)):
                maps = self._predict(
                    np.stack([whole[y : y + side, x : x + side] for y, x in batch])
                )
                maps[:, 0].sigmoid_()
                self.task.advance(len(batch) * PAPER_TILE_WORK / 3)
                yield from zip(batch, maps.cpu().numpy(), strict=True)

        maps = planning.blend(tile_maps(), (3, whole.shape[0], whole.shape[1]))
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
            for top, left in planning.corners(
                self.samples.shape(item), self.side, self.settings.overlap
            )
        ]

    def _batches(self, things: Sequence[T]) -> Iterator[Sequence[T]]:
        size = self.settings.batch
        return (things[start : start + size] for start in range(0, len(things), size))
