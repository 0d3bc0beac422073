"""Teams and their tokens. Only a token's hash is stored."""

import hashlib
import secrets

from sqlalchemy import bindparam, exists, select
from sqlalchemy.orm import Session

from histopick.schemas.teams import TokenRole
from histopick_store.access import Caller
from histopick_store.database import insert
from histopick_store.models import Team, Token
from histopick_store.store import Store

LOCAL_TEAM = "local"

_LIVE_TOKEN = select(Token.id, Token.team_id, Token.role, Token.name).where(
    Token.hash == bindparam("hash"), Token.revoked_at.is_(None)
)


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
    return token and Caller(store, token.team_id, token.role, f"token {token.id} ({token.name})")


def matches(given: str | None, secret: str) -> bool:
    return secrets.compare_digest(_hash(given or ""), _hash(secret))


def _hash(secret: str) -> str:
    # 256 random bits need neither a salt nor a slow hash.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
