"""A device that takes 1 ms a tile and no CPU, behind the worker of a GPU.

All else is real: reading weights and tiles, LiDAR's views, the staging copy, heads and the ledger.
"""

import os
import time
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

    def run(self, model, tiles, on_tiles):
        def apply(batch):
            self._to_device(batch)
            with FileLock(log.with_suffix(".lock")), log.open("a") as file:  # there is one device
                started = time.time()
                looks = batch[:, ::56, ::56].reshape(len(batch), -1) / np.float32(255)
                features = torch.from_numpy(looks @ mixing + noise[: len(batch)])
                time.sleep(max(0, started + len(batch) * SECONDS_A_TILE - time.time()))
                print(started, len(batch) * SECONDS_A_TILE, file=file)
            on_tiles(len(batch))
            return features

        self.batch_tiles = BATCH_TILES["cuda"]
        return torch.cat([*self._in_turn(apply, tiles)]).numpy()

    Embedder.run = run
    evaluate.worker_device = lambda pool: torch.device("cpu")
