"""One attempt at a job, in the child process."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel
from sqlalchemy.orm import Session

from histopick.errors import UnavailableError
from histopick_store import job_queue
from histopick_store.job_queue import Claim
from histopick_store.models import Job
from histopick_store.store import Store

PROGRESS_EVERY_SECONDS = 1.0


@dataclass
class Attempt:
    store: Store
    claim: Claim
    heartbeat: Callable[[], None] = lambda: None
    turns: Path | None = None  # the lock by which the jobs of one GPU take turns
    warm: dict[str, object] = field(default_factory=dict)  # what it may leave for the next job
    _work_done: float = 0
    _reported_at: float = field(default_factory=time.monotonic)
    # The rate is taken from the first report on, so that work resumed at once does not count.
    _first_report: tuple[float, float] | None = None

    @contextmanager
    def transaction(self, *, with_run: bool = False) -> Iterator[tuple[Session, Job]]:
        """Begin a transaction, or raise `LostClaimError` if the job is no longer this attempt's."""
        with self.store.transaction() as db:
            yield db, (job_queue.held_with_run if with_run else job_queue.held)(db, self.claim)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Have the device alone, and hand back its memory afterwards."""
        with ExitStack() as stack:
            while self.turns:
                with suppress(Timeout):
                    lock = FileLock(self.turns)
                    stack.enter_context(lock.acquire(PROGRESS_EVERY_SECONDS, poll_interval=0.01))
                    stack.callback(free_gpu_memory)
                    break
                self.heartbeat()
            yield

    def advance(self, work: float) -> None:
        self._work_done += work
        if (now := time.monotonic()) - self._reported_at < PROGRESS_EVERY_SECONDS:
            return
        self.heartbeat()
        since, done_then = self._first_report = self._first_report or (now, self._work_done)
        with suppress(UnavailableError), self.transaction() as (_, job):
            job.progress = min(1.0, self._work_done / job.work)
            if self._work_done > done_then:
                pace = (now - since) / (self._work_done - done_then)
                job.seconds_left = pace * job.work * (1 - job.progress)
        self._reported_at = time.monotonic()

    def log(self, message: str) -> None:
        self.heartbeat()
        with suppress(UnavailableError), self.transaction() as (db, job):
            job_queue.write_log(db, job, message)

    def keep(self, result: BaseModel | None, artifacts: Mapping[str, str]) -> None:
        """Record what the job has made, in place of what it kept before."""
        with self.transaction() as (_, job):
            job.result = result.model_dump(mode="json") if result else None
            job.artifacts = dict(artifacts)


def free_gpu_memory() -> None:
    if torch := sys.modules.get("torch"):  # a job that tiles never imports it
        torch.cuda.empty_cache()
