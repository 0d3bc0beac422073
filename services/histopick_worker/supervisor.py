"""Keep a job's lease while the child computes, and record how it ended."""

import json
import os
import queue
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

from pydantic import BaseModel
from sqlalchemy.orm import Session

from histopick._utils.devices import Device, probed
from histopick.errors import MORE_MEMORY, UnavailableError
from histopick_store import job_queue
from histopick_store.job_queue import Claim, LostClaimError
from histopick_store.logs import log
from histopick_store.models import Job
from histopick_store.reconcile import reconcile_after
from histopick_store.settings import StoreSettings
from histopick_store.store import Store

# Otherwise glibc gives every batch's activations back to the kernel, and faults them in again.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
_NO_COMPILER = {"TORCH_DISABLE_NATIVE_JIT": "1"}  # torch's Triton kernels would need one
# A renewal also notices a cancel, so it comes far more often than the lease needs.
RENEW_EVERY_SECONDS = 2.0
STOP_CHECK_SECONDS = 0.1


class Setup(BaseModel):
    is_the_users_own: bool  # only then are the `py:` models run that the user has named
    turns: Path | None = None


class Reply(BaseModel):
    seconds: float = 0
    error: str | None = None
    retryable: bool = False  # the error, so that another attempt is worth making
    is_out_of_memory: bool = False
    has_crashed: bool = False  # or stalled
    traceback: str | None = None


class ChildProcess:
    """A fresh interpreter and not a fork, since CUDA does not survive one."""

    def __init__(self, settings: StoreSettings, device: Device, setup: Setup) -> None:
        self._process = subprocess.Popen(
            # -P keeps a `random.py` in the user's working folder from shadowing a library.
            [sys.executable, "-P", "-m", "histopick_worker.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_KEEP_FREED_MEMORY | _NO_COMPILER | dict(os.environ) | device.variables(),
            text=True,
            start_new_session=True,  # Ctrl-C goes to the supervisor, which hands the job back
        )
        self._stall_seconds, self._heard_at = settings.stall_seconds, time.monotonic()
        self._replies: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()
        self._write(settings.model_dump_json())
        self._write(setup.model_dump_json())

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def start(self, claim: Claim) -> None:
        self._heard_at = time.monotonic()
        self._write(json.dumps(claim))

    def reply(self, timeout: float) -> Reply | None:
        """Return the child's reply, or None while it is still at work."""
        try:
            line = self._replies.get(timeout=timeout)
        except queue.Empty:
            if time.monotonic() - self._heard_at < self._stall_seconds:
                return None
            self.kill()
            error = f"It made no progress for {self._stall_seconds:g} s."
            return Reply(error=error, retryable=True, has_crashed=True)
        if line is None:
            died = f"Its process died with status {self._process.wait()}"
            error = f"{died}, perhaps for lack of memory. {MORE_MEMORY}"
            return Reply(error=error, retryable=True, has_crashed=True)
        return Reply.model_validate_json(line)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(BrokenPipeError):
            cast(IO[str], self._process.stdin).close()

    def _write(self, line: str) -> None:
        with suppress(BrokenPipeError):  # `reply` reports the death
            print(line, file=self._process.stdin, flush=True)

    def _read(self) -> None:
        with cast(IO[str], self._process.stdout) as lines:
            for line in lines:
                self._heard_at = time.monotonic()
                if line.strip():
                    self._replies.put(line)
        self._replies.put(None)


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
