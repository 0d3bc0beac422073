"""A device that takes 1 ms a tile and no CPU, behind the worker of a GPU.

As with CUDA, a batch is queued at once, and the caller waits only when it fetches the features.
All else is real: reading weights and tiles, LiDAR's views, the staging copy, heads and the queue.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

SECONDS_A_TILE, WIDTH = 0.001, 384


def install() -> None:
    import numpy as np
    import torch

    from histopick.encoders.embedding import BATCH_TILES, Embedder
    from histopick_worker import evaluate

    log = Path(os.environ["STAND_IN_LOG"])
    mixing = np.random.default_rng(0).normal(size=(48, WIDTH)).astype(np.float32)
    noise = np.random.default_rng(1).normal(size=(BATCH_TILES["cuda"], WIDTH)).astype(np.float32)

    def run(
        self: Embedder, model: object, tiles: np.ndarray, on_tiles: Callable[[int], None]
    ) -> np.ndarray:
        done_at = 0.0

        def apply(batch: np.ndarray) -> torch.Tensor:
            nonlocal done_at
            self._to_device(batch)
            looks = batch[:, ::56, ::56].reshape(len(batch), -1) / np.float32(255)
            started, seconds = max(time.time(), done_at), len(batch) * SECONDS_A_TILE
            done_at = started + seconds
            print(started, seconds, file=file)
            on_tiles(len(batch))
            return torch.from_numpy(looks @ mixing + noise[: len(batch)])

        self.batch_tiles = BATCH_TILES["cuda"]
        with FileLock(log.with_suffix(".lock")), log.open("a") as file:  # there is one device
            features = torch.cat([*self._in_turn(apply, tiles)]).numpy()
            time.sleep(max(0, done_at - time.time()))
        return features

    Embedder.run = run
    evaluate.worker_device = lambda pool: torch.device("cpu")
