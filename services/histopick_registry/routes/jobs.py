"""Jobs, one by one and by run."""

from collections.abc import Sequence
from functools import partial
from typing import Literal, get_args

from fastapi import Request
from fastapi.responses import StreamingResponse
from sqlalchemy import func, select
from sqlalchemy.orm import Session, selectinload

from histopick._utils.text import counted
from histopick.errors import NotFoundError
from histopick.schemas.common import Id, Name, Page
from histopick.schemas.jobs import (
    ACTIVE_STATES,
    STOPPED_STATES,
    JobCount,
    JobInfo,
    JobKind,
    JobLog,
    JobState,
    RunProgress,
    WorkerInfo,
)
from histopick.selection.selecting import make_selection
from histopick_registry.transfers import blob_response, media_type_of
from histopick_store import job_queue
from histopick_store.job_queue import live_workers
from histopick_store.models import Job, Run, Worker
from histopick_store.reconcile import move_aliases, reconcile_after, reconcile_wholly
from histopick_store.results import run_table
from histopick_store.web import Authenticated, Paging, RowId, closed_router

router = closed_router("jobs")


@router.get("/jobs")
def list_jobs(
    caller: Authenticated,
    paging: Paging,
    run: Id | None = None,
    state: JobState | None = None,
    kind: JobKind | None = None,
    sort: Literal["oldest", "newest"] = "oldest",
) -> Page[JobInfo]:
    wanted = {"run_id": run, "state": state, "kind": kind}
    with caller.transaction() as scope:
        jobs = scope.visible(Job).filter_by(**{k: v for k, v in wanted.items() if v})
        jobs = jobs.options(selectinload(Job.run), selectinload(Job.checkpoint))
        return paging.page(
            scope.db, jobs, Job.id, partial(job_infos, scope.db), descending=sort == "newest"
        )


@router.get("/workers")
def list_workers(caller: Authenticated) -> Page[WorkerInfo]:
    """List the live workers. They serve all teams, so what they work on is not shown."""
    with caller.transaction() as scope:
        workers = [
            WorkerInfo.model_validate(w, from_attributes=True) for w in live_workers(scope.db)
        ]
    return Page(items=workers, next=None)


@router.get("/jobs/{job_id}")
def get_job(caller: Authenticated, job_id: RowId) -> JobInfo:
    with caller.transaction() as scope:
        return job_infos(scope.db, [scope.get(Job, job_id)])[0]


@router.get("/jobs/{job_id}/log")
def get_job_log(caller: Authenticated, job_id: RowId) -> JobLog:
    with caller.transaction() as scope:
        return JobLog(log=scope.get(Job, job_id).log)


@router.get("/jobs/{job_id}/artifacts/{name}", response_class=StreamingResponse)
def download_job_artifact(
    caller: Authenticated, request: Request, job_id: RowId, name: Name
) -> StreamingResponse:
    with caller.transaction() as scope:
        job = scope.get(Job, job_id)
        if name not in job.artifacts:
            raise NotFoundError(f"Job {job.id} has no {name}.")
        return blob_response(request, scope, job.team_id, job.artifacts[name], media_type_of(name))


@router.post("/jobs/{job_id}/cancel")
def cancel_job(caller: Authenticated, job_id: RowId) -> JobInfo:
    with caller.transaction() as scope:
        job_queue.lock_run_of(scope.db, scope.get(Job, job_id).id)
        scope.db.expire_all()  # read again, now that it is locked
        job_queue.cancel(scope.db, job := scope.to_change(Job, job_id))
        reconcile_after(scope.db, job)
        scope.record(f"cancelled job {job.id}")
        return job_infos(scope.db, [job])[0]


@router.post("/jobs/{job_id}/retry")
def retry_job(caller: Authenticated, job_id: RowId) -> JobInfo:
    with caller.transaction() as scope:
        job_queue.retry(scope.db, job := scope.to_change(Job, job_id))
        scope.record(f"retried job {job.id}")
        return job_infos(scope.db, [job])[0]


