"""The crops of each step. They depend on the seed and the step, not on how the work is shared."""

import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from histopick._utils.arrays import Tiles
from histopick.datasets.augment import multi_crop
from histopick.datasets.packed import open_tiles
from histopick.schemas.datasets import Shard
from histopick.schemas.training import TrainSettings

WINDOW_SHARDS = 256  # whose tiles are shuffled together; about 10 GB
FETCH_THREADS = 4


class Draw(NamedTuple):
    file: Path
    shard: Shard
    row: int
    seed: tuple[int, ...]


@dataclass
class Draws:
    """The tiles of one process, a step at a time. An epoch drops its last, partial batch."""

    settings: TrainSettings
    shards: Sequence[Shard]
    fetch: Callable[[str], Path]
    first_step: int
    rank: int = 0
    processes: int = 1

    def __iter__(self) -> Iterator[list[Draw]]:
        batch = self.settings.batch
        per_epoch = sum(shard.count for shard in self.shards) // batch
        for epoch in range(self.first_step // per_epoch, self.settings.epochs):
            done = max(0, self.first_step - epoch * per_epoch)
            draws = chain.from_iterable(self._windows(epoch, skip=done * batch))
            for _ in range(done, per_epoch):
                yield list(islice(draws, batch))[self.rank :: self.processes]

    def _windows(self, epoch: int, skip: int) -> Iterator[list[Draw]]:
        seed = self.settings.seed
        order = np.random.default_rng([seed, epoch]).permutation(len(self.shards))
        parts = np.array_split(order, -(len(order) // -WINDOW_SHARDS))
        sizes = [sum(self.shards[n].count for n in part) for part in parts]
        pool = ThreadPoolExecutor(FETCH_THREADS)
        fetching = lru_cache(2)(
            lambda i: {n: pool.submit(self.fetch, self.shards[n].digest) for n in parts[i].tolist()}
        )
        try:
            for i, size in zip(count(), sizes):
                if skip < size:
                    files = {n: future.result() for n, future in fetching(i).items()}
                    if i + 1 < len(parts):
                        fetching(i + 1)  # while this window is trained on
                    draws = [
                        Draw(file, self.shards[n], row, (seed, epoch, n, row))
                        for n, file in files.items()
                        for row in range(self.shards[n].count)
                    ]
                    shuffle = np.random.default_rng([seed, epoch, i + 1]).permutation(size)
                    yield [draws[place] for place in shuffle[skip:]]
                skip = max(0, skip - size)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


class Crops(Dataset[list[Tensor]]):
    def __init__(self, settings: TrainSettings) -> None:
        augmentations = multi_crop(settings.crops)
        self._groups = [group for group in (augmentations[:2], augmentations[2:]) if group]
        self._open: dict[Path, Tiles] = {}

    def __getitem__(self, draws: list[Draw]) -> list[Tensor]:
        """Return the global crops and the local ones, each (views, tiles, side, side, 3) uint8."""
        crops = [
            np.empty((len(group), len(draws), group[0].size, group[0].size, 3), np.uint8)
            for group in self._groups
        ]
        for number, draw in enumerate(draws):
            tile, random = self._tiles(draw)[draw.row], np.random.default_rng(draw.seed)
            for group, views in zip(self._groups, crops, strict=True):
                for augment, view in zip(group, views, strict=True):
                    view[number] = augment(tile, random)
        return [torch.from_numpy(views) for views in crops]

    def _tiles(self, draw: Draw) -> Tiles:
        if draw.file not in self._open:
            if len(self._open) > WINDOW_SHARDS:  # each mapped file holds a descriptor
                self._open.clear()
            self._open[draw.file] = open_tiles(draw.file, draw.shard)
        return self._open[draw.file]


def batches(draws: Draws, loaders: int) -> Iterator[list[Tensor]]:
    loader = DataLoader(
        Crops(draws.settings),
        batch_size=None,
        sampler=draws,
        num_workers=loaders,
        # A fork would inherit the locks of the embedded server's threads.
        multiprocessing_context="spawn" if loaders else None,
        worker_init_fn=_start_loader,
        pin_memory=torch.cuda.is_available(),
    )
    return iter(loader)


def _start_loader(_: int) -> None:
    cv2.setNumThreads(0)
    sys.excepthook = _unless_trainer_is_gone


def _unless_trainer_is_gone(kind: type[BaseException], *details: Any) -> None:
    """Hide the error that multiprocessing reports if the trainer stops while it takes a batch."""
    if not issubclass(kind, ConnectionError | EOFError):
        sys.__excepthook__(kind, *details)
