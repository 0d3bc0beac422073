"""The rows, the blobs and the wake-up that a service works with."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sqlalchemy.orm import Session

from histopick._utils.devices import local_pool
from histopick._utils.files import make_home
from histopick.schemas.settings import Pool
from histopick_store import database
from histopick_store.blobs import Blobs
from histopick_store.blobs.cache import Cache
from histopick_store.blobs.objects import Folder, Objects
from histopick_store.settings import StoreSettings


class Store:
    def __init__(self, settings: StoreSettings) -> None:
        self.settings = settings
        self.engine = database.connect(settings)
        cache = Cache(settings.cache, settings.cache_bytes)
        incoming = settings.home / "blobs" / "incoming"
        self.blobs = Blobs(_objects(settings), cache, incoming, self.transaction)
        # Called with a pool's name after a transaction that left jobs waiting in it.
        self.wake: Callable[[str], None] = lambda pool: None

    @property
    def is_shared(self) -> bool:
        return self.settings.database_url is not None

    @property
    def default_pool(self) -> Pool:
        # A shared server's own machine says nothing about its workers.
        return self.settings.default_pool or ("cpu" if self.is_shared else local_pool())

    def migrate(self) -> None:
        """Make or upgrade the tables and the bucket."""
        if not self.is_shared:
            make_home(self.settings.home)
        with self.transaction() as db:
            database.migrate(db.connection())
            if self.is_shared and self.settings.scaler_url:
                from histopick_store.scaler import ensure_role  # of no use embedded

                ensure_role(db, self.settings.scaler_url)
        self.blobs.objects.prepare()

    def open(self) -> "Store":
        """Open the store. A home upgrades itself and a shared database only on its admin's word."""
        if self.is_shared:
            self.check_database()
        else:
            self.migrate()
        return self

    def check_database(self) -> None:
        with self.transaction() as db:
            database.require_current(db.connection())

    @contextmanager
    def transaction(self) -> Iterator[Session]:
        with (
            database.explained(self.engine),
            Session(self.engine, expire_on_commit=False) as db,
            db.begin(),
        ):
            yield db
        for pool in db.info.get("wake", ()):
            self.wake(pool)


def wake_after_commit(db: Session, pool: str) -> None:
    db.info.setdefault("wake", set()).add(pool)


def _objects(settings: StoreSettings) -> Objects:
    if settings.s3_endpoint is None:
        return Folder(settings.home / "blobs")
    from histopick_store.blobs.s3 import Bucket  # slow to import, and of no use embedded

    return Bucket(settings)