@router.post("/runs/{run_id}/jobs/{action}")
def act_on_run(
    caller: Authenticated, run_id: RowId, action: Literal["cancel", "retry"]
) -> JobCount:
    """Cancel all of a run's queued and running jobs, or retry all that failed or were cancelled."""
    states = ACTIVE_STATES if action == "cancel" else STOPPED_STATES
    with caller.transaction() as scope:
        run = scope.to_change(Run, run_id)
        found = select(Job).where(Job.run_id == run.id, Job.state.in_(states)).order_by(Job.id)
        for job in (jobs := scope.db.scalars(found.with_for_update()).all()):
            (job_queue.cancel if action == "cancel" else job_queue.retry)(scope.db, job)
        if action == "cancel":  # reconciling would queue what comes next
            move_aliases(scope.db, run, make_selection(run_table(scope.db, run), assess=False))
        verb = "cancelled" if action == "cancel" else "retried"
        scope.record(f"{verb} {counted(len(jobs), 'job')} of run {run.name}")
    return JobCount(jobs=len(jobs))


@router.post("/runs/{run_id}/reconcile", status_code=204)
def reconcile_run(caller: Authenticated, run_id: RowId, trained: bool = False) -> None:
    """Queue anything that the run lacks, and wake the workers.

    `trained` says that its training has ended, so that its held-out tasks can be scored.
    """
    with caller.transaction() as scope:
        run = scope.to_change(Run, run_id)
        run.in_training &= not trained
        reconcile_wholly(scope.db, run)


@router.get("/runs/{run_id}/progress")
def get_progress(caller: Authenticated, run_id: RowId) -> RunProgress:
    with caller.transaction() as scope:
        own = Job.run_id == scope.get(Run, run_id).id
        totals = select(Job.state, func.count(), func.sum(Job.work * (1 - Job.progress)))
        rows = scope.db.execute(totals.where(own).group_by(Job.state)).all()
        running = scope.db.scalars(scope.visible(Job).where(own, Job.state == "running")).all()
        queued = scope.db.scalars(scope.visible(Job).where(own, Job.state == "queued").limit(1))
        waiting = [] if running else job_infos(scope.db, queued.all())
        return RunProgress(
            waiting=waiting[0].waiting if waiting else None,
            jobs=dict.fromkeys(get_args(JobState), 0) | {state: count for state, count, _ in rows},
            work_left=sum(work for state, _, work in rows if state in ACTIVE_STATES),
            running=job_infos(scope.db, running),
        )


def job_infos(db: Session, jobs: Sequence[Job]) -> list[JobInfo]:
    workers = live_workers(db) if any(job.state == "queued" for job in jobs) else ()
    is_shared = db.get_bind().dialect.name != "sqlite"
    return [
        JobInfo(
            id=job.id,
            kind=job.kind,
            title=job.title,
            run=job.run and job.run.name,
            epoch=job.checkpoint and job.checkpoint.epoch,
            evaluations=list(job.spec.get("protocols", ())),
            pool=job.pool,
            state=job.state,
            attempt=job.attempt,
            progress=job.progress,
            error=job.error,
            created_at=job.created_at,
            seconds=job.seconds,
            seconds_left=job.seconds_left if job.state == "running" else None,
            worker=job.worker,
            waiting=_waiting(job.pool, workers, is_shared) if job.state == "queued" else None,
            result=job.result,
            artifacts=sorted(job.artifacts),
        )
        for job in jobs
    ]


def _waiting(pool: str, workers: Sequence[Worker], is_shared: bool) -> str:
    if serving := [worker for worker in workers if pool in worker.pools]:
        is_full = all(worker.busy for worker in serving)
        return f"Every {pool} worker is busy." if is_full else "It is about to start."
    if is_shared:
        return (
            f"No worker serves the {pool} pool yet. Unless your cluster starts one by itself, "
            f"run: histopick worker --pool {pool}"
        )
    if pool == "gpu":
        return (
            "It needs a GPU, and no worker here has one. Run the command again on a GPU or, to "
            'score on the CPU, with pool = "cpu" in a --config file.'
        )
    return "It starts while `histopick serve` runs, or when you run its command again."
