"""MISO jobs and their report cards."""

from histopick._utils.files import digest_of
from histopick._utils.text import counted, truncated_list
from histopick.errors import NotFoundError
from histopick.schemas.jobs import JobInfo
from histopick.schemas.miso import MisoRequest, ReportCard
from histopick_registry.routes.jobs import job_infos
from histopick_store import job_queue
from histopick_store.blobs import require
from histopick_store.models import Job
from histopick_store.web import Authenticated, RowId, closed_router

router = closed_router("miso")


@router.post("/miso", status_code=202)
def submit_miso(caller: Authenticated, body: MisoRequest) -> JobInfo:
    """Queue a job, unless there is one that is alike. Its artifacts are the card's pictures."""
    spec, settings = body.model_dump(mode="json"), body.settings()
    inputs = [image.digest for image in body.images] + list(filter(None, [body.weights]))
    model = (body.model or "an encoder") if body.weights else settings.network
    given = [f"{key} = {value}" for key, value in body.config.items() if key != "network"]
    given += [f"the {body.branch}"] * (body.branch == "teacher")
    given += [f"{counted(len(body.images), 'image')} of your own"] * bool(body.images)
    own = f" ({truncated_list(given, 8)})" if given else ""
    with caller.transaction() as scope:
        require(scope.db, scope.team_id, inputs, "images or weights")
        job = Job(
            team_id=scope.team_id,
            kind="miso",
            title=f"MISO {body.scenario} with {model}, {body.profile} profile{own}",
            key=digest_of(spec),
            pool=body.pool or caller.store.default_pool,
            spec=spec,
            inputs=inputs,
            work=1,
        )
        scope.record(f"asked for {job.title}")
        return job_infos(scope.db, [job_queue.submit(scope.db, job)])[0]


@router.get("/miso/{miso_id}")
def get_report_card(caller: Authenticated, miso_id: RowId) -> ReportCard:
    """Return a report card, by the id of its job."""
    with caller.transaction() as scope:
        job = _of_miso(scope.get(Job, miso_id))
    if job.result is None:
        raise NotFoundError(f"Job {job.id} has no report card, since it is {job.state}.")
    return ReportCard.model_validate(job.result)


@router.delete("/miso/{miso_id}", status_code=204)
def delete_miso(caller: Authenticated, miso_id: RowId) -> None:
    with caller.transaction() as scope:
        scope.db.delete(job := _of_miso(scope.to_change(Job, miso_id)))
        scope.record(f"deleted {job.title}")


def _of_miso(job: Job) -> Job:
    if job.kind != "miso":
        raise NotFoundError(f"Job {job.id} is no MISO job.")
    return job
