"""The `tile` job: one slide."""

import tempfile
from functools import partial
from pathlib import Path

from histopick.datasets.slide import open_slide
from histopick.schemas.datasets import COORDINATES, THUMBNAIL, Coordinates, Regions, Tiling
from histopick.slides.tiling import tile_slide
from histopick_worker.attempt import Attempt


def tile(attempt: Attempt) -> None:
    with attempt.transaction() as (_, job):
        spec, blobs = Tiling.model_validate(job.spec), attempt.store.blobs
    regions = chosen = None
    if digest := spec.settings.coordinates:
        chosen = Coordinates.checked(blobs.local_path(job.team_id, digest).read_bytes(), "coords")
    if digest := spec.settings.regions:
        regions = Regions.checked(blobs.local_path(job.team_id, digest).read_bytes(), "regions")
    with tempfile.TemporaryDirectory() as folder:
        # OpenSlide finds a slide's companions by their names.
        links = [Path(folder, name) for name in spec.slide.files]
        for link, digest in zip(links, spec.slide.files.values(), strict=True):
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(blobs.local_path(job.team_id, digest))
        with open_slide(Path(spec.slide.path or links[0]), spec.slide.name) as slide:
            put = partial(blobs.put, job.team_id)
            result = tile_slide(slide, spec.settings, put, attempt.advance, regions, chosen)
    shards = {f"shard-{number}": shard.digest for number, shard in enumerate(result.shards)}
    attempt.keep(result, {THUMBNAIL: result.thumbnail, COORDINATES: result.coordinates, **shards})
