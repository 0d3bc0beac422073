"""Follow the folders that someone else's trainer writes to."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from histopick._utils.files import state_of
from histopick._utils.text import counted, number
from histopick.checkpoints.discovery import find_checkpoints
from histopick.checkpoints.files import CheckpointFile, shards_of
from histopick.client import Client
from histopick.client.api import Api
from histopick.client.scan import CheckpointScan, SavedEpoch
from histopick.client.weights import location_of
from histopick.errors import InputError, UnavailableError
from histopick.schemas.common import Axis
from histopick.schemas.readings import Location
from histopick.schemas.runs import CheckpointInfo, Rewind, RunInfo
from histopick.schemas.selections import titled
from histopick.schemas.suites import Suite
from histopick.workflows.execution import ExecutionOptions
from histopick.workflows.planning import RunPlan
from histopick.workflows.submission import Submission, set_suite, stopped_jobs

State = tuple[int, str]  # of a file: when it was last written, and its fingerprint

POLL_SECONDS = 3.0


def require_one_run_of_folders(runs: dict[str, list[str]]) -> None:
    sources, *others = runs.values()
    if others:
        raise InputError("--watch follows one run. Start it once for each folder.")
    for source in sources:
        if not Path(source).expanduser().is_dir():
            raise InputError(f"--watch follows folders, and {source} is none.")


def submit_as_written(client: Client, plan: RunPlan, execution: ExecutionOptions) -> Submission:
    """Submit checkpoints as they appear, until Ctrl-C or until none has for `idle` seconds."""
    if plan.draft.suite.budget not in (0, "auto"):
        raise InputError(
            "A budget would be spent on the first epochs. With --watch, use --budget auto or "
            "--budget 0."
        )
    api, scan = client.api, plan.scan
    suite, run = plan.draft.register(), client.run(plan.name)
    submission = Submission(run, stopped_jobs(api, run.id), warnings=plan.changes)
    submission.suite = set_suite(api, run, suite, plan, execution).suite
    watcher = Watcher(api, run.id, plan.sources, scan.asked_axis, scan.in_place, scan.start)
    try:
        api.reporter.status(
            f"Watching {', '.join(plan.sources)}. Ctrl-C ends it, and prints the picks."
        )
        watcher.poll_until_idle(execution.idle)
    except KeyboardInterrupt:
        submission.is_interrupted = True
    submission.suite = watcher.suite or submission.suite
    submission.problems = list(watcher.problems.values())
    return submission


@dataclass
class Watcher:
    api: Api
    run: int
    sources: list[str]
    axis: Axis | None = None
    in_place: bool = False
    start: CheckpointFile | None = None  # it waits for the first file, which tells the axis
    problems: dict[Path, str] = field(default_factory=dict)  # until the file changes
    suite: Suite | None = None  # if it has had to change the run's
    _seen: dict[Path, State] = field(default_factory=dict)
    _read: dict[Path, State] = field(default_factory=dict)
    _recorded: set[Path] = field(default_factory=set)  # by this watcher, and so of this run
    _told: set[tuple[object, str]] | None = None  # the epochs and names of the scores
    _told_at: RunInfo | None = None

    def poll_until_idle(self, idle: float | None) -> None:
        changed_at, said, pool = time.monotonic(), "", None
        self._tell_of_scores(self.api.run_info(self.run))  # what is there already is no news
        while True:
            try:
                if is_new := self.poll():
                    changed_at = time.monotonic()
                info = self.api.run_info(self.run)
                status, pool = _status(info), info.pool
                self._tell_of_scores(info)
                if (
                    idle is not None
                    and time.monotonic() - changed_at > idle
                    and not (is_new or info.jobs_left)
                ):
                    return
            except UnavailableError as error:
                status = str(error)
            if status != said:
                self.api.reporter.status(status)
                said = status
            self.api.check_workers(pool)
            time.sleep(POLL_SECONDS)

    def poll(self) -> bool:
        """Record the files that are as they were at the last poll. Gives whether any was new."""
        files, before, self._seen = {}, self._seen, {}
        for source in self.sources:
            with suppress(InputError, OSError):  # there is none yet, or one was just deleted
                for file in find_checkpoints([source]):
                    files[file.path] = file
                    with suppress(InputError, OSError):  # some of its parts are still to come
                        self._seen[file.path] = _state_of(file.path)
        for path in before.keys() - files.keys() - self._read.keys():
            if not {state[0] for state in self._seen.values()} & {before[path][0]}:  # not renamed
                self.api.reporter.note(f"{path} was deleted before it could be read.")
        self.problems = {path: text for path, text in self.problems.items() if path in files}
        changed = [path for path, state in self._seen.items() if state != self._read.get(path)]
        ready = [path for path in changed if self._seen[path] == before.get(path)]
        recorded = self._files_of_the_run() if ready else {}
        for path in sorted(ready, key=self._seen.__getitem__):  # in the order of their writing
            if (place := location_of(self.api, files[path])) and place == recorded.get(place.path):
                self._recorded.add(path)
            else:
                self._take(files[path])
            self._read[path] = self._seen[path]
        if ready:
            self.api.reconcile(self.run)
        return bool(changed)

    def _tell_of_scores(self, run: RunInfo) -> None:
        """Print the scores that have come since the last poll, with a line for each checkpoint."""
        if run == self._told_at and not run.jobs_left:
            return
        table = self.api.metrics(self.run)
        titles = {
            name: titled(name, each.scoring.direction, votes=each.votes or each.is_held_out)
            for each in run.evaluations
            if (name := each.metric_names[each.scoring.score]) in table and not each.sample_of
        }
        told, self._told, self._told_at = self._told, set(), run
        for row, epoch in enumerate(table["epoch"]):
            scored = [name for name in titles if table[name][row] is not None]
            self._told |= {(epoch, name) for name in scored}
            if new := [name for name in scored if told is not None and (epoch, name) not in told]:
                scores = ", ".join(f"{titles[name]} {number(table[name][row])}" for name in new)
                self.api.reporter.status(f"{run.at(int(epoch or 0)).title()}: {scores}.")

    def _files_of_the_run(self) -> dict[str, Location]:
        """Return each file as it was when the run recorded it."""
        places = (checkpoint.location for checkpoint in self.api.checkpoints(self.run))
        return {place.path: place for place in places if place}

    def _take(self, file: CheckpointFile) -> None:
        run = self.api.run_info(self.run)
        if self.start and self.start.path.absolute() == file.path.absolute():
            return
        files = [self.start, file] if self.start and not self._recorded else [file]
        scan = CheckpointScan(
            self.api,
            files,
            run.suite or Suite(),
            run,
            self.axis,
            self.in_place,
            is_whole=False,
            start=self.start,
        )
        scan.require_a_fitting_start()
        if branch := scan.common_branch():
            scan.suite = scan.suite.model_copy(update={"branch": branch})
            self.suite = self.api.put_suite(self.run, scan.suite).suite
        scan.take_axis()
        known = {checkpoint.epoch: checkpoint for checkpoint in self.api.checkpoints(self.run)}
        scan.pruned = {checkpoint.weights for checkpoint in known.values() if checkpoint.pruned}
        scan.record(self.run, (self._reconciled(saved, known) for saved in scan.epochs()))
        self.problems.pop(file.path, None)
        if not scan.problems:
            self._recorded.add(file.path)
        for problem in scan.problems:
            self.problems[file.path] = problem
            self.api.reporter.note(f"{problem} It is read again when it changes.")

    def _reconciled(self, saved: SavedEpoch, known: dict[int, CheckpointInfo]) -> SavedEpoch:
        """Rewind the run if a file is written anew with other weights for a known epoch: a restart.

        The run refuses any other file with such weights, be it a side copy or another run's.
        """
        label, before = saved.file.label, known.get(saved.epoch)
        saved.update.in_training = True
        is_rewritten = saved.file.path in self._recorded and any(
            c.file == label for c in known.values() if c.epoch >= saved.epoch
        )
        if before and before.weights == saved.update.weights:
            is_lasting = any(map(str.isdigit, label))  # which `checkpoint.pth` is not
            if not is_lasting and before.file not in (None, label):
                saved.update.file, saved.update.location = before.file, before.location
        elif before and before.weights and is_rewritten:
            self.api.http.send("POST", f"/runs/{self.run}/rewind", Rewind(to=saved.epoch))
            saved.update.replace, axis = True, saved.update.axis or "epoch"
            self.api.reporter.note(
                f"{label} now has other weights for {axis} {saved.epoch}, as after a restart. "
                f"The run goes on from these, and forgets its later {axis}s."
            )
        return saved


def _state_of(path: Path) -> State:
    parts = [path, *shards_of(path)]
    return max(part.stat().st_mtime_ns for part in parts), state_of(parts)


def _status(run: RunInfo) -> str:
    facts = [counted(run.checkpoints, "checkpoint"), f"{counted(run.jobs_left, 'job')} left"]
    aliases = [("recommended", run.recommended), *sorted(run.picks.items())]
    facts += [f"{name} is {run.at(epoch)}" for name, epoch in aliases if epoch is not None]
    stop = f" You can stop training: {run.advice.reason}." if run.advice and run.advice.stop else ""
    return f"{', '.join(facts)}.{stop}"
