"""What saving and restoring share: snapshots, and copying their rows and blobs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from sqlalchemy import Connection, Table, func, select

from histopick._utils.reporting import Reporter
from histopick.errors import DamagedError
from histopick_store import database
from histopick_store.blobs.catalogue import checked, key_of
from histopick_store.blobs.objects import Objects
from histopick_store.models import Base, Blob, Checkpoint, Worker

BATCH_ROWS = 500

# Each comes after those that it refers to.
TABLES = [table for table in Base.metadata.sorted_tables if table is not Worker.__table__]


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
