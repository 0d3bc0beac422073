"""The workers of an embedded home. Of the processes that share it, one has each device.

A worker holds a file lock under its name, so any other can tell at once that it has died.
"""

import socket
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial

from filelock import BaseFileLock, FileLock, Timeout

from histopick._utils.devices import Device, default_device
from histopick._utils.files import digest_of
from histopick.errors import DeviceError, HistopickError, UnavailableError
from histopick_store import job_queue
from histopick_store.job_queue import live_workers
from histopick_store.store import Store
from histopick_worker.worker import Worker, pools_of

# Other processes queue jobs too, and their wake-ups do not reach this one.
POLL_SECONDS = 0.5


class LocalWorkers:
    """They start at the first wake-up, so a command that only reads computes nothing."""

    def __init__(
        self, store: Store, devices: Sequence[Device] = (), *, is_the_users_own: bool = False
    ) -> None:
        """Prepare a worker for each device.

        Without devices there is one, on the first working GPU.
        """
        self._store, self._is_the_users_own = store, is_the_users_own
        self._stopping, self._starting = threading.Event(), threading.Lock()
        given: list[Device | None] = [*devices] or [None]
        self._woken = {device: threading.Event() for device in given}
        self._threads: dict[Device | None, threading.Thread] = {}
        self._broken: dict[Device | None, str] = {}
        self._notes: list[str] = []
        self._failure: Exception | None = None

    def wake(self, pool: str = "") -> None:
        with self._starting:
            for device, woken in self._woken.items():
                thread = self._threads.get(device)
                if not (
                    (thread and thread.is_alive())
                    or device in self._broken
                    or self._stopping.is_set()
                ):
                    self._failure = None
                    thread = threading.Thread(
                        target=self._run, args=[device], name="worker", daemon=True
                    )
                    self._threads[device] = thread
                    thread.start()
                woken.set()

    def check(self, pool: str | None = None) -> None:
        """Raise if waiting for that pool's jobs would never end."""
        if isinstance(self._failure, HistopickError):  # such as a disk too full to record it on
            raise self._failure
        if self._failure:
            raise UnavailableError(f"The worker stopped: {self._failure!r}") from self._failure
        if len(self._broken) == len(self._woken):
            raise DeviceError(f"{' '.join(self._broken.values())} The jobs stay queued.")
        if pool == "gpu" and not self._is_a_gpu_at_hand():
            remedy = (
                "They stay queued: run the command again on a GPU. To score everything anew on "
                'the CPU, set pool = "cpu" in a --config file.'
            )
            lack = "There are jobs for a GPU, and no worker here has one."
            raise DeviceError(" ".join([lack, *self._notes, remedy]))

    def notes(self) -> list[str]:
        return [
            *self._notes,
            *(f"{why} The others take its jobs." for why in self._broken.values()),
        ]

    def stop(self) -> None:
        with self._starting:
            self._stopping.set()
        for device, thread in self._threads.items():
            self._woken[device].set()
            thread.join()

    def _is_a_gpu_at_hand(self) -> bool:
        if any(self._resolved(device).gpu for device in self._woken):
            return True
        with self._store.transaction() as db:  # another process may share this home
            return any("gpu" in worker.pools for worker in live_workers(db))

    def _resolved(self, device: Device | None) -> Device:
        if device:
            return device
        device, problem = default_device()
        if problem and self._store.settings.default_pool != "cpu":
            self._notes = [f"{problem} Only the CPU computes here."]
        return device

    def _run(self, given: Device | None) -> None:
        try:
            device = self._resolved(given)
            name = f"{socket.gethostname()}-{device.name}"
            while not (self._stopping.is_set() or given in self._broken):
                with suppress(Timeout), self._lock_of(name).acquire(timeout=POLL_SECONDS):
                    self._work(name, device, given)
        except Exception as error:
            self._failure = error

    def _work(self, name: str, device: Device, given: Device | None) -> None:
        pools, is_own, woken = pools_of(device), self._is_the_users_own, self._woken[given]
        worker = Worker(self._store, name, device, pools, self._stopping, is_the_users_own=is_own)
        with closing(worker):
            while not self._stopping.is_set():
                woken.clear()
                with self._store.transaction() as db:
                    job_queue.reclaim(db, partial(self._is_dead, name))
                try:
                    worker.drain()
                except DeviceError as error:  # noted at once: the others may soon end its jobs
                    self._broken = self._broken | {given: str(error)}
                    return
                woken.wait(0 if self._stopping.is_set() else POLL_SECONDS)

    def _is_dead(self, own: str, name: str) -> bool:
        """Tell whether the worker of that name has ended.

        A job under this idle worker's own name is that of the last process to have had it.
        """
        with suppress(Timeout):
            if name != own:
                with self._lock_of(name).acquire(blocking=False):
                    pass
            return True
        return False

    def _lock_of(self, name: str) -> BaseFileLock:
        return FileLock(self._store.settings.home / "workers" / f"{digest_of(name)[:16]}.lock")
