"""`histopick admin`: it reaches the stores directly, and so needs no token."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from histopick._utils.text import counted, truncated_list
from histopick.errors import DamagedError, InputError
from histopick.schemas.common import Named
from histopick.schemas.teams import TokenCreate, TokenRole
from histopick_cli import options
from histopick_cli.terminal import TerminalReporter, print_result

if TYPE_CHECKING:
    from histopick_store.store import Store

app = options.group("Set up and look after the stores.")


@app.command()
def migrate(as_json: options.Json = False) -> None:
    """Make or upgrade the database's tables, and make the bucket."""
    _store_with_blobs().migrate()
    print_result(as_json, {"status": "ok"}, "The database and the blob store are ready.")


@app.command()
def token(
    team: Annotated[
        str, typer.Option(metavar="NAME", help="The token's team, which is made if it is new.")
    ],
    role: Annotated[TokenRole, typer.Option(help="What the token may do.")],
    name: Annotated[str, typer.Option(help="Who or what uses the token.")] = "unnamed",
    if_none: Annotated[
        bool, typer.Option("--if-none", help="Do nothing if a token was ever made.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Make a token, and print only that."""
    from histopick_store import access
    from histopick_store.access import Caller, Scope

    Named.checked({"name": team}, "--team")
    TokenCreate.checked({"role": role, "name": name})
    store = _store().open()
    with store.transaction() as db:
        if if_none and access.any_made(db):
            TerminalReporter().status("There are tokens already, so none was made.")
            return
        operator = Caller(store, access.team_named(db, team), "admin", "the operator")
        made, secret = access.issue(db, operator.team_id, role, name)
        Scope(db, operator).record(f"made {role} token {made.id} ({name})")
        if note := access.where_the_data_is(db, operator.team_id):
            TerminalReporter().note(note)
    print_result(as_json, {"id": made.id, "token": secret}, secret)


@app.command()
def collect(
    grace_hours: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=10**5,
            help="Keep what was used within this many hours. 0 is unsafe during an upload.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Delete the stored weights and tiles that no run or dataset refers to."""
    from histopick_store import gc

    store = _store_with_blobs().open()
    grace = store.settings.blob_grace_seconds if grace_hours is None else grace_hours * 3600
    freed = gc.collect(store, grace)
    print_result(
        as_json, freed._asdict(), f"Freed {decimal(freed.bytes)} in {counted(freed.blobs, 'blob')}."
    )


@app.command()
def backup(
    folder: Annotated[
        Path, typer.Argument(help="The backup's folder. A later backup adds only what is new.")
    ],
    keep: Annotated[
        int | None, typer.Option(min=1, help="Afterwards, keep only this many snapshots.")
    ] = None,
    verify: Annotated[
        bool,
        typer.Option(
            "--verify", help="Check the files of earlier backups, and replace damaged ones."
        ),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Back up the database and the stored files. Work can go on meanwhile."""
    from histopick_store.backup import back_up

    store = _store_with_blobs()
    if not (store.is_shared or store.settings.database_path.exists()):
        raise InputError(
            "There is nothing to back up. Set HISTOPICK_DATABASE_URL or HISTOPICK_HOME."
        )
    saved = back_up(store.open(), folder, TerminalReporter(), keep, verify)
    result = saved._asdict() | {"snapshot": str(saved.snapshot)}
    print_result(as_json, result, f"Saved {saved.snapshot}, with {decimal(saved.bytes)} of blobs.")
    if saved.lost:
        raise DamagedError(
            f"It lacks {truncated_list(saved.lost, 3)}, which the store has lost or damaged."
        )


@app.command()
def restore(
    path: Annotated[Path, typer.Argument(help="A backup, one of its snapshots, or a home.")],
    team: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The team that gets the runs and datasets of a restored home."
        ),
    ] = None,
    blobs_only: Annotated[
        bool,
        typer.Option("--blobs-only", help="Restore only the files that the blob store has lost."),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Add a backup or an embedded home to the stores. Nothing is overwritten."""
    from histopick_store import backup

    if team is not None:
        Named.checked({"name": team}, "--team")
    added = backup.restore(_store_with_blobs(), path, TerminalReporter(), team, blobs_only)
    what = f"{counted(added.runs, 'run')}, {counted(added.datasets, 'dataset')}"
    what += f" and {counted(added.blobs, 'blob')}"
    result = added._asdict() | {"snapshot": str(added.snapshot)}
    print_result(as_json, result, f"Restored {what} from {added.snapshot}.")
    if added.lost:
        raise DamagedError(f"Missing or damaged, and so left out: {truncated_list(added.lost, 3)}.")


def _store_with_blobs() -> "Store":
    if (store := _store()).is_shared:
        store.settings.require("s3_endpoint")
    return store


def _store() -> "Store":
    from histopick_store.settings import StoreSettings
    from histopick_store.store import Store

    if (settings := StoreSettings()).s3_endpoint or settings.broker_url:
        settings.require("database_url")
    return Store(settings)
