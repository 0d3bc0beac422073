"""Jobs and workers, and the report cards of MISO jobs."""

from typing import Literal

from fastapi import APIRouter, Response

from histopick.schemas.jobs import JobInfo, JobLog, JobState, WorkerInfo
from histopick.schemas.miso import ReportCard
from histopick.schemas.runs import RunInfo
from histopick_dashboard.visit import Visit

router = APIRouter()


@router.get("/jobs")
async def jobs(
    visit: Visit, run: int | None = None, state: JobState | Literal[""] = "", after: int = -1
) -> Response:
    page = await visit.rows(JobInfo, "/jobs", run=run, state=state, after=after, sort="newest")
    if not state and after < 0:  # the oldest jobs run first, and would be on the last page
        running = (await visit.rows(JobInfo, "/jobs", run=run, state="running")).items
        page.items = running + [job for job in page.items if job.id not in {r.id for r in running}]
    info = await visit.get(RunInfo, f"/runs/{run}") if run and page.items else None
    workers = await visit.rows(WorkerInfo, "/workers")
    return visit.page("jobs.html", jobs=page, workers=workers.items, state=state, run=info)


@router.get("/jobs/{job_id}")
async def job(visit: Visit, job_id: int) -> Response:
    found, log = (
        await visit.get(JobInfo, f"/jobs/{job_id}"),
        await visit.get(JobLog, f"/jobs/{job_id}/log"),
    )
    return visit.page("job.html", job=found, log=log.log)


@router.post("/jobs/{job_id}/{action}")
async def act(visit: Visit, job_id: int, action: Literal["cancel", "retry"]) -> Response:
    await visit.send("POST", f"/jobs/{job_id}/{action}")
    return visit.go_to(f"/jobs/{job_id}")


@router.post("/runs/{run_id}/jobs/{action}")
async def act_on_run(visit: Visit, run_id: int, action: Literal["cancel", "retry"]) -> Response:
    await visit.send("POST", f"/runs/{run_id}/jobs/{action}")
    return visit.go_to(f"/jobs?run={run_id}")


@router.get("/miso")
async def cards(visit: Visit, after: int = -1) -> Response:
    page = await visit.rows(JobInfo, "/jobs", kind="miso", after=after, sort="newest")
    return visit.page("cards.html", jobs=page)


@router.get("/miso/{job_id}")
async def card(visit: Visit, job_id: int) -> Response:
    found, job = (
        await visit.get(ReportCard, f"/miso/{job_id}"),
        await visit.get(JobInfo, f"/jobs/{job_id}"),
    )
    urls = {name: f"/v1/jobs/{job_id}/artifacts/{name}" for name in job.artifacts}
    return visit.page("card.html", card=found, urls=urls, made=job.created_at.date())
