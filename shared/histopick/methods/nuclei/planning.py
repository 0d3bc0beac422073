"""What the registry needs to know of the nuclei benchmark, without torch."""

import math
import re
from collections.abc import Iterable, Iterator
from itertools import product

import numpy as np

from histopick._utils.arrays import Array
from histopick.datasets.splits import Partition, repeated_splits, warnings_of
from histopick.schemas.datasets import TILE_SIZE, Index, Manifest
from histopick.schemas.settings import NucleiSettings

# Work is counted in forward passes of a ViT-S, of which a training tile costs about this many.
PAPER_TILE_WORK = 30
TOKEN_STAGE = "token maps"
DECODER_STAGE = "decoder"  # its time does not depend on the encoder


def variants(
    name: str, settings: NucleiSettings, manifest: Manifest
) -> Iterator[tuple[str, NucleiSettings, float | None]]:
    """Yield each benchmark that a dataset gives, with its µm/px. PanNuke gives two."""
    unused = "paper" if settings.decoder == "light" else "light"
    # What has no effect must not tell two protocols apart.
    mixed = (settings.decoder == "paper" and settings.mixed_precision) or None
    plain = {unused: getattr(NucleiSettings(), unused), "mixed_precision": mixed}
    settings = settings.model_copy(update=plain)
    if manifest.layout != "pannuke":
        yield name, settings, manifest.mpp and manifest.mpp * settings.shrink
        return
    named = re.search(r"(20|40)x?$", name, re.I)
    for power, shrink in (("20", 2), ("40", 1)):
        if named is None or named[1] == power:
            view = settings.model_copy(update={"crop": TILE_SIZE, "shrink": shrink})
            yield (
                name if named else f"{name}_{power}x",
                view,
                manifest.mpp and manifest.mpp * shrink,
            )


def splits(index: Index, settings: NucleiSettings, seed: int) -> list[Partition]:
    return repeated_splits(index, settings, seed, validate=settings.decoder == "paper")


def check(index: Index, settings: NucleiSettings, seed: int) -> list[str]:
    return warnings_of(splits(index, settings, seed))


def work(settings: NucleiSettings, manifest: Manifest) -> dict[str, int]:
    shards = manifest.shards_for(settings.tiles)
    share = manifest.sample_size(settings.tiles) / sum(shard.count for shard in shards)
    shapes = [
        (shard.count * share, [min(n, settings.crop or n) // settings.shrink for n in shard.size])
        for shard in shards
    ]
    if settings.decoder == "light":
        pixels = sum(count * math.prod(shape) for count, shape in shapes)
        encoding = math.ceil(pixels * (settings.light.zoom / TILE_SIZE) ** 2)
        decoding: float = settings.light.steps
    else:
        paper = settings.paper
        tiles = sum(n * len(corners(tuple(shape), TILE_SIZE, paper.overlap)) for n, shape in shapes)
        tested = manifest.splits.get("test", 0) / manifest.count or settings.test_share
        trained = (1 - tested) * (1 - settings.validation_share)
        encoding, decoding = 0, tiles * PAPER_TILE_WORK * (trained * paper.epochs + tested / 3)
    decoding *= settings.repeats or 1
    scale = f"at 1/{settings.shrink}"
    return {f"{TOKEN_STAGE} {scale}": encoding, f"{DECODER_STAGE} {scale}": math.ceil(decoding)}


def corners(shape: tuple[int, ...], side: int, overlap: float) -> list[tuple[int, int]]:
    """Return the tiles' top left corners. The last of a row or column ends at the image's edge."""
    stride = max(1, round(side * (1 - overlap)))
    tops, lefts = (
        [*range(0, last, stride), last] for n in shape[:2] for last in [max(0, n - side)]
    )
    return list(product(tops, lefts))


def blend(tiles: Iterable[tuple[tuple[int, int], Array]], shape: tuple[int, int, int]) -> Array:
    """Return a (channels, H, W) mean of (corner, maps) that trusts each tile most at its centre."""
    total, weights = np.zeros(shape, np.float32), np.zeros(shape[1:], np.float32)
    for (top, left), maps in tiles:
        side = maps.shape[-1]
        ramp = np.bartlett(side + 2)[1:-1]  # never 0, since an image's edge has only one tile
        weight = np.outer(ramp, ramp)
        total[:, top : top + side, left : left + side] += maps * weight
        weights[top : top + side, left : left + side] += weight
    return total / weights
