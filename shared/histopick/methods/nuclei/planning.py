"""What the registry needs to know of the nuclei benchmark, without torch."""

import math
import re
from collections.abc import Iterator

from histopick.datasets.splits import Partition, repeated_splits, warnings_of
from histopick.methods.nuclei.tiling import corners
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
