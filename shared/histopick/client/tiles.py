"""Every tile of a folder or a registered dataset, a batch at a time."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from histopick._utils.arrays import Array
from histopick.client.api import Api
from histopick.client.datasets import locate
from histopick.datasets import audit
from histopick.datasets.decoding import Decoder
from histopick.datasets.layouts import read_dataset
from histopick.datasets.listing import Sample
from histopick.datasets.packed import open_tiles
from histopick.datasets.packing import SHARD_TILES
from histopick.errors import InputError
from histopick.evaluation.drafting import Data
from histopick.schemas.datasets import DatasetInfo

Batches = Iterator[tuple[list[str], Array]]  # paths, and their (n, 224, 224, 3) tiles


def tile_batches(api: Api, data: Data, skip_corrupt: bool) -> tuple[int, Batches]:
    """Return how many tiles there are, and the tiles."""
    found = locate(api, data)
    if isinstance(found, DatasetInfo):
        if found.manifest.kind not in ("tiles", "classes"):
            raise InputError(
                f"The dataset {found.name} holds large images, not tiles. Give a folder."
            )
        if found.manifest.unpacked or found.manifest.training:
            api.reporter.note(
                f"Only the {found.count:,} tiles that {found.name} holds for evaluation are "
                "embedded. To embed every tile, give a folder."
            )
        for warning in found.manifest.about.warnings:
            api.reporter.note(warning)
        return found.count, _from_dataset(api, found)
    sample = read_dataset(found, labelled=False).sample(None)
    return len(sample.items), _from_files(api, sample, skip_corrupt)


def _from_dataset(api: Api, dataset: DatasetInfo) -> Batches:
    blobs = f"/datasets/{dataset.id}/blobs"
    index, start = api.index(dataset), 0
    with tempfile.TemporaryDirectory(dir=api.scratch()) as folder:
        for shard in dataset.manifest.shards:
            file = api.transfers.download(f"{blobs}/{shard.digest}", Path(folder) / "shard")
            yield index.paths[start : start + shard.count], open_tiles(file, shard)[:]
            start += shard.count


def _from_files(api: Api, sample: Sample, skip_corrupt: bool) -> Batches:
    decode, findings, source = (
        Decoder(sample, skip_corrupt),
        audit.Findings(),
        sample.listing.source,
    )
    for start in range(0, len(sample.items), SHARD_TILES):
        items = sample.items[start : start + SHARD_TILES]
        tiles = {}
        for item, decoded in zip(items, decode(items), strict=True):
            if decoded is None:
                api.reporter.note(f"{sample.listing.root / item.name} is corrupt, and was skipped.")
            else:
                tiles[item.name] = decoded.images[0]
                findings.add(decoded)
        if tiles:
            yield list(tiles), np.stack(list(tiles.values()))
    if not findings.looks:
        raise InputError(f"{source} holds no readable image.")
    notes = audit.notes_on(sample) + audit.notes_in(source, [findings])
    for remark in notes + audit.warnings_in(source, [findings]):
        api.reporter.note(remark)
