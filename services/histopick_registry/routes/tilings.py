"""Slides to cut into tiles."""

from histopick._utils.files import digest_of
from histopick.errors import ForbiddenError, InputError
from histopick.schemas.datasets import TILING_VERSION, Tiling, TilingSet
from histopick.schemas.jobs import JobInfo
from histopick_registry.routes.jobs import job_infos
from histopick_store import job_queue
from histopick_store.blobs import hold, require
from histopick_store.models import Job
from histopick_store.web import Authenticated, closed_router

router = closed_router("tilings")


@router.post("/tilings", status_code=202)
def submit_tiling(caller: Authenticated, body: Tiling) -> JobInfo:
    """Queue a job for one slide, unless there is one. Its result lists the shards."""
    if body.slide.path and not caller.in_process:
        raise ForbiddenError("slide.path: this server opens no paths. Upload the slide's files.")
    spec, inputs = body.model_dump(mode="json"), [*body.slide.files.values()]
    inputs += filter(None, [body.settings.regions, body.settings.coordinates])
    with caller.transaction() as scope:
        require(scope.db, scope.team_id, inputs, "slide")
        job = Job(
            team_id=scope.team_id,
            kind="tile",
            title=f"Tiling {body.slide.name}",
            key=digest_of([TILING_VERSION, spec]),
            pool="cpu",
            spec=spec,
            inputs=inputs,
            work=1,
        )
        scope.record(f"asked for tiles of {body.slide.name}")
        job = job_queue.submit(scope.db, job)
        job.spec = spec  # without the dataset that an earlier command left it to make
        sizes = hold(scope.db, scope.team_id, {*job.artifacts.values()})
        if job.state == "done" and not caller.store.blobs.are_whole(scope.team_id, sizes):
            job_queue.requeue(scope.db, job, "Some of its tiles were lost, so it is queued again.")
        return job_infos(scope.db, [job])[0]


@router.post("/tilings/datasets", status_code=204)
def promise_dataset(caller: Authenticated, body: TilingSet) -> None:
    """Have the worker make a dataset of these slides, when their unfinished jobs have ended."""
    with caller.transaction() as scope:
        for job in (scope.to_change(Job, job_id) for job_id in body.jobs):
            if job.kind != "tile":
                raise InputError(f"jobs: job {job.id} tiles no slide.")
            if job.state != "done":
                job.spec = job.spec | {"dataset": body.model_dump()}
        scope.record(f"asked for the dataset {body.name}")
