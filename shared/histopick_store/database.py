"""Connect to SQLite or PostgreSQL, keep its schema current, and say plainly what went wrong."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import (
    URL,
    Connection,
    Engine,
    Table,
    create_engine,
    event,
    exc,
    func,
    make_url,
    select,
    text,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

from histopick.errors import DiskFullError, InputError, UnavailableError
from histopick_store.models import Base, UtcDateTime
from histopick_store.settings import StoreSettings

SQLITE_BUSY_SECONDS = 60

_to_json = partial(json.dumps, allow_nan=False)
_SQLITE_TROUBLE = {
    sqlite3.SQLITE_BUSY: "Another histopick process holds it; resume or end that one.",
    sqlite3.SQLITE_CANTOPEN: "Check the permissions and the free space of HISTOPICK_HOME.",
    sqlite3.SQLITE_IOERR: "Check the disk and the free space of HISTOPICK_HOME.",
    sqlite3.SQLITE_READONLY: "Check the permissions of HISTOPICK_HOME.",
    sqlite3.SQLITE_CORRUPT: "Restore it from a backup.",
    sqlite3.SQLITE_NOTADB: "Restore it from a backup, or choose another HISTOPICK_HOME.",
}
_POSTGRESQL_TROUBLE = {
    "42501": "denies its user a right. Make that user the database's owner",
    "53100": "has no disk space left",
    "57014": "took longer than HISTOPICK_REQUEST_SECONDS",
}
LEAST_SQLITE = (3, 35)  # for RETURNING
MIGRATION_LOCK = 0x686973746F  # any number that other programs do not lock


def connect(settings: StoreSettings) -> Engine:
    if settings.database_url is None:
        return connect_sqlite(settings.database_path)
    url = postgresql_url(settings.database_url, "HISTOPICK_DATABASE_URL")
    milliseconds = round(1000 * settings.request_seconds)
    ours = {"connect_timeout": "5", "tcp_user_timeout": str(milliseconds), "keepalives_idle": "10"}
    # The second frees the locks of a process that froze in mid-transaction. The URL's own win.
    options = (
        f"-c statement_timeout={milliseconds} "
        f"-c idle_in_transaction_session_timeout={2 * milliseconds} {url.query.get('options', '')}"
    )
    return create_engine(
        # SQLAlchemy's default is psycopg 3.
        url.set(drivername="postgresql+psycopg2", query={**ours, **url.query, "options": options}),
        json_serializer=_to_json,
        executemany_mode="values_plus_batch",  # an epoch's scores in one round trip
        pool_pre_ping=True,
        pool_size=10,
        pool_timeout=settings.request_seconds,
    )


def postgresql_url(text: str, variable: str) -> URL:
    with suppress(exc.ArgumentError, ValueError):
        if (url := make_url(text)).get_backend_name() in ("postgresql", "postgres"):
            return url
    raise InputError(f"{variable} must look like postgresql://USER:PASSWORD@HOST/NAME.")


@contextmanager
def explained(engine: Engine) -> Iterator[None]:
    try:
        yield
    except exc.TimeoutError as error:
        raise UnavailableError("Every connection to the database is busy.") from error
    except exc.DBAPIError as error:
        code = getattr(error.orig, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_FULL:
            raise DiskFullError.at(engine.url.database) from None
        if code in _SQLITE_TROUBLE:
            message = f"{engine.url.database}: {error.orig}. {_SQLITE_TROUBLE[code]}"
            raise UnavailableError(message) from None
        if trouble := _POSTGRESQL_TROUBLE.get(getattr(error.orig, "pgcode", "")):
            raise UnavailableError(f"The database (HISTOPICK_DATABASE_URL) {trouble}.") from error
        passing = isinstance(error, exc.OperationalError) or error.connection_invalidated
        if passing and engine.dialect.name == "postgresql":
            raise UnavailableError(
                "The database (HISTOPICK_DATABASE_URL) does not answer."
            ) from error
        raise


def now(db: Session) -> datetime:
    """Return the database's clock, which every machine agrees on."""
    return db.scalars(select(func.now(type_=UtcDateTime))).one()


def insert(db: Session, table: type[Base] | Table) -> sqlite.Insert | postgresql.Insert:
    """Return an INSERT that takes an ON CONFLICT clause."""
    return (sqlite.insert if db.get_bind().dialect.name == "sqlite" else postgresql.insert)(table)


def copy_database(path: Path, folder: Path) -> Path:
    """Copy SQLite's file as of one moment. It is only read, even if it is of an older format."""
    try:
        with (
            closing(
                sqlite3.connect(
                    f"{path.absolute().as_uri()}?mode=ro", SQLITE_BUSY_SECONDS, uri=True
                )
            ) as source,
            closing(sqlite3.connect(folder / path.name)) as target,
        ):
            source.backup(target)
    except sqlite3.Error as error:
        if error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_FULL:
            raise DiskFullError.at(folder) from None
        raise InputError(f"{path} cannot be read: {error}.") from None
    return folder / path.name


def connect_sqlite(path: Path) -> Engine:
    if sqlite3.sqlite_version_info < LEAST_SQLITE:
        raise UnavailableError(
            f"This Python has SQLite {sqlite3.sqlite_version}, and a home needs 3.35. Use a Python "
            "from conda-forge or uv, or a shared server."
        )
    # The default rollback journal stays: homes are often on NFS, where WAL is unsafe.
    engine = create_engine(
        URL.create("sqlite", database=str(path)),
        connect_args={"timeout": SQLITE_BUSY_SECONDS, "isolation_level": None},
        json_serializer=_to_json,
    )

    @event.listens_for(engine, "connect")
    def enforce_foreign_keys(connection: Any, _: object) -> None:
        connection.execute("PRAGMA foreign_keys = ON")

    @event.listens_for(engine, "begin")
    def lock_at_once(connection: Connection) -> None:
        # A transaction that reads first and locks later can fail without waiting its turn.
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    return engine


def migrate(connection: Connection) -> None:
    if connection.dialect.name == "postgresql":
        connection.execute(text("SET LOCAL statement_timeout = 0"))
        connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": MIGRATION_LOCK})
    if not _is_current(connection):
        config = _config()
        config.attributes["connection"] = connection
        command.upgrade(config, "head")


def require_current(connection: Connection) -> None:
    if not _is_current(connection):
        raise InputError(
            "The database is new or of an older format. Run `histopick admin migrate`."
        )


def _is_current(connection: Connection) -> bool:
    scripts = _scripts()
    current = MigrationContext.configure(connection).get_current_revision()
    if current not in {None, *(script.revision for script in scripts.walk_revisions())}:
        raise InputError(
            f"A newer histopick wrote this database (format {current}). Upgrade histopick."
        )
    return current == scripts.get_current_head()


@cache
def _scripts() -> ScriptDirectory:
    return ScriptDirectory.from_config(_config())


def _config() -> Config:
    config = Config()
    config.set_main_option("script_location", "histopick_migrations:.")
    return config
