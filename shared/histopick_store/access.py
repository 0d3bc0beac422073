"""The one place that decides who may see what. Handlers reach rows only through a `Scope`.

A row is its team's. A run or dataset may be lab-wide, which lets other teams read it. What a
caller may not see does not exist for them.
"""

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar, get_args

from sqlalchemy import ColumnElement, Select, bindparam, exists, select
from sqlalchemy.orm import Session

from histopick.errors import ConflictError, ForbiddenError, NoSuchRunError, NotFoundError
from histopick.schemas.teams import TokenRole
from histopick_store.database import insert
from histopick_store.models import Dataset, Event, Job, Run, Team, Token
from histopick_store.store import Store

Owned = TypeVar("Owned", Dataset, Event, Job, Run, Token)
LOCAL_TEAM = "local"
_LIVE_TOKEN = select(Token.id, Token.team_id, Token.role, Token.name).where(
    Token.hash == bindparam("hash"), Token.revoked_at.is_(None)
)


@dataclass(frozen=True)
class Caller:
    store: Store
    team_id: int
    role: TokenRole
    name: str  # for the record of changes
    token: int | None = None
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
            error = NoSuchRunError if table is Run else NotFoundError
            raise error(f"{table.__name__} {row_id} does not exist.")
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
        self.db.connection().execute(insert(self.db, Event).inline(), event)


def team_named(db: Session, name: str) -> int:
    """Return a team's id. The team is made if it is new."""
    db.execute(insert(db, Team).values(name=name).on_conflict_do_nothing())
    return db.scalars(select(Team.id).filter_by(name=name)).one()


def issue(db: Session, team_id: int, role: TokenRole, name: str) -> tuple[Token, str]:
    secret = f"hp_{secrets.token_urlsafe(32)}"
    db.add(token := Token(team_id=team_id, role=role, name=name, hash=_hash(secret)))
    db.flush()
    return token, secret


def any_made(db: Session) -> bool:
    return bool(db.scalar(select(exists(Token))))


def local_caller(store: Store) -> Caller:
    """Return the owner of a home."""
    with store.transaction() as db:
        return Caller(store, team_named(db, LOCAL_TEAM), "admin", "the home's owner")


def authenticate(store: Store, secret: str | None) -> Caller | None:
    with store.transaction() as db:
        token = db.connection().execute(_LIVE_TOKEN, {"hash": _hash(secret or "")}).first()
    return token and Caller(
        store, token.team_id, token.role, f"token {token.id} ({token.name})", token.id
    )


def matches(given: str | None, secret: str) -> bool:
    return secrets.compare_digest(_hash(given or ""), _hash(secret))


def _hash(secret: str) -> str:
    # 256 random bits need neither a salt nor a slow hash.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def where_the_data_is(db: Session, team: int) -> str | None:
    """Tell a team that sees nothing that this machine's commands have stored it for another."""
    local = select(Team.id).where(Team.name == LOCAL_TEAM, Team.id != team).scalar_subquery()
    if not any(db.scalar(select(m.id).where(m.team_id == local).limit(1)) for m in (Run, Dataset)):
        return None
    return (
        f"The runs and datasets of this home belong to the team {LOCAL_TEAM}, and another team "
        f"sees only what is shared. For a token that sees them, use `histopick admin token --team "
        f"{LOCAL_TEAM} --role reader`. Or share one with `histopick run share` or `dataset share`."
    )
