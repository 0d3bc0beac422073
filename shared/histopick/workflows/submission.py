"""Submit a run's checkpoints for scoring, and wait for its selection."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

from histopick._utils.text import counted, truncated_list
from histopick.checkpoints.files import CheckpointFile
from histopick.client import Client, Run
from histopick.client.api import Api
from histopick.client.rescoring import why_scored_again
from histopick.client.scan import SavedEpoch
from histopick.errors import ConflictError, DamagedError, InputError
from histopick.evaluation.result_files import ResultFiles
from histopick.render import Selection
from histopick.schemas.common import Axis, Notice
from histopick.schemas.jobs import JobInfo
from histopick.schemas.readings import is_features
from histopick.schemas.runs import RunInfo
from histopick.schemas.selections import SelectionRequest
from histopick.schemas.suites import Suite
from histopick.selection.budget import search_in
from histopick.workflows.execution import ExecutionOptions
from histopick.workflows.planning import RunPlan

MAX_PROBLEMS = 3  # where every file fails, they mostly do so alike


class NoEpochError(InputError):
    pass


@dataclass
class Submission:
    """A run whose jobs are queued."""

    run: Run
    retry: list[JobInfo]  # had stopped before the command began; one cancelled since stays so
    suite: Suite | None = None  # that the command set, and that its answer must be about
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    is_interrupted: bool = False  # the user wants the answer so far
    is_dropped: bool = False  # another run of its sweep is surely better


def submit(client: Client, plan: RunPlan, execution: ExecutionOptions) -> Submission:
    """Pack the data and record each checkpoint, for which the registry queues what is missing."""
    api, scan, existing = client.api, plan.scan, plan.existing
    stopped = stopped_jobs(api, existing.id) if existing else []
    suite = plan.draft.register()
    _require_features_for_each(api, scan.files, suite)
    # Then pruned epochs lack no score, and are read again only if a copy is asked for.
    if existing and suite == existing.suite and execution.in_place is not False:
        scan.pruned = {c.weights for c in api.checkpoints(existing.id) if c.pruned}
    rest = scan.epochs()
    if (first := list(islice(rest, 1))) or scan.pruned:  # so that a typo makes no run
        scan.take_axis()
        run = client.run(plan.name)
        info = set_suite(api, run, suite, plan, execution)
        epochs: Iterable[SavedEpoch] = chain(first, rest)
        if execution.results:
            epochs = Gathering(api, execution.results, info).before_each(epochs)
        if scan.record(run.id, epochs) or scan.pruned:
            return Submission(run, stopped, info.suite, scan.problems, plan.changes)
    if scan.problems:
        raise InputError("\n".join(scan.problems[:MAX_PROBLEMS]))
    raise NoEpochError("No file has an epoch.")


def set_suite(
    api: Api, run: Run, suite: Suite, plan: RunPlan, execution: ExecutionOptions
) -> RunInfo:
    """Give the run its suite, and tell the user what to know before hours are spent on it."""
    info = api.put_suite(run.id, suite)
    for warning in [*info.warnings, *why_scored_again(plan.existing, info)]:
        api.reporter.note_once(warning)
    if execution.names_gpus and info.pool == "cpu":
        api.reporter.note(
            f"Run {info.name} is scored on the CPU, so the GPUs stay idle. To score all of it "
            'anew on them, set pool = "gpu" in a --config file.'
        )
    return info


def wait_and_select(api: Api, submission: Submission) -> Selection:
    """Wait for the run's scores, and return its selection."""
    run, suite = submission.run, submission.suite
    problems = list(submission.problems)
    if not submission.is_interrupted:
        again = {job.id for job in submission.retry}
        for job in stopped_jobs(api, run.id) if again else ():
            if job.id in again and not _has_gone(api, run.id, job):
                api.retry(job.id)
        if not submission.is_dropped:  # or the search would go on
            run.wait()
    selection = Selection.of(api.select(SelectionRequest(run=run.id, allow_empty=True)))
    if suite and not suite.asks_the_same_as(api.run_info(run.id).suite):
        raise ConflictError(
            f"Another command changed the settings of run {run.name} meanwhile, so its scores are "
            "not those that you asked for. Give each its own --run; no score is computed twice."
        )
    if not submission.is_interrupted:
        stopped = stopped_jobs(api, run.id)
        gone = {job.epoch or 0 for job in stopped if _has_gone(api, run.id, job)}
        problems += _failures([job for job in stopped if job.epoch not in gone], selection.axis)
        selection.stopped = [job for job in selection.stopped if job.epoch not in gone]
        if epochs := truncated_list(sorted(gone)):
            text = f"The file of {selection.axis} {epochs} went before it was fully scored."
            selection.notices.append(Notice("file_gone", text))
    selection.problems = problems
    selection.notices += (Notice("data_changed", warning) for warning in submission.warnings)
    return selection


