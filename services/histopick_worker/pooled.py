"""A Celery worker of a shared platform. A message only makes it look at the jobs table."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Collection

from celery import signals

from histopick._utils.devices import Device
from histopick.errors import DeviceError, HistopickError, with_cause
from histopick_store.broker import WAKE_TASK, Broker, queue_of
from histopick_store.logs import log
from histopick_store.store import Store
from histopick_worker.worker import Worker


def work(
    store: Store, device: Device, pools: Collection[str], idle_seconds: float | None = None
) -> None:
    """Run jobs until SIGTERM or Ctrl-C, which hands the running one back, or until idle."""
    broker, busy, stopping = Broker(store.settings), threading.Lock(), threading.Event()
    broker.check()
    store.blobs.objects.check()
    store.wake = broker.wake
    worker = Worker(store, f"{socket.gethostname()}-{os.getpid()}", device, pools, stopping)
    faults: list[DeviceError] = []

    def drain() -> None:
        with busy:
            try:
                worker.drain()
            except DeviceError as error:
                faults.append(error)
                stopping.set()
                os.kill(os.getpid(), signal.SIGTERM)
            except HistopickError as error:
                log.warning("No job can be taken: %s", with_cause(error))
            except Exception:
                log.exception("The worker met an unexpected error")

    def poll() -> None:
        """Make up for wake-ups that were lost, as when Redis is emptied or down."""
        drain()
        while not stopping.wait(store.settings.poll_seconds):
            drain()
            with busy:  # or a wake-up could start a job that the signal then takes away
                if idle_seconds is not None and time.monotonic() - worker.last_busy >= idle_seconds:
                    log.info("No job has come for %g s", idle_seconds)
                    stopping.set()
                    os.kill(os.getpid(), signal.SIGTERM)

    broker.app.task(name=WAKE_TASK)(drain)
    signals.setup_logging.connect(lambda **_: None, weak=False)  # ours stays
    signals.worker_shutting_down.connect(lambda **_: stopping.set(), weak=False)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # as it ends once Celery has started
    poller = threading.Thread(target=poll, name="poller", daemon=True)
    poller.start()
    log.info("Worker started", extra={"fields": {"pools": list(pools)}})
    try:
        # Threads, because a prefork child may not have children, and solo cannot stop softly.
        celery = broker.app.Worker(
            pool="threads",
            concurrency=1,
            queues=[queue_of(pool) for pool in pools],
            without_mingle=True,
            without_gossip=True,
            without_heartbeat=True,
            redirect_stdouts=False,
            quiet=True,
        )
        celery.start()
        if celery.exitcode:  # Celery logs what went wrong, and does not raise it
            raise HistopickError("The worker's connection to Redis failed. See the log above.")
    finally:
        stopping.set()
        poller.join()
        with busy:
            worker.close()
        if faults:
            raise faults[0]
