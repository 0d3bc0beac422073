"""The `tile` job: one slide."""

import tempfile
from functools import partial
from pathlib import Path

from sqlalchemy import select

from histopick._utils.text import truncated_list
from histopick.datasets.slide import open_slide
from histopick.schemas.datasets import (
    COORDINATES,
    THUMBNAIL,
    Coordinates,
    Regions,
    Tiling,
    TilingResult,
    TilingSet,
)
from histopick.slides.assembling import Tiled, for_training
from histopick.slides.tiling import tile_slide
from histopick_store.database import insert
from histopick_store.job_queue import write_log
from histopick_store.models import Dataset, Job
from histopick_worker.attempt import Attempt


def tile(attempt: Attempt) -> None:
    with attempt.transaction() as (_, job):
        spec, blobs = Tiling.model_validate(job.spec, extra="ignore"), attempt.store.blobs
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
    _make_promised_dataset(attempt)


def _make_promised_dataset(attempt: Attempt) -> None:
    """Make the dataset that a command left to its cancelled jobs, if this is the last."""
    with attempt.transaction() as (db, job):
        if not (promise := job.spec.get("dataset")):
            return
        wanted, team, blobs = TilingSet.model_validate(promise), job.team_id, attempt.store.blobs
        found = db.scalars(select(Job).where(Job.id.in_(wanted.jobs), Job.result.is_not(None)))
        jobs = {each.id: each for each in found}
    if lacking := [number for number in wanted.jobs if number not in jobs]:
        attempt.log(f"The dataset {wanted.name} still lacks job {truncated_list(lacking)}.")
        return
    slides = [
        Tiled(each.spec["slide"]["name"], each.id, TilingResult.model_validate(each.result))
        for each in map(jobs.__getitem__, wanted.jobs)
    ]
    if not (filled := [slide for slide in slides if slide.count]):
        return
    manifest = for_training(
        filled,
        wanted.held_out,
        lambda slide: blobs.local_path(team, slide.result.coordinates).read_bytes(),
        partial(blobs.put, team),
    )
    with attempt.transaction() as (db, job):
        row = {"team_id": team, "name": wanted.name, "manifest": manifest.model_dump(mode="json")}
        is_new = db.scalar(
            insert(db, Dataset).values(row).on_conflict_do_nothing().returning(Dataset.id)
        )
        write_log(
            db, job, f"The dataset {wanted.name} {'is made' if is_new else 'exists already'}."
        )
