"""Which workers are alive."""

from collections.abc import Collection, Sequence
from datetime import timedelta

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from histopick_store.database import insert, now
from histopick_store.models import Worker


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
