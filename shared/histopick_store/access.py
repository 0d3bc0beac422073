"""The one place that decides who may see what. Handlers reach rows only through a `Scope`.

A row is its team's. A run or dataset may be lab-wide, which lets other teams read it. What a
caller may not see does not exist for them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar, get_args

from sqlalchemy import ColumnElement, Select, insert, select
from sqlalchemy.orm import Session

from histopick.errors import ConflictError, ForbiddenError, NotFoundError
from histopick.schemas.teams import TokenRole
from histopick_store.models import Dataset, Event, Job, Run, Token
from histopick_store.store import Store

Owned = TypeVar("Owned", Dataset, Event, Job, Run, Token)


@dataclass(frozen=True)
class Caller:
    store: Store
    team_id: int
    role: TokenRole
    name: str  # for the record of changes
    in_process: bool = False  # the server's own program, whose files the server may open
    refusal: str | None = None  # why it lacks a role, if no token is the cause

    def has_role(self, role: TokenRole) -> bool:
        ladder = get_args(TokenRole)
        return ladder.index(self.role) >= ladder.index(role)

    def require(self, role: TokenRole) -> None:
        if not self.has_role(role):
            raise ForbiddenError(
                self.refusal or f"This needs a token of the role {role}; yours is {self.role}."
            )

    @contextmanager
    def transaction(self) -> Iterator["Scope"]:
        with self.store.transaction() as db:
            yield Scope(db, self)


@dataclass(frozen=True)
class Scope:
    """A transaction, limited to what one caller may see."""

    db: Session
    caller: Caller

    @property
    def team_id(self) -> int:
        return self.caller.team_id

    def visible(self, table: type[Owned]) -> Select[Owned]:
        allowed: ColumnElement[bool] = table.team_id == self.team_id
        if visibility := getattr(table, "visibility", None):
            allowed |= visibility == "lab"
        return select(table).where(allowed)

    def get(self, table: type[Owned], row_id: int) -> Owned:
        row = self.db.scalar(self.visible(table).where(table.id == row_id))
        if row is None:
            raise NotFoundError(f"{table.__name__} {row_id} does not exist.")
        return row

    def to_change(self, table: type[Owned], row_id: int) -> Owned:
        """Lock the row and return it, so changes to it and to what it owns come one at a time."""
        own = select(table).where(table.team_id == self.team_id, table.id == row_id)
        row = self.db.scalar(own.with_for_update(key_share=True))
        if row is None:
            self.get(table, row_id)
            raise ForbiddenError(
                f"{table.__name__} {row_id} is another team's, so it is read-only."
            )
        return row

    def dataset_named(self, name: str) -> Dataset:
        """Find `TEAM/NAME`, or the team's own, or else the lab's.

        It stays as it is until the commit.
        """
        team, _, bare_name = name.rpartition("/")
        query = self.visible(Dataset).filter_by(name=bare_name).with_for_update(read=True)
        found = [d for d in self.db.scalars(query) if team in ("", d.team.name)]
        found = [dataset for dataset in found if dataset.team_id == self.team_id] or found
        if not found:
            raise NotFoundError(f"Dataset {name} does not exist.")
        if len(found) > 1:
            raise ConflictError(f"Several teams share a dataset named {name}. Say TEAM/NAME.")
        return found[0]

    def record(self, change: str) -> None:
        event = {"team_id": self.team_id, "actor": self.caller.name, "change": change}
        self.db.connection().execute(insert(Event).inline(), event)
