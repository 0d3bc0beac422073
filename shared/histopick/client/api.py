"""Typed calls of the REST API, for `Run` and the CLI. Not public."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from histopick._utils.files import Memo, cache_of, scratch_folder
from histopick._utils.reporting import Reporter
from histopick._utils.text import truncated_list
from histopick.checkpoints.vetting import staleness
from histopick.client.connection import Connection, Transfers
from histopick.errors import ConflictError, HistopickError, NotFoundError, UnavailableError
from histopick.schemas.common import Named, from_reply
from histopick.schemas.comparisons import Comparison, ComparisonRequest
from histopick.schemas.datasets import DatasetCreate, DatasetInfo, Index, Manifest
from histopick.schemas.explanations import Losses
from histopick.schemas.jobs import ACTIVE_STATES, JobInfo, JobState, RunProgress
from histopick.schemas.runs import CheckpointInfo, CheckpointUpdate, RunInfo, RunSummary
from histopick.schemas.selections import Columns, Selection, SelectionRequest
from histopick.schemas.suites import Suite
from histopick.schemas.teams import Identity
from histopick.schemas.training import TrainingInfo, TrainingRequest

M = TypeVar("M", bound=BaseModel)
Shared = TypeVar("Shared", DatasetInfo, RunSummary)

POLL_SECONDS = (0.05, 1.0)  # at first, and in the end


@dataclass
class Api:
    http: Connection
    home: Path
    reporter: Reporter
    shared_memo: Memo | None = None  # of checkpoint files, where other machines read them too
    _known_runs: dict[int, RunInfo | None] = field(default_factory=dict)

    @property
    def memo(self) -> Memo:
        return Memo(cache_of(self.home) / "memo")

    @property
    def weights_memo(self) -> Memo:
        return self.shared_memo or self.memo

    @property
    def transfers(self) -> Transfers:
        return Transfers(self.http)

    def scratch(self) -> Path:
        return scratch_folder(self.home)

    def cached(self, digest: str) -> Path:
        return cache_of(self.home) / "blobs" / digest

    def local_file(self, route: str, digest: str, *, is_stored: bool = True) -> Path:
        """Return the blob that a route gives, as a file that must not be changed."""
        if self.http.embedded and is_stored:
            return self.http.embedded.blob_path(digest)
        file = self.cached(digest)
        return file if file.exists() else self.transfers.download(route, file)

    def identity(self) -> Identity:
        return self.remembered(
            "identity", Identity, lambda: self.http.fetch(Identity, "GET", "/me")
        )

    def remembered(self, what: object, model: type[M], fetch: Callable[[], M]) -> M:
        """Return the server's answer or, while it is down, its last one, so that training can
        start.
        """
        if self.http.embedded:
            return fetch()
        key = [what, self.http.url, self.http.token]  # the memo keeps only a digest of its keys
        try:
            answer = fetch()
        except UnavailableError:
            if (known := self.memo.get(key, model)) is None:
                raise
            return known
        self.memo.put(key, answer)
        return answer

    def runs(self, name: str | None = None) -> list[RunSummary]:
        runs = list(self.http.pages(RunSummary, "/runs", name=name))
        self.http.run_names |= {run.id: run.full_name for run in runs}
        return runs

    def own_run(self, name: str) -> RunSummary | None:
        return next((run for run in self.runs(Named.checked({"name": name}).name) if run.own), None)

    def run(self, name: str) -> RunSummary:
        team, _, name = name.rpartition("/")
        if not (found := self.runs(name)) and name and not team:
            # A run that was named for its folder has a suffix that nobody could guess.
            alike = islice(self.http.pages(RunSummary, "/runs", search=name), 5)
            if names := truncated_list(run.name for run in alike):
                raise NotFoundError(f"There is no run named {name}. Did you mean {names}?")
        return _the_one(found, "run", team, name)

    def run_info(self, run: int) -> RunInfo:
        return self.http.fetch(RunInfo, "GET", f"/runs/{run}")

    def last_known(self, run: int) -> RunInfo | None:
        """Return what is known of a run. It asks once, so a training loop does not wait again."""
        if run not in self._known_runs or self.http.embedded:
            self._known_runs[run] = None
            with suppress(UnavailableError):
                self._known_runs[run] = self.remembered(
                    ["run info", run], RunInfo, lambda: self.run_info(run)
                )
        return self._known_runs[run]

    def put_suite(self, run: int, suite: Suite) -> RunInfo:
        self._known_runs[run] = info = self.http.fetch(RunInfo, "PUT", f"/runs/{run}/suite", suite)
        return info

    def start_training(self, run: int, request: TrainingRequest) -> TrainingInfo:
        return self.http.fetch(TrainingInfo, "PUT", f"/runs/{run}/training", request)

    def checkpoints(self, run: int) -> list[CheckpointInfo]:
        return list(self.http.pages(CheckpointInfo, f"/runs/{run}/checkpoints"))

    def put_checkpoint(self, run: int, epoch: int, update: CheckpointUpdate) -> CheckpointInfo:
        return self.http.fetch(CheckpointInfo, "PUT", f"/runs/{run}/checkpoints/{epoch}", update)

    def metrics(self, run: int) -> Columns:
        columns: Columns = self.http.send("GET", f"/runs/{run}/metrics").json()
        return columns

    def reconcile(self, run: int, *, trained: bool = False) -> None:
        """Say that no more epochs follow for now or, if it is `trained`, at all."""
        self.http.send("POST", f"/runs/{run}/reconcile", params={"trained": trained})

    def progress(self, run: int) -> RunProgress:
        return self.http.fetch(RunProgress, "GET", f"/runs/{run}/progress")

    def select(self, request: SelectionRequest) -> Selection:
        selection = self.http.fetch(Selection, "POST", "/selections", request)
        run = self.run(selection.run).id if request.others and selection.run else request.run
        if selection.explanation and (query := selection.losses_query()):
            try:
                reply = self.http.send("GET", f"/runs/{run}/losses", retry=False, params=query)
                selection.explanation.losses = from_reply(Losses, reply.json())
            except HistopickError as error:  # the answer needs no blob, so it stands
                selection.warn_of_unread_losses(error)
        # A server checks only the files that its own program named.
        for epoch in sorted(
            {c.epoch for c in selection.choices().values() if c.file and c.weights}
        ):
            info = self.checkpoint(run, epoch)
            if (place := info.location) and place.host and place.staleness():
                version = self.run_info(run).reader_version
                if why := staleness(place, info.weights, info.reading, version, self.memo):
                    selection.disown_file(epoch, why, has_copy=not info.pruned)
        return selection

    def comparison(self, request: ComparisonRequest) -> Comparison:
        query = request.model_dump(exclude_defaults=True)
        return from_reply(Comparison, self.http.send("GET", "/comparison", params=query).json())

    def checkpoint(self, run: int, epoch: int) -> CheckpointInfo:
        return self.http.fetch(CheckpointInfo, "GET", f"/runs/{run}/checkpoints/{epoch}")

    def datasets(self, name: str | None = None) -> list[DatasetInfo]:
        return list(self.http.pages(DatasetInfo, "/datasets", name=name))

    def dataset(self, name: str) -> DatasetInfo:
        team, _, name = name.rpartition("/")
        return _the_one(self.datasets(name), "dataset", team, name)

    def index(self, dataset: DatasetInfo) -> Index:
        return self.http.fetch(
            Index, "GET", f"/datasets/{dataset.id}/blobs/{dataset.manifest.index}"
        )

    def create_dataset(self, name: str, manifest: Manifest) -> DatasetInfo:
        body = DatasetCreate.checked({"name": name, "manifest": manifest})
        return self.http.fetch(DatasetInfo, "POST", "/datasets", body)

    def jobs(self, run: int | None = None, state: JobState | None = None) -> list[JobInfo]:
        return list(self.http.pages(JobInfo, "/jobs", run=run, state=state))

    def job(self, job: int) -> JobInfo:
        return self.http.fetch(JobInfo, "GET", f"/jobs/{job}")

    def wait_for(self, job: JobInfo, show: Callable[[float], None]) -> JobInfo:
        """Wait for the job to end, and return it. `show` gets its progress meanwhile."""
        with self.polling(job.pool) as pause:
            while (job := self.job(job.id)).state in ACTIVE_STATES:
                show(job.progress)
                pause()
        return job

    @contextmanager
    def polling(self, pool: str | None) -> Iterator[Callable[[], float]]:
        """Yield a pause, which sleeps a little longer each time, and says how long all took."""
        started = time.monotonic()

        def pause() -> float:
            self.check_workers(pool)
            time.sleep(min(POLL_SECONDS[0] + (time.monotonic() - started) / 20, POLL_SECONDS[1]))
            return time.monotonic() - started

        yield pause
        self._tell_of_devices()  # one may have failed during the last pause

    def check_workers(self, pool: str | None) -> None:
        if self.http.embedded:
            self.http.embedded.check(pool)
        self._tell_of_devices()

    def _tell_of_devices(self) -> None:
        for note in self.http.embedded.notes() if self.http.embedded else ():
            self.reporter.note_once(note)

    def retry(self, job: int) -> JobInfo:
        return self.http.fetch(JobInfo, "POST", f"/jobs/{job}/retry")


def _the_one(found: list[Shared], kind: str, team: str, name: str) -> Shared:
    """Choose the one of that team; or else the caller's own; or else the only one."""
    chosen = [x for x in found if x.team == team] if team else [x for x in found if x.own] or found
    if not chosen:
        whose = f"Team {team} shares" if team else "There is"
        raise NotFoundError(f"{whose} no {kind} named {name}. See `histopick {kind} list`.")
    if len(chosen) > 1:
        raise ConflictError(
            f"Several teams share such a {kind}: "
            f"{truncated_list(f'{x.team}/{name}' for x in chosen)}."
        )
    return chosen[0]
