"""The worker of one device.

A GPU's worker takes a second job as the first nears its end. The two take turns on the GPU, so
one loads weights or fits heads while the other embeds.
"""

import shutil
import tempfile
import threading
import time
from collections.abc import Collection
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from sqlalchemy.orm import Session

from histopick._utils.devices import Device
from histopick.errors import UnavailableError
from histopick.schemas.jobs import EVALUATING, POOLS
from histopick_store import job_queue
from histopick_store.database import now, require_current
from histopick_store.job_queue import Claim, announce
from histopick_store.models import Job
from histopick_store.store import Store
from histopick_worker.supervisor import Reply, Setup, Supervisor

LOOK_EVERY_SECONDS = 0.5
NEAR_THE_END = 50_000  # forward passes: about 15 s of a ViT-L on an H100, enough to load the next
LEFT_TO_IDLE_WORKERS = timedelta(seconds=2)
GPU_IDLE_SECONDS = 30  # after which its processes end, which alone frees their contexts


def pools_of(device: Device) -> list[str]:
    return [pool for pool in POOLS if device.gpu or pool != "gpu"]


class Worker:
    def __init__(
        self,
        store: Store,
        name: str,
        device: Device,
        pools: Collection[str],
        stopping: threading.Event,
        *,
        is_the_users_own: bool = False,
    ) -> None:
        self.last_busy = time.monotonic()
        self._store, self._name, self._device, self._pools = store, name, device, pools
        self._stopping = stopping
        self._folder = Path(tempfile.mkdtemp(prefix="histopick-")) if device.gpu else None
        setup = Setup(
            is_the_users_own=is_the_users_own, turns=self._folder and self._folder / "turn"
        )
        self._at_once = 2 if device.gpu else 1
        self._lanes = [Supervisor(store, device, setup, stopping) for _ in range(self._at_once)]
        self._running: dict[Future[Reply | None], tuple[Supervisor, Claim]] = {}
        self._announced: tuple[bool, float] | None = None  # whether it was busy, and when
        self._paused_until = 0.0

    def drain(self) -> None:
        """Run jobs until none is waiting."""
        try:
            while (claim := self._claim()) or self._running:
                if claim:
                    self._start(claim)
                self._collect()
        finally:
            wait(self._running)
            self._running.clear()
        if self._device.gpu and time.monotonic() - self.last_busy > GPU_IDLE_SECONDS:
            for lane in self._lanes:
                lane.close()

    def close(self) -> None:
        for lane in self._lanes:
            lane.close()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        with suppress(Exception), self._store.transaction() as db:  # it would lapse anyway
            announce(db, self._name, self._pools, busy=False, seconds=-1)

    def _start(self, claim: Claim) -> None:
        busy, job = [lane for lane, _ in self._running.values()], Future[Reply | None]()
        lane = next(lane for lane in self._lanes if lane not in busy)

        def run() -> None:
            try:
                job.set_result(lane.run(claim))
            except BaseException as error:
                job.set_exception(error)

        # An executor's threads would keep a script from ending until the job has.
        threading.Thread(target=run, name="job", daemon=True).start()
        self._running[job] = lane, claim

    def _collect(self) -> None:
        for job in wait(self._running, LOOK_EVERY_SECONDS, FIRST_COMPLETED).done:
            del self._running[job]
            self.last_busy = time.monotonic()
            if (reply := job.result()) and reply.is_out_of_memory:
                # Another worker may have room, or this one when it has a single job, and later.
                self._at_once = 1
                self._paused_until = self.last_busy + self._store.settings.lease_seconds / 3

    def _claim(self) -> Claim | None:
        if pulse := self._store.settings.pulse_file:
            pulse.touch()
        has_room = len(self._running) < self._at_once and time.monotonic() >= self._paused_until
        may_claim = has_room and not self._stopping.is_set()
        if not (may_claim or self._is_due_to_announce(busy=bool(self._running))):
            return None
        try:
            with self._store.transaction() as db:
                claim = self._claim_in(db) if may_claim else None
                self._announce(db, busy=bool(claim or self._running))
        except UnavailableError:
            if not self._running:
                raise
            return None
        return claim

    def _claim_in(self, db: Session) -> Claim | None:
        settings = self._store.settings
        if self._store.is_shared:  # it may have been upgraded since this worker started
            require_current(db.connection())
        if not self._running:
            return job_queue.claim(db, settings, self._pools, self._name)
        [(_, claim)] = self._running.values()
        first = db.get(Job, claim.job_id)
        if not (
            first and _takes_turns(first) and first.work * (1 - first.progress) <= NEAR_THE_END
        ):
            return None
        old = now(db) - LEFT_TO_IDLE_WORKERS
        return job_queue.claim(
            db,
            settings,
            self._pools,
            self._name,
            lambda job: _takes_turns(job) and job.created_at <= old,
        )

    def _is_due_to_announce(self, *, busy: bool) -> bool:
        period, last = self._store.settings.poll_seconds, self._announced
        return last is None or last[0] != busy or time.monotonic() - last[1] >= period

    def _announce(self, db: Session, *, busy: bool) -> None:
        if self._is_due_to_announce(busy=busy):
            seconds = 3 * self._store.settings.poll_seconds
            announce(db, self._name, self._pools, busy=busy, seconds=seconds)
            self._announced = busy, time.monotonic()


def _takes_turns(job: Job) -> bool:
    return job.pool == "gpu" and job.kind in EVALUATING
