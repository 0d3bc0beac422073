"""Backups. One is a folder of blobs, with a dated SQLite copy of the rows for each time."""

import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any, NamedTuple

from filelock import FileLock
from sqlalchemy import Connection, Table, delete, func, inspect, select, text, update
from sqlalchemy.orm import Session

from histopick._utils.files import (
    PARTIAL_SUFFIX,
    atomic_write,
    digest_of_file,
    entries,
    remove_partial,
)
from histopick._utils.reporting import Reporter
from histopick._utils.text import counted, truncated_list
from histopick.errors import ConflictError, DamagedError, InputError
from histopick_store import database
from histopick_store.access import LOCAL_TEAM, team_named
from histopick_store.blobs import checked, hold, key_of
from histopick_store.blobs.objects import Folder, Objects
from histopick_store.database import copy_database, insert
from histopick_store.models import (
    Base,
    Blob,
    Checkpoint,
    Dataset,
    Event,
    Job,
    Run,
    Team,
    Token,
    Worker,
)
from histopick_store.store import Store

BATCH_ROWS = 500

# Each comes after those that it refers to.
TABLES = [table for table in Base.metadata.sorted_tables if table is not Worker.__table__]
MARKER = "histopick-backup"
_KEY = re.compile(r"\d+/[0-9a-f]{2}/[0-9a-f]{64}")
# Their rows are told apart by content, so one that is there already is the same.
_BY_CONTENT = ("protocols", "results", "tokens")


class StoredBlob(NamedTuple):
    team: int
    digest: str
    size: int

    @property
    def key(self) -> str:
        return key_of(self.team, self.digest)

    def opened_in(self, objects: Objects) -> IO[bytes]:
        """Open the blob. Reading it raises `DamagedError` unless it is whole."""
        chunks = objects.read(self.key, 0, self.size)
        return checked(chunks, self.digest, self.size, DamagedError)


def snapshots_in(folder: Path) -> list[Path]:
    """List the snapshots, from the oldest to the newest."""
    return sorted(folder.glob("????-??-??T*Z.db"))


@contextmanager
def opened(path: Path) -> Iterator[Connection]:
    engine = database.connect_sqlite(path)
    try:
        with database.explained(engine), engine.begin() as connection:
            yield connection
    finally:
        engine.dispose()


def blobs_in(db: Connection) -> list[StoredBlob]:
    rows = db.execute(select(Blob.team_id, Blob.digest, Blob.size))
    return [StoredBlob(team, digest, size) for team, digest, size in rows if size is not None]


def batches_of(db: Connection, table: Table) -> Iterator[list[dict[str, Any]]]:
    rows = db.execute(select(table).execution_options(yield_per=BATCH_ROWS)).mappings()
    return ([dict(row) for row in batch] for batch in rows.partitions())


def tracked(
    blobs: list[StoredBlob], reporter: Reporter, title: str = "Copying blobs"
) -> Iterator[StoredBlob]:
    with reporter.task(title, sum(blob.size for blob in blobs)) as progress:
        for blob in blobs:
            yield blob
            progress.advance(blob.size)


def count_in_place(db: Connection) -> int:
    return db.scalars(select(func.count()).where(Checkpoint.in_place, ~Checkpoint.pruned)).one()


class Saved(NamedTuple):
    snapshot: Path
    bytes: int  # of the blobs that it refers to, copied now or before
    lost: list[str]  # keys of those that the store has lost or damaged


def back_up(
    store: Store, folder: Path, reporter: Reporter, keep: int | None = None, verify: bool = False
) -> Saved:
    """Add a snapshot to what the folder holds. With `keep`, only so many snapshots stay."""
    _claim(folder, store)
    with FileLock(folder / ".lock"), tempfile.TemporaryDirectory() as scratch:
        rows, copies = Path(scratch, "rows.db"), Folder(folder / "blobs")
        remove_partial(folder.rglob(f"*{PARTIAL_SUFFIX}"), 0)  # a killed backup's
        if verify:
            _drop_rotten(copies, reporter)
        lost: set[StoredBlob] = set()
        # Nothing is locked, so a blob may be deleted before it is copied. The next snapshot
        # then no longer has it; one that has it still shows a real loss.
        while True:
            blobs = _take_snapshot(store, rows)
            unreadable = _save_blobs(store, blobs, copies, reporter)
            if unreadable <= lost:
                break
            lost |= unreadable
        with opened(rows) as db:
            if count := count_in_place(db):
                reporter.note(
                    f"It has the scores of {counted(count, 'checkpoint')} evaluated in place, and "
                    "not their weights. Back those files up yourself."
                )
            for blob in unreadable:
                unknown = update(Blob).filter_by(team_id=blob.team, digest=blob.digest)
                db.execute(unknown.values(size=None))
        snapshot = folder / f"{datetime.now(UTC):%Y-%m-%dT%H%M%S.%fZ}.db"
        with rows.open("rb") as source, atomic_write(snapshot) as target:
            shutil.copyfileobj(source, target)
        if keep and not unreadable:
            _drop_all_but_newest(folder, keep)
    return Saved(snapshot, sum(blob.size for blob in blobs), sorted(b.key for b in unreadable))


