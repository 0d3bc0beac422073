"""Datasets, with a few of their tiles."""

import io
import math
from collections import defaultdict

import numpy as np
from fastapi import APIRouter, HTTPException, Response
from PIL import Image

from histopick.render.pages import data_url
from histopick.schemas.datasets import DatasetInfo, Index, Manifest, Shard
from histopick_dashboard.visit import Visit

router = APIRouter()

SAMPLES, MOST_SAMPLES, SAMPLE_SIDE = 14, 42, 448
MOST_SAMPLE_BYTES = 20 * 10**6


@router.get("/datasets")
async def datasets(visit: Visit, after: int = -1) -> Response:
    return visit.page(
        "datasets.html", datasets=await visit.rows(DatasetInfo, "/datasets", after=after)
    )


@router.get("/datasets/{dataset_id}")
async def dataset(visit: Visit, dataset_id: int) -> Response:
    info = await visit.get(DatasetInfo, route := f"/datasets/{dataset_id}")
    index = await visit.get(Index, f"{route}/blobs/{info.manifest.index}")
    places, samples = _places(info.manifest), {}
    for item in _of_each_class(index.labels or [""] * min(SAMPLES, len(index.paths))):
        shard, row = places[item]
        if 3 * math.prod(shard.size) <= MOST_SAMPLE_BYTES:
            tile = await _tile(visit, f"{route}/blobs/{shard.digest}", shard, row)
            samples[item] = data_url(tile, "image/jpeg"), (index.labels or index.paths)[item]
    unshown = len({*(index.labels or ())} - {label for _, label in samples.values()})
    return visit.page("dataset.html", dataset=info, samples=[*samples.values()], unshown=unshown)


@router.get("/datasets/{dataset_id}/items/{item}.jpg")
async def picture(visit: Visit, dataset_id: int, item: int) -> Response:
    info = await visit.get(DatasetInfo, route := f"/datasets/{dataset_id}")
    if not 0 <= item < len(places := _places(info.manifest)):
        raise HTTPException(404, f"The dataset {info.name} has no item {item}.")
    shard, row = places[item]
    tile = await _tile(visit, f"{route}/blobs/{shard.digest}", shard, row)
    return Response(tile, media_type="image/jpeg")


def _places(manifest: Manifest) -> list[tuple[Shard, int]]:
    """Return the shard and the row of each item's first tile."""
    if manifest.kind == "slides":
        return [(bag[0], 0) for bag in manifest.bags()]
    return [
        (s, row)
        for s in manifest.shards
        for row in range(1 if manifest.kind == "bags" else s.count)
    ]


def _of_each_class(labels: list[str]) -> list[int]:
    members = defaultdict(list)
    for item, label in enumerate(labels):
        members[label].append(item)
    each = max(1, SAMPLES // max(1, len(members)))
    return [item for label in sorted(members) for item in members[label][:each]][:MOST_SAMPLES]


async def _tile(visit: Visit, route: str, shard: Shard, row: int) -> bytes:
    """Return a tile as a JPEG file, reading only as much of the shard as it takes."""

    async def part(start: int, end: int) -> bytes:
        if not 0 < end - start <= MOST_SAMPLE_BYTES:
            raise HTTPException(422, "A shard of this dataset is damaged. Add it again.")
        return (
            await visit.send("GET", route, headers={"Range": f"bytes={start}-{end - 1}"})
        ).content

    if shard.codec == "jpeg":
        return await part(*np.frombuffer(await part(8 * row, 8 * row + 16), "<u8").tolist())
    size = 3 * math.prod(shard.size)
    start = 10 + int.from_bytes(await part(8, 10), "little") + row * size  # after the .npy header
    pixels = np.frombuffer(await part(start, start + size), np.uint8).reshape(*shard.size, 3)
    (image := Image.fromarray(pixels)).thumbnail((SAMPLE_SIDE, SAMPLE_SIDE))
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()
