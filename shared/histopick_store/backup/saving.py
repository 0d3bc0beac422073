"""Back up the rows and the blobs together, while both are in use."""

import re
import shutil
import tempfile
from collections.abc import Collection
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from sqlalchemy import insert, select, update

from histopick._utils.files import (
    PARTIAL_SUFFIX,
    atomic_write,
    digest_of_file,
    entries,
    remove_partial,
)
from histopick._utils.reporting import Reporter
from histopick._utils.text import counted
from histopick.errors import DamagedError, InputError
from histopick_store import schema
from histopick_store.backup.snapshots import (
    TABLES,
    StoredBlob,
    batches_of,
    blobs_in,
    count_in_place,
    opened,
    snapshots_in,
    tracked,
)
from histopick_store.blobs.objects import Folder
from histopick_store.models import Blob, Event, Job
from histopick_store.store import Store

MARKER = "histopick-backup"
_KEY = re.compile(r"\d+/[0-9a-f]{2}/[0-9a-f]{64}")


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
            unreadable = _copy_blobs(store, blobs, copies, reporter)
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
        schema.migrate(copy)
        one_moment = {"isolation_level": "REPEATABLE READ"} if store.is_shared else {}
        source = db.connection(execution_options=one_moment)
        for table in TABLES:
            for rows in batches_of(source, table):
                copy.execute(insert(table), rows)
        waiting = {"state": "queued", "lease": None, "progress": 0.0}
        copy.execute(update(Job).filter_by(state="running").values(waiting))
        return blobs_in(copy)


def _copy_blobs(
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
