"""The caller's team: its tokens, and the record of its changes."""

from collections.abc import Sequence

from histopick.errors import ConflictError
from histopick.schemas.common import Page
from histopick.schemas.teams import EventInfo, Identity, NewToken, TokenCreate, TokenInfo
from histopick_store import access
from histopick_store.database import now
from histopick_store.models import Event, Team, Token
from histopick_store.web import Authenticated, Paging, RowId, closed_router, needs

router = closed_router("teams")


@router.get("/me")
def get_identity(caller: Authenticated) -> Identity:
    with caller.transaction() as scope:
        return Identity(
            team=scope.db.get_one(Team, scope.team_id).name,
            role=caller.role,
            token=caller.token,
            note=access.where_the_data_is(scope.db, scope.team_id),
        )


@router.post("/tokens", status_code=201, openapi_extra=needs("admin"))
def create_token(caller: Authenticated, body: TokenCreate) -> NewToken:
    with caller.transaction() as scope:
        scope.db.get(Team, scope.team_id, with_for_update={"key_share": True})  # one at a time
        if body.unique and scope.db.scalar(
            scope.visible(Token).filter_by(name=body.name, revoked_at=None)
        ):
            raise ConflictError(
                f"There is already a token for {body.name}, so no other was made. A token is shown "
                "only once: if it is lost, revoke it first. Or choose another name."
            )
        token, secret = access.issue(scope.db, scope.team_id, body.role, body.name)
        scope.record(f"made {token.role} token {token.id} ({token.name})")
        return NewToken(**dict(_infos([token])[0]), token=secret)


@router.get("/tokens", openapi_extra=needs("admin"))
def list_tokens(caller: Authenticated, paging: Paging) -> Page[TokenInfo]:
    with caller.transaction() as scope:
        return paging.page(scope.db, scope.visible(Token), Token.id, _infos)


@router.delete("/tokens/{token_id}", status_code=204, openapi_extra=needs("admin"))
def revoke_token(caller: Authenticated, token_id: RowId) -> None:
    with caller.transaction() as scope:
        token = scope.to_change(Token, token_id)
        token.revoked_at = token.revoked_at or now(scope.db)
        if (
            not scope.db.scalar(
                scope.visible(Token).filter_by(role="admin", revoked_at=None).limit(1)
            )
            and not caller.in_process
        ):
            raise ConflictError("That is the team's last admin token. Make another first.")
        scope.record(f"revoked token {token.id} ({token.name})")


@router.get("/events")
def list_events(caller: Authenticated, paging: Paging) -> Page[EventInfo]:
    """List who changed what, oldest first."""

    def describe(events: Sequence[Event]) -> list[EventInfo]:
        return [EventInfo.model_validate(event, from_attributes=True) for event in events]

    with caller.transaction() as scope:
        return paging.page(scope.db, scope.visible(Event), Event.id, describe)


def _infos(rows: Sequence[Token]) -> list[TokenInfo]:
    return [TokenInfo.model_validate(token, from_attributes=True) for token in rows]
