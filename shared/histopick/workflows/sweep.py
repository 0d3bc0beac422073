"""Record a run's checkpoints, and wait for its selection."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, islice

from histopick.client import Client, Run
from histopick.client.api import Api
from histopick.client.rescoring import why_scored_again
from histopick.client.scan import SavedEpoch
from histopick.encoders.files import CheckpointFile, is_features
from histopick.errors import ConflictError, InputError
from histopick.schemas.jobs import JobInfo
from histopick.schemas.selections import SelectionRequest
from histopick.schemas.suites import Suite
from histopick.text import truncated_list
from histopick.views import Selection
from histopick.workflows.gathering import Gathering
from histopick.workflows.placement import Placement
from histopick.workflows.preparation import Prepared

MAX_PROBLEMS = 3  # where every file fails, they mostly do so alike


class NoEpochError(InputError):
    pass


def sweep(client: Client, prepared: Prepared, placement: Placement) -> Selection:
    api, scan, existing = client.api, prepared.scan, prepared.existing
    stopped = stopped_jobs(api, existing.id) if existing else []
    suite = prepared.draft.register()
    _require_features_for_each(api, scan.files, suite)
    # Then pruned epochs lack no score, and are read again only if a copy is asked for.
    if existing and suite == existing.suite and placement.in_place is not False:
        scan.pruned = {c.weights for c in api.checkpoints(existing.id) if c.pruned}
    rest = scan.epochs()
    if (first := list(islice(rest, 1))) or scan.pruned:  # so that a typo makes no run
        scan.take_axis()
        info = api.put_suite((run := client.run(prepared.name)).id, suite)
        for warning in [
            *info.warnings,
            *why_scored_again(existing, info),
        ]:  # before hours are spent
            api.reporter.note_once(warning)
        if placement.names_gpus and info.pool == "cpu":
            api.reporter.note(
                f"Run {info.name} is scored on the CPU, so the GPUs stay idle. To score all of it "
                'anew on them, set pool = "gpu" in a --config file.'
            )
        epochs: Iterable[SavedEpoch] = chain(first, rest)
        if placement.results:
            epochs = Gathering(api, placement.results, info).before_each(epochs)
        if scan.record(run.id, epochs) or scan.pruned:
            selection = settle(client, run, scan.problems, retry=stopped, suite=info.suite)
            selection.warnings += prepared.changes
            return selection
    if scan.problems:
        raise InputError("\n".join(scan.problems[:MAX_PROBLEMS]))
    raise NoEpochError("No file has an epoch.")


def settle(
    client: Client,
    run: Run,
    problems: Sequence[str] = (),
    *,
    retry: Sequence[JobInfo] = (),
    suite: Suite | None = None,
) -> Selection:
    """Wait for the run's scores, and select.

    `retry` are the jobs that had stopped before the command began; one that the user has cancelled
    since stays so. `suite` is the one that the command set, and that its answer must be about.
    """
    api, again = client.api, {job.id for job in retry}
    for job in stopped_jobs(api, run.id) if again else ():
        if job.id in again:
            api.retry(job.id)
    run.wait()
    selection = Selection.of(api.select(SelectionRequest(run=run.id, allow_empty=True)))
    if suite and not suite.asks_the_same_as(api.run_info(run.id).suite):
        raise ConflictError(
            f"Another command changed the settings of run {run.name} meanwhile, so its scores are "
            "not those that you asked for. Give each its own --run; no score is computed twice."
        )
    by_error = defaultdict(list)
    for job in stopped_jobs(api, run.id):
        by_error[job.error or "cancelled."].append(job)
    failed = (
        f"Job {truncated_list(job.id for job in jobs)} ({selection.axis} "
        f"{truncated_list(dict.fromkeys(job.epoch for job in jobs))}): {error}"
        for error, jobs in by_error.items()
    )
    selection.problems = [*problems, *failed]
    return selection


def _require_features_for_each(api: Api, files: list[CheckpointFile], suite: Suite) -> None:
    """A job sees one dataset, so it could not tell that its features are another's."""
    first = next((file.path for file in files if is_features(file.path.name)), None)
    if first and len(names := suite.dataset_names()) > 1:
        from histopick.encoders import features  # brings torch

        try:
            features.read_features(first)[0].require_apart(
                (api.index(dataset).paths, features.Source.of(dataset.name, dataset.manifest))
                for dataset in map(api.dataset, names)
            )
        except InputError as error:
            raise InputError(f"{first}: {error}") from None


def stopped_jobs(api: Api, run: int) -> list[JobInfo]:
    jobs = api.jobs(run, "failed") + api.jobs(run, "cancelled")
    return [job for job in jobs if job.kind != "train"]
