"""Keep a job's lease while the child computes, and record how it ended."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

from sqlalchemy.orm import Session

from histopick._utils.devices import Device, probed
from histopick.errors import UnavailableError
from histopick_store import job_queue
from histopick_store.job_queue import Claim, LostClaimError
from histopick_store.logs import log
from histopick_store.models import Job
from histopick_store.reconcile import reconcile_after
from histopick_store.settings import StoreSettings
from histopick_store.store import Store
from histopick_worker.process import ChildProcess, Reply, Setup

# A renewal also notices a cancel, so it comes far more often than the lease needs.
RENEW_EVERY_SECONDS = 2.0
STOP_CHECK_SECONDS = 0.1


class Supervisor:
    def __init__(
        self, store: Store, device: Device, setup: Setup, stopping: threading.Event
    ) -> None:
        self.store, self.stopping = store, stopping
        self._device, self._setup = device, setup
        self._child: ChildProcess | None = None
        self._renew_seconds = min(RENEW_EVERY_SECONDS, store.settings.lease_seconds / 4)

    def run(self, claim: Claim) -> Reply | None:
        """Run the job. If the GPU failed and not the job, hand it back and raise `DeviceError`."""
        log.info("Job started", extra={"fields": claim._asdict()})
        reply = fault = None
        try:
            reply = self._await_reply(claim)
            if reply and (reply.traceback or reply.has_crashed):
                fault = self._device_fault(claim)
            state = self._record(claim, None if fault else reply)
        except LostClaimError:
            self.close()
            state = "no longer this worker's"
        except BaseException:
            self.close()
            raise
        log.info("Job is %s", state, extra={"fields": claim._asdict()})
        if fault:
            raise fault
        return reply

    def close(self) -> None:
        if self._child:
            self._child.kill()
        self._child = None

    def _await_reply(self, claim: Claim) -> Reply | None:
        """Wait for the child's reply, or return None if the worker is asked to stop first."""
        if self._child is None or not self._child.alive:
            self.close()
            self._child = ChildProcess(self.store.settings, self._device, self._setup)
        self._child.start(claim)
        renewed = time.monotonic()
        while not self.stopping.is_set():
            if reply := self._child.reply(STOP_CHECK_SECONDS):
                if reply.traceback or reply.is_out_of_memory:  # either may have poisoned CUDA
                    self.close()
                return reply
            if time.monotonic() - renewed >= self._renew_seconds:
                self._renew(claim)
                renewed = time.monotonic()
        self.close()
        return None

    def _device_fault(self, claim: Claim) -> BaseException | None:
        if self._device.gpu is None:
            return None
        with ThreadPoolExecutor(1) as pool:
            probe = pool.submit(probed, self._device.gpu)
            while not wait([probe], self._renew_seconds).done:
                self._renew(claim)
        return probe.exception()

    def _renew(self, claim: Claim) -> None:
        # The child computes on through an outage; its next write shows whether it still may.
        with suppress(UnavailableError), self.store.transaction() as db:
            job_queue.renew(db, self.store.settings, job_queue.held(db, claim))

    def _record(self, claim: Claim, reply: Reply | None) -> str:
        """Record the reply, and wait out an outage, so that it costs the job only one attempt."""
        while True:
            try:
                if reply and reply.retryable:
                    self.store.blobs.objects.check()
                with self.store.transaction() as db:
                    job = end_attempt(db, self.store.settings, claim, reply)
                return job.state
            except UnavailableError:
                if not self.store.is_shared or self.stopping.wait(self._renew_seconds):
                    raise
                self._renew(claim)


def end_attempt(db: Session, settings: StoreSettings, claim: Claim, reply: Reply | None) -> Job:
    """Record an attempt's end with what follows from it, so that no run looks finished early."""
    job = job_queue.held_with_run(db, claim)
    if reply is None:
        job_queue.requeue(db, job, "Its worker was stopped; queued again.")
    elif reply.error is None:
        job_queue.finish(job, reply.seconds)
    elif reply.retryable:
        job_queue.record_lost_attempt(db, settings, job, reply.error)
    else:
        if reply.traceback:
            job_queue.write_log(db, job, reply.traceback)
        job_queue.fail(db, job, reply.error)
    reconcile_after(db, job)
    return job
