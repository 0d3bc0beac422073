"""Delete the blobs that nothing refers to: mark, then sweep. Half-written files go too."""

from collections.abc import Collection
from datetime import datetime, timedelta
from itertools import chain
from typing import NamedTuple

from sqlalchemy import ColumnElement, delete, exists, select
from sqlalchemy.orm import Session

from histopick._utils.files import PARTIAL_SUFFIX, remove_partial
from histopick.schemas.datasets import Manifest
from histopick.schemas.jobs import ACTIVE_STATES
from histopick_store.blobs.catalogue import LONG_AGO, key_of, release
from histopick_store.database import now
from histopick_store.models import Blob, Checkpoint, Dataset, Job, Result, Run, Team, Training
from histopick_store.store import Store


class Collected(NamedTuple):
    blobs: int
    bytes: int


def collect(store: Store, grace_seconds: float) -> Collected:
    """Delete the blobs that nothing refers to.

    Whoever makes a reference holds its blob first, which the grace period then protects.
    """
    with store.transaction() as db:
        cutoff = now(db) - timedelta(seconds=grace_seconds)
        teams = db.scalars(select(Team.id)).all()
    sizes = []
    for team in teams:
        with store.transaction() as db:
            _drop_spent_tiling_jobs(db, team, cutoff)
            _drop_results_of_forgotten_weights(db, team, cutoff)
        sizes += _sweep(store, team, Blob.wanted_at < cutoff)
    partial = store.settings.home.rglob(f"*{PARTIAL_SUFFIX}")
    sizes += remove_partial(chain(partial, store.blobs.incoming.glob("*/*")), grace_seconds)
    return Collected(len(sizes), sum(sizes))


def discard(store: Store, team: int, digests: Collection[str]) -> None:
    """Delete these at once, unless something refers to them."""
    with store.transaction() as db:
        release(db, team, digests)
    _sweep(store, team, Blob.digest.in_(digests) & (Blob.wanted_at <= LONG_AGO))


def _sweep(store: Store, team: int, is_idle: ColumnElement[bool]) -> list[int]:
    idle, sizes = (Blob.team_id == team, is_idle), []
    with store.transaction() as db:
        garbage = set(db.scalars(select(Blob.digest).where(*idle))) - _referenced(db, team)
    for digest in garbage:
        # The row stays locked until the object is gone, so nobody can hold it in between.
        with store.transaction() as db:
            sweep = delete(Blob).where(*idle, Blob.digest == digest).returning(Blob.size)
            for size in db.scalars(sweep).all():
                store.blobs.objects.delete(key_of(team, digest))
                sizes.append(size or 0)
    return sizes


def _drop_spent_tiling_jobs(db: Session, team: int, cutoff: datetime) -> None:
    """Delete old tiling jobs. They hold their tiles until a dataset does, after a whole batch."""
    tiling = (Job.team_id == team, Job.kind == "tile")
    under_way = Job.state.in_(ACTIVE_STATES) | (Job.wanted_at >= cutoff)
    if not db.scalar(select(exists().where(*tiling, under_way))):
        db.execute(delete(Job).where(*tiling))


def _drop_results_of_forgotten_weights(db: Session, team: int, cutoff: datetime) -> None:
    in_a_run = (
        select(Checkpoint.weights)
        .join(Run)
        .where(Run.team_id == team, Checkpoint.weights.is_not(None))
    )
    recent = select(Blob.digest).where(Blob.team_id == team, Blob.wanted_at >= cutoff)
    forgotten = select(Result.weights).filter_by(team_id=team).except_(in_a_run, recent)
    db.execute(delete(Result).where(Result.team_id == team, Result.weights.in_(forgotten)))


def _referenced(db: Session, team: int) -> set[str | None]:
    kept = select(Checkpoint.weights).join(Run).where(Run.team_id == team, ~Checkpoint.pruned)
    digests = set(db.scalars(kept))
    for manifest in db.scalars(select(Dataset.manifest).filter_by(team_id=team)):
        digests.update(Manifest.model_validate(manifest).blobs())
    for artifacts in db.scalars(select(Result.artifacts).filter_by(team_id=team)):
        digests.update(artifacts.values())
    for job in db.execute(select(Job.state, Job.inputs, Job.artifacts).filter_by(team_id=team)):
        digests.update(job.artifacts.values(), job.inputs if job.state != "done" else ())
    digests.update(db.scalars(select(Training.state).join(Run).where(Run.team_id == team)))
    return digests
