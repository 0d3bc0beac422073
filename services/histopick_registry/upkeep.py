"""What the registry does by itself. Any number of replicas may do it at once."""

import threading
import time
from collections.abc import Iterable

from sqlalchemy import select

from histopick.errors import UnavailableError, with_cause
from histopick_store import job_queue
from histopick_store.database import now
from histopick_store.gc import collect
from histopick_store.job_queue import forget_dead_workers
from histopick_store.logs import log
from histopick_store.models import Run
from histopick_store.reconcile import reconcile_wholly
from histopick_store.store import Store

COLLECT_EVERY_SECONDS = 3600
# SQLite queues nobody: those who wait for its lock only try again, at most 0.1 s apart.
TURN_SECONDS, PAUSE_SECONDS = 0.25, 0.12


def keep_up(store: Store, stopping: threading.Event) -> None:
    collect_at = time.monotonic()
    while not stopping.wait(store.settings.lease_seconds / 4):
        try:
            catch_up(store)
            if time.monotonic() >= collect_at:
                collect_at = time.monotonic() + COLLECT_EVERY_SECONDS
                collect(store, store.settings.blob_grace_seconds)
        except UnavailableError as error:
            log.warning("Upkeep is put off: %s", with_cause(error))
        except Exception:
            log.exception("Upkeep failed")


def catch_up(store: Store) -> None:
    with store.transaction() as db:
        forget_dead_workers(db)
        runs = job_queue.requeue_expired(db, store.settings)
    reconcile_due(store, runs)


def reconcile_due(store: Store, also: Iterable[int] = ()) -> None:
    with store.transaction() as db:
        runs = {*also, *db.scalars(select(Run.id).where(Run.reconcile_at <= now(db)))}
    pause_at = time.monotonic() + TURN_SECONDS
    for run_id in runs:
        if time.monotonic() > pause_at and not store.is_shared:
            time.sleep(PAUSE_SECONDS)
            pause_at = time.monotonic() + TURN_SECONDS
        with store.transaction() as db:
            if run := db.get(Run, run_id, with_for_update={"key_share": True}):
                reconcile_wholly(db, run)