def drop_hopeless(api: Api, sweep: list[Submission]) -> Iterator[Notice]:
    """Wait for each run's first spread, and give no more to those that cannot catch up."""
    searches = []
    for submission in sweep:
        submission.run._wait(trained=False)
        request = SelectionRequest(run=submission.run.id, allow_empty=True, store=False)
        searches.append(search_in(api.select(request)))
    for submission, search in zip(sweep, searches, strict=True):
        submission.is_dropped = not all(map(search.could_beat, searches))
    if dropped := truncated_list((each.run.name for each in sweep if each.is_dropped), 10):
        text = (
            f"{dropped}: too far behind to be measured further. To go on with one, evaluate its "
            "folder, and give its name with --run."
        )
        yield Notice("dropped_runs", text)


def _has_gone(api: Api, run: int, job: JobInfo) -> bool:
    """Tell whether a job's file was to be scored in place, and its trainer has deleted it."""
    if job.epoch is None:
        return False
    info = api.checkpoint(run, job.epoch)
    return bool(info.in_place and info.location and info.location.condition() == "gone")


def _failures(jobs: list[JobInfo], axis: Axis) -> list[str]:
    """Describe the jobs that stopped, with one line for each cause."""
    by_error, lines = defaultdict(list), []
    for job in jobs:
        by_error[job.error or "cancelled.", job.epoch is None].append(job)
    for (error, is_floor), alike in by_error.items():
        epochs = truncated_list(dict.fromkeys(job.epoch for job in alike))
        subject = "random weights" if is_floor else f"{axis} {epochs}"
        lines.append(f"Job {truncated_list(job.id for job in alike)} ({subject}): {error}")
    return lines


def _require_features_for_each(api: Api, files: list[CheckpointFile], suite: Suite) -> None:
    """Refuse a file of features that would serve two datasets; a job sees one, and cannot tell."""
    first = next((file.path for file in files if is_features(file.path.name)), None)
    if first and len(names := suite.dataset_names()) > 1:
        from histopick.checkpoints.checkpoint import read_features
        from histopick.encoders import features  # these bring torch

        try:
            read_features(first)[0].require_apart(
                (api.index(dataset).paths, features.Source.of(dataset.name, dataset.manifest))
                for dataset in map(api.dataset, names)
            )
        except InputError as error:
            raise InputError(f"{first}: {error}") from None


def stopped_jobs(api: Api, run: int) -> list[JobInfo]:
    jobs = api.jobs(run, "failed") + api.jobs(run, "cancelled")
    return [job for job in jobs if job.kind != "train"]


@dataclass(frozen=True)
class Gathering:
    api: Api
    folder: Path
    run: RunInfo

    def before_each(self, epochs: Iterable[SavedEpoch]) -> Iterator[SavedEpoch]:
        """Gather each epoch's results before it is recorded, so it queues only what it lacks."""
        files, evaluations = ResultFiles(self.folder), self.run.evaluations
        protocols = {each.protocol.digest for each in evaluations}
        for_all = {e.protocol.digest for e in evaluations if not e.is_held_out}
        wanted = found = unlike = 0
        for saved in epochs:
            floor = saved.update.reading and saved.update.reading.floor(saved.update.file)
            for digest in files.protocols(floor) & protocols if floor else ():
                self._take(files, str(floor), digest)
            there = files.protocols(weights := str(saved.update.weights))
            taken = {digest for digest in there & protocols if self._take(files, weights, digest)}
            wanted, found = wanted + len(for_all), found + len(taken & for_all)
            unlike += len(there - protocols) if for_all - taken else 0
            yield saved
        if wanted:
            self.api.reporter.status(f"{self.folder} has {found:,} of {counted(wanted, 'result')}.")
        if unlike:
            self.api.reporter.note(
                f"{self.folder} also has {counted(unlike, 'result')} for these checkpoints under "
                "other settings, which are not used. If the shards were meant for this command, "
                "give every command the same data, options and kind of device, and use a new "
                "run's name."
            )

    def _take(self, files: ResultFiles, weights: str, protocol: str) -> bool:
        home = self.api.http.embedded
        try:
            if home and not home.has_result(weights, protocol):
                if (result := files.read(weights, protocol)) is None:
                    return False
                home.add_result(result)
        except DamagedError as error:
            self.api.reporter.note(str(error))
            return False
        return True