def _claim(folder: Path, store: Store) -> None:
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    if not (folder / MARKER).exists() and any(e.name != "lost+found" for e in entries(folder)):
        raise InputError(f"{folder} holds other files. Give the backup a folder of its own.")
    (folder / MARKER).touch()
    # Stores are known by their first event. Emptied ones must not push out their own backup.
    for snapshot in snapshots_in(folder)[-1:]:
        with opened(snapshot) as earlier, store.transaction() as db:
            first = earlier.execute(
                select(Event.change, Event.created_at).order_by(Event.id)
            ).first()
            alike = select(Event.created_at).filter_by(change=first and first.change)
            if first and first.created_at not in db.scalars(alike).all():
                raise InputError(
                    f"{folder} is the backup of other stores, or of these before they were "
                    "emptied. Restore it, or back up into another folder."
                )


def _copies_in(copies: Folder) -> list[StoredBlob]:
    files = (
        f
        for f in copies.folder.glob("*/*/*")
        if _KEY.fullmatch(f.relative_to(copies.folder).as_posix())
    )
    return [StoredBlob(int(file.parts[-3]), file.name, file.stat().st_size) for file in files]


def _drop_rotten(copies: Folder, reporter: Reporter) -> None:
    for blob in tracked(_copies_in(copies), reporter, "Checking earlier copies"):
        if digest_of_file(copies.path(blob.key)) != blob.digest:
            reporter.note(f"{copies.path(blob.key)} is damaged, and is copied anew.")
            copies.delete(blob.key)


def _take_snapshot(store: Store, path: Path) -> list[StoredBlob]:
    path.unlink(missing_ok=True)
    with opened(path) as copy, store.transaction() as db:
        database.migrate(copy)
        one_moment = {"isolation_level": "REPEATABLE READ"} if store.is_shared else {}
        source = db.connection(execution_options=one_moment)
        for table in TABLES:
            for rows in batches_of(source, table):
                copy.execute(table.insert(), rows)
        waiting = {"state": "queued", "lease": None, "progress": 0.0}
        copy.execute(update(Job).filter_by(state="running").values(waiting))
        return blobs_in(copy)


def _save_blobs(
    store: Store, blobs: Collection[StoredBlob], copies: Folder, reporter: Reporter
) -> set[StoredBlob]:
    """Copy the blobs, and return those that could not be read."""
    unreadable = set()
    new = [blob for blob in blobs if copies.size(blob.key) != blob.size]
    for blob in tracked(new, reporter):
        try:
            copies.write(blob.key, blob.opened_in(store.blobs.objects), blob.size)
        except DamagedError:
            unreadable.add(blob)
    return unreadable


def _drop_all_but_newest(folder: Path, count: int) -> None:
    snapshots, needed = snapshots_in(folder), set[str]()
    for snapshot in snapshots[-count:]:
        with opened(snapshot) as db:
            needed.update(blob.key for blob in blobs_in(db))
    for snapshot in snapshots[:-count]:
        snapshot.unlink()
    for blob in _copies_in(copies := Folder(folder / "blobs")):
        if blob.key not in needed:
            copies.delete(blob.key)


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
        database.migrate(source)
        names = _team_names(source, team, store.is_shared)
        store.migrate()
        with store.transaction() as db:
            teams = {old: _team_id(db, old, name, reporter) for old, name in sorted(names.items())}
            if not blobs_only:
                _refuse_taken_names(source, db, teams)
        copies = Folder(snapshot.parent / "blobs")
        copied, lost = _restore_blobs(source, copies, store, teams, reporter)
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


def _restore_blobs(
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
