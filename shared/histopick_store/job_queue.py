"""The life of a job. The jobs table is the truth; a wake-up only tells a worker to look.

    queued -> running -> done | failed        any active job -> cancelled

A claim is a job's id with its attempt number. Every write by a worker checks both, so a worker
that lost its job, to a cancel or an expired lease, can change nothing.
"""

from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import delete, func, select, update
from sqlalchemy.orm import Session

from histopick.errors import ConflictError
from histopick.schemas.jobs import ACTIVE_STATES
from histopick_store.database import insert, now
from histopick_store.models import Job, Run, Team, Worker
from histopick_store.settings import StoreSettings
from histopick_store.store import wake_after_commit

MAX_LOG_CHARACTERS = 100_000


class Claim(NamedTuple):
    job_id: int
    attempt: int


class LostClaimError(Exception):
    """The job was cancelled, superseded or given to another worker."""


def submit(db: Session, job: Job) -> Job:
    """Queue a job, unless its team has one with the same key. That one is retried if it failed."""
    same = select(Job).filter_by(team_id=job.team_id, key=job.key).limit(1)
    if known := db.scalar(same.with_for_update(key_share=True)):
        job, known.wanted_at = known, now(db)
        if job.state != "done":
            retry(db, job)
    db.add(job)
    db.flush()
    wake_after_commit(db, job.pool)
    return job


def claim(
    db: Session,
    settings: StoreSettings,
    pools: Collection[str],
    worker: str | None = None,
    suits: Callable[[Job], bool] = lambda job: True,
) -> Claim | None:
    """Take the oldest job of the team that has the fewest running, and then has waited longest.

    A job of the same run with less delay goes in its place. If that one does not suit,
    none is taken, so that no job is passed over.
    """
    running = select(func.count()).where(
        Job.state == "running", Job.pool.in_(pools), Job.team_id == Team.id
    )
    queues = []
    for pool in pools:
        oldest = select(func.min(Job.id)).where(
            Job.state == "queued", Job.pool == pool, Job.team_id == Team.id
        )
        rows = db.execute(
            select(running.scalar_subquery(), Team.turn, oldest.scalar_subquery(), Team.id)
        )
        queues += [(*row, pool) for row in rows if row[2] is not None]

    for *_, team, pool in sorted(queues):
        waiting = select(Job).filter_by(state="queued", pool=pool, team_id=team).limit(1)
        waiting = waiting.with_for_update(skip_locked=True, key_share=True)
        if job := db.scalar(waiting.order_by(Job.id)):
            if job.delay:
                sooner = waiting.where(Job.run_id == job.run_id, Job.delay < job.delay)
                job = db.scalar(sooner.order_by(Job.delay, Job.id)) or job
            if not suits(job):
                return None
            job.state, job.attempt, job.error = "running", job.attempt + 1, None
            job.worker, job.seconds_left = worker, None
            renew(db, settings, job)
            next_turn = db.scalars(select(func.max(Team.turn) + 1)).one()
            db.execute(update(Team).filter_by(id=team).values(turn=next_turn))
            wake_after_commit(db, pool)  # passes the wake-up on, in case more are waiting
            return Claim(job.id, job.attempt)
    return None


def held(db: Session, claim: Claim) -> Job:
    """Return the claimed job, locked until the transaction ends."""
    mine = select(Job).filter_by(id=claim.job_id, attempt=claim.attempt, state="running")
    job = db.scalar(mine.with_for_update())
    if job is None:
        raise LostClaimError
    return job


def held_with_run(db: Session, claim: Claim) -> Job:
    """Do as `held`, and lock the job's run too. Whoever locks both takes the run first."""
    lock_run_of(db, claim.job_id)
    return held(db, claim)


def lock_run_of(db: Session, job_id: int) -> Run | None:
    its_run = select(Job.run_id).filter_by(id=job_id).scalar_subquery()
    return db.scalar(select(Run).where(Run.id == its_run).with_for_update(key_share=True))


def renew(db: Session, settings: StoreSettings, job: Job) -> None:
    job.lease = now(db) + timedelta(seconds=settings.lease_seconds)


def write_log(db: Session, job: Job, message: str) -> None:
    message = message.replace("\0", "")  # PostgreSQL's text holds no NUL
    job.log = f"{job.log}{now(db):%Y-%m-%d %H:%M:%S} {message}\n"[-MAX_LOG_CHARACTERS:]


def finish(job: Job, seconds: float) -> None:
    job.state, job.progress, job.lease, job.seconds = "done", 1.0, None, seconds
    job.wanted_at = func.now()


def fail(db: Session, job: Job, error: str) -> None:
    job.state, job.error, job.lease = "failed", error.replace("\0", ""), None
    write_log(db, job, error)


def requeue(db: Session, job: Job, reason: str) -> None:
    job.state, job.error, job.lease, job.progress = "queued", None, None, 0.0
    write_log(db, job, reason)
    wake_after_commit(db, job.pool)


def record_lost_attempt(db: Session, settings: StoreSettings, job: Job, cause: str) -> None:
    """Note an attempt that ended for a passing reason. The limit stops a job that kills workers."""
    job.lost_attempts += 1
    if job.lost_attempts < settings.max_job_losses:
        requeue(db, job, f"{cause} It is queued again.")
    else:
        fail(db, job, f"{cause} That was the last of {job.lost_attempts} tries.")


def cancel(db: Session, job: Job) -> None:
    if job.state in ACTIVE_STATES:
        job.state, job.lease = "cancelled", None
        write_log(db, job, "Cancelled.")
    elif job.state != "cancelled":
        raise ConflictError(f"Job {job.id} has ended ({job.state}), so it cannot be cancelled.")


def retry(db: Session, job: Job) -> None:
    if job.state == "done":
        raise ConflictError(f"Job {job.id} is done. Only a failed or cancelled job can be retried.")
    if job.state not in ACTIVE_STATES:
        job.lost_attempts = 0
        requeue(db, job, "Queued again on request.")


def requeue_expired(db: Session, settings: StoreSettings) -> set[int]:
    """Take back the jobs whose leases ran out, and return the runs that now have a failed job."""
    expired = select(Job).where(Job.state == "running", Job.lease < now(db))
    jobs = db.scalars(expired.with_for_update(skip_locked=True)).all()
    for job in jobs:
        record_lost_attempt(db, settings, job, "Its worker stopped answering.")
    return {job.run_id for job in jobs if job.run_id and job.state == "failed"}


def reclaim(db: Session, is_dead: Callable[[str], bool]) -> None:
    """Take back the jobs of workers that have surely ended, without waiting for their leases."""
    for job in db.scalars(select(Job).filter_by(state="running")).all():
        if is_dead(job.worker or ""):
            requeue(db, job, "Its process ended; queued again.")


def announce(db: Session, name: str, pools: Collection[str], *, busy: bool, seconds: float) -> None:
    """Count the worker as alive for so many seconds."""
    row = {"pools": list(pools), "busy": busy, "expected_by": now(db) + timedelta(seconds=seconds)}
    new = insert(db, Worker).values(name=name, **row)
    db.execute(new.on_conflict_do_update(index_elements=[Worker.name], set_=row))


def live_workers(db: Session) -> Sequence[Worker]:
    return db.scalars(
        select(Worker).where(Worker.expected_by > now(db)).order_by(Worker.name)
    ).all()


def forget_dead_workers(db: Session) -> None:
    db.execute(delete(Worker).where(Worker.expected_by < now(db)))
