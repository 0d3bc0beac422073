"""Add a backup, or an embedded home, to stores that may be empty or in use."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import Connection, Table, delete, func, inspect, select, text, update
from sqlalchemy.orm import Session

from histopick._utils.reporting import Reporter
from histopick._utils.text import counted, truncated_list
from histopick.errors import ConflictError, DamagedError, InputError
from histopick_store import schema
from histopick_store.backup.snapshots import (
    TABLES,
    batches_of,
    blobs_in,
    count_in_place,
    opened,
    snapshots_in,
    tracked,
)
from histopick_store.blobs.catalogue import hold, key_of
from histopick_store.blobs.objects import Folder
from histopick_store.database import copy_database, insert
from histopick_store.models import Base, Checkpoint, Dataset, Run, Team, Token
from histopick_store.store import Store
from histopick_store.tokens import LOCAL_TEAM, team_named

# Their rows are told apart by content, so one that is there already is the same.
_BY_CONTENT = ("protocols", "results", "tokens")


class Restored(NamedTuple):
    snapshot: Path
    runs: int
    datasets: int
    blobs: int  # that were copied
    lost: list[str]  # files that the backup has lost or damaged


def restore(
    store: Store, path: Path, reporter: Reporter, team: str | None = None, blobs_only: bool = False
) -> Restored:
    """Add all of a backup's rows, or none. `team` takes over what a home's owner has."""
    snapshot = _snapshot_at(path, store.settings.database_path.name)
    with (
        tempfile.TemporaryDirectory() as scratch,
        opened(copy_database(snapshot, Path(scratch))) as source,
    ):
        if not inspect(source).has_table(Team.__tablename__):
            raise InputError(f"{snapshot} is no histopick database.")
        schema.migrate(source)
        names = _team_names(source, team, store.is_shared)
        store.migrate()
        with store.transaction() as db:
            teams = {old: _team_id(db, old, name, reporter) for old, name in sorted(names.items())}
            if not blobs_only:
                _refuse_taken_names(source, db, teams)
        copies = Folder(snapshot.parent / "blobs")
        copied, lost = _copy_blobs(source, copies, store, teams, reporter)
        if blobs_only:
            return Restored(snapshot, 0, 0, copied, lost)
        if store.is_shared:
            _forget_local_files(source, reporter)
        with store.transaction() as db:
            _add_rows(source, db, teams)
        runs, datasets = (source.scalars(select(func.count(t.id))).one() for t in (Run, Dataset))
    return Restored(snapshot, runs, datasets, copied, lost)


def _forget_local_files(source: Connection, reporter: Reporter) -> None:
    """Drop the locations of files, since a shared server opens no paths."""
    if count := count_in_place(source):
        reporter.note(
            f"For {counted(count, 'checkpoint')} evaluated in place, only the scores came. "
            "To send the weights too, evaluate their files again, with --copy."
        )
    source.execute(update(Checkpoint).filter_by(in_place=True).values(in_place=False, pruned=True))
    is_local = Checkpoint.location["host"].as_string().is_(None)
    source.execute(update(Checkpoint).where(is_local).values(location=None))


def _snapshot_at(path: Path, name_in_a_home: str) -> Path:
    for candidate in (path, path / name_in_a_home, *snapshots_in(path)[-1:]):
        if candidate.is_file():
            return candidate
    raise InputError(f"{path} holds neither a backup nor a histopick home.")


def _team_names(source: Connection, heir: str | None, is_shared: bool) -> dict[int, str]:
    names = {team.id: team.name for team in source.execute(select(Team.id, Team.name))}
    owner = next((number for number, name in names.items() if name == LOCAL_TEAM), None)
    if heir and not is_shared:
        raise InputError("--team is for a shared server. Set HISTOPICK_DATABASE_URL and the rest.")
    if owner is None and heir:
        raise InputError("--team is for an embedded home. A server's backup keeps its own teams.")
    if owner and is_shared and not heir:
        raise InputError("This is an embedded home. Say with --team which team gets its runs.")
    if owner and heir and heir != LOCAL_TEAM:
        names[owner] = heir
        source.execute(delete(Token).filter_by(team_id=owner))  # they were made for less
    return names


def _team_id(db: Session, old: int, name: str, reporter: Reporter) -> int:
    """Find or make the team. A new one keeps its id if it can, since that is in its blobs' keys."""
    if not db.scalar(select(Team.id).filter_by(name=name)):
        reporter.note(f"The team {name} is new here.")
        if old > _last_id(db, table := Base.metadata.tables["teams"]):
            db.execute(insert(db, Team).values(id=old, name=name))
            _pass_given_ids(db, table)
    return db.scalar(select(Team.id).filter_by(name=name)) or team_named(db, name)


