"""`histopick token` and `histopick history`"""

from typing import Annotated

import typer

from histopick.schemas.teams import EventInfo, NewToken, TokenCreate, TokenInfo, TokenRole
from histopick_cli import options
from histopick_cli.terminal import print_json, print_result, print_table

tokens = options.group("Manage your team's tokens, with an admin token.")


@tokens.command()
def create(
    role: Annotated[TokenRole, typer.Option(help="What the token may do.")],
    name: Annotated[str, typer.Option(help="Who or what uses it.")] = "unnamed",
    as_json: options.Json = False,
) -> None:
    """Make a token. It is shown only this once."""
    body = TokenCreate.checked({"role": role, "name": name})
    with options.connect() as client:
        reply = client.api.http.send("POST", "/tokens", body, retry=False)
    made = NewToken.model_validate_json(reply.content)
    print_result(as_json, made, made.token)


@tokens.command("list")
def list_(as_json: options.Json = False) -> None:
    """List the tokens."""
    with options.connect() as client:
        found = list(client.api.http.pages(TokenInfo, "/tokens"))
    if as_json:
        print_json(found)
        return
    rows = (
        (t.id, t.name, t.role, t.created_at.date(), t.revoked_at and t.revoked_at.date())
        for t in found
    )
    print_table(["id", "name", "role", "made", "revoked"], rows)


@tokens.command()
def revoke(
    token_id: Annotated[int, typer.Argument(metavar="ID")], as_json: options.Json = False
) -> None:
    """Refuse a token from now on."""
    with options.connect() as client:
        client.api.http.send("DELETE", f"/tokens/{token_id}")
    print_result(as_json, {"revoked": token_id}, f"Revoked token {token_id}.")


def history(as_json: options.Json = False) -> None:
    """Show who in your team changed what."""
    with options.connect() as client:
        events = list(client.api.http.pages(EventInfo, "/events"))
    if as_json:
        print_json(events)
        return
    rows = ((f"{e.created_at.astimezone():%Y-%m-%d %H:%M:%S}", e.actor, e.change) for e in events)
    print_table(["when", "who", "what"], rows)
