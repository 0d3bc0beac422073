"""Jobs, and a run's progress through them."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from histopick._utils.text import counted

JobKind = Literal["evaluate", "embed", "tile", "train", "miso"]
JobState = Literal["queued", "running", "done", "failed", "cancelled"]
ACTIVE_STATES: tuple[JobState, ...] = ("queued", "running")
STOPPED_STATES: tuple[JobState, ...] = ("failed", "cancelled")
EVALUATING: tuple[JobKind, ...] = ("evaluate", "embed")  # whose work is in forward passes
POOLS = ("cpu", "gpu", "train")


class JobInfo(BaseModel):
    id: int
    kind: JobKind
    title: str
    run: str | None
    epoch: int | None
    evaluations: list[str]
    pool: str
    state: JobState
    attempt: int
    progress: float = Field(description="From 0 to 1.")
    error: str | None
    created_at: datetime
    seconds: float | None = Field(description="How long its last attempt took.")
    seconds_left: float | None
    worker: str | None
    waiting: str | None = Field(description="Why it has not started.")
    result: dict[str, Any] | None = Field(description="Of a job that belongs to no run.")
    artifacts: list[str]


class WorkerInfo(BaseModel):
    name: str
    pools: list[str]
    busy: bool


class JobLog(BaseModel):
    log: str


class JobCount(BaseModel):
    jobs: int


class RunProgress(BaseModel):
    jobs: dict[JobState, int]
    work_left: float = Field(description="In forward passes of a tile.")
    running: list[JobInfo]
    waiting: str | None = Field(None, description="Why none of its queued jobs is running.")

    @property
    def finished(self) -> bool:
        return not any(self.jobs[state] for state in ACTIVE_STATES)

    def describe(self) -> str:
        left = sum(self.jobs[state] for state in ACTIVE_STATES)
        doing = self.running[0].title if self.running else "Waiting for a worker"
        doing += f", and {len(self.running) - 1} more" if len(self.running) > 1 else ""
        return f"{doing} ({counted(left, 'job')} left)" if left else "Evaluated"
