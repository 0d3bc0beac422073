"""The names that follow a run's recommendation and picks."""

from collections.abc import Collection, Iterable
from typing import get_args

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from histopick.schemas.selections import AliasName, Selection
from histopick_store.models import Alias, Run


def current_aliases(db: Session, run: Run) -> dict[AliasName, Alias]:
    return {alias.name: alias for alias in aliases_of(db, [run.id])}


def aliases_of(db: Session, runs: Collection[int]) -> Iterable[Alias]:
    """Return where the picks of these runs point now."""
    latest = select(func.max(Alias.id)).where(Alias.run_id.in_(runs))
    latest = latest.group_by(Alias.run_id, Alias.name)
    return db.scalars(select(Alias).where(Alias.id.in_(latest), Alias.epoch.is_not(None)))


def move_aliases(db: Session, run: Run, selection: Selection) -> None:
    current = {name: (a.epoch, a.weights) for name, a in current_aliases(db, run).items()}
    chosen = {name: (c.epoch, c.weights) for name, c in selection.choices().items()}
    for name in get_args(AliasName):
        epoch, weights = chosen.get(name, (None, None))
        if current.get(name, (None, None)) != (epoch, weights):
            db.add(Alias(run_id=run.id, name=name, epoch=epoch, weights=weights))
