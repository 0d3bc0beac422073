"""What each stage of an evaluation costs on this machine, from a few seconds of timing."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from histopick import encoders
from histopick._utils.arrays import Array
from histopick._utils.environment import cores
from histopick.datasets.augment import Augmentation
from histopick.encoders.embedding import Embedder, best_device
from histopick.encoders.weights import EncoderWeights
from histopick.evaluation.methods import PATCH_TOKENS
from histopick.methods.nuclei.planning import DECODER_STAGE, TOKEN_STAGE
from histopick.schemas.datasets import TILE_SIZE
from histopick.schemas.settings import EncoderSettings, Pool, Precision

TIMING_SECONDS = 0.7


@dataclass(frozen=True)
class Costs:
    embedder: Embedder

    def seconds(self, jobs: Sequence[Mapping[str, int]]) -> float:
        work = sum(map(Counter, jobs), Counter[str]())
        decoding = sum(amount for stage, amount in work.items() if stage.startswith(DECODER_STAGE))
        total = (sum(work.values()) - decoding) * _pass_seconds(self.embedder)
        if decoding:  # which is counted in passes of a ViT-S
            unit = Embedder(encoders.create("vit_small").eval(), device=self.embedder.device)
            total += decoding * _pass_seconds(unit)
        if views := work.get("views"):
            augment, random, tile = Augmentation(), np.random.default_rng(0), _tiles(1)[0]
            total += views * _seconds_each(lambda: augment(tile, random)) / cores()
        return total

    def disk_bytes(self, jobs: Sequence[Mapping[str, int]]) -> int:
        """Estimate the disk.

        Features are kept, and patch tokens only until their benchmark is scored.
        """
        stages = [stage for job in jobs for stage in job.items()]
        dense = (TOKEN_STAGE, PATCH_TOKENS)
        kept = sum(n for stage, n in stages if not stage.startswith((DECODER_STAGE, *dense)))
        size = kept * self.embedder.class_tokens(_tiles(1)).nbytes
        maps = (
            n / (4 if stage == PATCH_TOKENS else 1)
            for stage, n in stages
            if stage.startswith(dense)
        )
        if passing := round(max(maps, default=0)):
            tokens = (TILE_SIZE // self.embedder.encoder.stride) ** 2
            size += passing * tokens * 2 * sum(self.embedder.map_widths())  # in float16
        return size


def measure_costs(
    weights: EncoderWeights, overrides: EncoderSettings, precision: Precision, pool: Pool
) -> Costs:
    device = best_device(pool)
    can_run = precision != "float16" or device.type == "cuda"
    return Costs(weights.embedder(overrides, precision if can_run else "float32", device))


def _pass_seconds(embedder: Embedder) -> float:
    tiles = _tiles(embedder.batch_tiles * embedder.threads)
    return _seconds_each(lambda: embedder.class_tokens(tiles)) / len(tiles)


def _tiles(count: int) -> Array:
    return np.random.default_rng(0).integers(
        256, size=(count, TILE_SIZE, TILE_SIZE, 3), dtype=np.uint8
    )


def _seconds_each(work: Callable[[], object]) -> float:
    work()  # warms up
    started, count = time.monotonic(), 0
    while (elapsed := time.monotonic() - started) < TIMING_SECONDS:
        work()
        count += 1
    return elapsed / count