def _refuse_taken_names(source: Connection, db: Session, teams: dict[int, int]) -> None:
    for table in (Run, Dataset):
        named = select(table.team_id, table.name, Team.name).join(Team)
        known = {(team, name): f"{owner}/{name}" for team, name, owner in db.execute(named)}
        wanted = ((teams[team], name) for team, name, _ in source.execute(named))
        if taken := [known[each] for each in wanted if each in known]:
            raise ConflictError(
                f"The {table.__tablename__} {truncated_list(taken)} exist already, "
                "so nothing was restored. "
                "Restore into empty stores, or bring back lost files alone with --blobs-only."
            )


def _copy_blobs(
    source: Connection, copies: Folder, store: Store, teams: dict[int, int], reporter: Reporter
) -> tuple[int, list[str]]:
    """Copy the blobs, and return how many were copied, and those that could not be."""
    copied, lost = 0, []
    for blob in tracked(blobs_in(source), reporter):
        with store.transaction() as db:
            is_listed = hold(db, team := teams[blob.team], [blob.digest])
        if is_listed and store.blobs.objects.size(key_of(team, blob.digest)) == blob.size:
            continue  # so a restore that was cut off goes on
        try:
            store.blobs.write(
                team, blob.digest, copies.read(blob.key, 0, blob.size), blob.size, DamagedError
            )
            copied += 1
        except DamagedError:  # any other error is no fault of the backup, and ends the restore
            lost.append(str(copies.path(blob.key)))
    return copied, lost


def _add_rows(source: Connection, db: Session, teams: dict[int, int]) -> None:
    """Copy the rows. Ids move up past those in use and so stay as they are in an empty database."""
    tables = [table for table in TABLES if table.name not in ("teams", "blobs")]
    numbered = [table for table in tables if "id" in table.c]
    if _is_postgresql(db):
        db.execute(text("SET LOCAL statement_timeout = 0"))
        db.execute(text(f"LOCK {', '.join(table.name for table in numbered)} IN EXCLUSIVE MODE"))
    _refuse_taken_names(source, db, teams)
    shifts = {table.name: _last_id(db, table) for table in numbered}
    for table in tables:
        adding = insert(db, table)
        adding = adding.on_conflict_do_nothing() if table.name in _BY_CONTENT else adding
        for rows in batches_of(source, table):
            db.execute(adding, [_renumbered(row, table, teams, shifts) for row in rows])
    for table in numbered:
        _pass_given_ids(db, table)
    db.execute(update(Run).where(Run.id > shifts["runs"]).values(reconcile_at=func.now()))


def _last_id(db: Session, table: Table) -> int:
    """Return the last id, even of a deleted row, so that an old id never names something new."""
    if _is_postgresql(db):
        return db.scalar(select(func.pg_sequence_last_value(_sequence_of(table)))) or 0
    issued = db.scalar(
        text("SELECT seq FROM sqlite_sequence WHERE name = :name"), {"name": table.name}
    )
    return int(issued or db.scalar(select(func.max(table.c.id))) or 0)


def _pass_given_ids(db: Session, table: Table) -> None:
    """Move the table's sequence past the ids that were given. SQLite does this by itself."""
    highest = db.scalar(select(func.max(table.c.id))) or 0
    if _is_postgresql(db) and highest > _last_id(db, table):
        db.execute(select(func.setval(_sequence_of(table), highest)))


def _is_postgresql(db: Session) -> bool:
    return db.get_bind().dialect.name == "postgresql"


def _sequence_of(table: Table) -> Any:
    return func.pg_get_serial_sequence(table.name, "id")


def _renumbered(
    row: dict[str, Any], table: Table, teams: dict[int, int], shifts: dict[str, int]
) -> dict[str, Any]:
    owners = {key.parent.name: key.column.table.name for key in table.foreign_keys}
    for column, owner in (owners | {"id": table.name}).items():
        if row.get(column) is not None and owner != "protocols":
            row[column] = teams[row[column]] if owner == "teams" else row[column] + shifts[owner]
    if table.name == "jobs" and "dataset_id" in row["spec"]:
        row["spec"]["dataset_id"] += shifts["datasets"]
    return row
