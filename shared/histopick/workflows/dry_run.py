"""What `evaluate` would do, and what it would cost. Nothing is registered."""

import math
import time
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel

from histopick._utils.devices import local_pool
from histopick._utils.environment import Environment
from histopick.client.api import Api
from histopick.evaluation import planning
from histopick.evaluation.planning import missing_jobs, resolve_suite
from histopick.evaluation.result_files import ResultFiles
from histopick.schemas.common import Axis
from histopick.schemas.datasets import Shard
from histopick.schemas.settings import Pool
from histopick.schemas.suites import Evaluation, Suite
from histopick.selection.budget import LEAST_MEASURED, coarse_to_fine
from histopick.workflows.planning import RunPlan

USUALLY_MEASURED = 11  # checkpoints, under `--budget auto`
WORKER_START_SECONDS, JOB_SECONDS = 8, 0.5  # importing torch; loading, fitting a head and saving
Scored = set[tuple[str | None, str]]  # weights, and a protocol


class PlannedJob(BaseModel):
    epoch: int | None  # None for the floor
    file: str
    evaluations: list[str]
    forward_passes: int


class DryRun(BaseModel):
    """The jobs that `evaluate` would run, and what they would take."""

    jobs: list[PlannedJob]
    axis: Axis = "epoch"
    disk_bytes: int
    seconds: float
    workers: int = 1
    problems: list[str] = []


def estimate_cost(plans: Iterable[RunPlan], workers: int, results: Path | None) -> DryRun:
    """List the jobs of all the runs, and add up their time and disk space."""
    floors: Scored = set()  # which the runs share
    runs = {plan.name: _estimate_run(plan, workers, results, floors) for plan in plans}
    first, *others = runs.values()
    if not others:
        return first
    return DryRun(
        jobs=[
            job.model_copy(update={"file": f"{name}: {job.file}"})
            for name, run in runs.items()
            for job in run.jobs
        ],
        axis=first.axis,
        disk_bytes=sum(run.disk_bytes for run in runs.values()),
        seconds=sum(run.seconds for run in runs.values()),
        workers=first.workers,
        problems=[problem for run in runs.values() for problem in run.problems],
    )


def _estimate_run(plan: RunPlan, workers: int, results: Path | None, floors: Scored) -> DryRun:
    draft, scan, run = plan.draft, plan.scan, plan.existing
    api, settings, manifests = draft.api, draft.suite.settings(), draft.manifests()
    pool, repeats = (run and run.pool) or _default_pool(api), run.repeats if run else None
    suite, pool, precision, evaluations = resolve_suite(draft.suite, manifests, pool, repeats)
    scored = {
        (checkpoint.weights, result.protocol)
        for checkpoint in (api.checkpoints(run.id) if run else ())
        for result in checkpoint.results.values()
    }

    started = time.monotonic()
    epochs = sorted(scan.epochs(upload=False), key=lambda saved: saved.epoch)
    seconds = time.monotonic() - started
    seconds += sum(map(draft.packer.seconds_to_pack, draft.samples.values()))
    last = epochs[-1].update if epochs and settings.floor else None
    floor = last.reading.floor(last.file) if last and last.reading else None
    scored |= floors | {(floor, protocol) for protocol in (run.floor_protocols if run else ())}
    if results:
        digests = filter(None, [floor, *(saved.update.weights for saved in epochs)])
        found = {(w, protocol) for w in digests for protocol in ResultFiles(results).protocols(w)}
        scored |= found
        if {protocol for _, protocol in found} - {e.protocol.digest for e in evaluations}:
            api.reporter.note_once(
                f"Some results in {results} are not counted, so the estimate may be too high. "
                "A dry run can match them only if this home has packed their tiles."
            )
    jobs, work = [], []
    voters = [e.protocol_digest for e in evaluations if e.decides and e.votes]
    measured = [all((s.update.weights, p) in scored for p in voters) for s in epochs]
    # The search's own choices are not known beforehand, so its first spread stands in for them.
    order = sorted(coarse_to_fine(len(epochs)), key=lambda place: not measured[place])
    turns = {place: turn for turn, place in enumerate(order)}
    is_settled = suite.budget == "auto" and sum(measured) >= LEAST_MEASURED and measured[-1]
    subjects: list[tuple[str | None, int | None, str, list[Evaluation]]] = []
    for place, saved in enumerate([] if is_settled else epochs):
        wanted = [
            e for e in evaluations if turns[place] < _reach(e, evaluations, suite, len(epochs))
        ]
        subjects.append((saved.update.weights, saved.epoch, saved.file.label, wanted))
    if floor:
        floors |= {(floor, protocol) for protocol in voters}
        subjects.append(
            (floor, None, "random weights", [e for e in evaluations if e.protocol_digest in voters])
        )
    for digest, epoch, label, wanted in subjects:
        for together in missing_jobs(digest, wanted, scored):
            work.append(stages := planning.merged_work(e.work for e in together))
            jobs.append(
                PlannedJob(
                    epoch=epoch,
                    file=label,
                    evaluations=[evaluation.name for evaluation in together],
                    forward_passes=sum(stages.values()),
                )
            )

    shards = {s.digest: s for manifest in manifests.values() for s in manifest.shards}.values()
    disk = sum(_bytes(s) for s in shards if not api.transfers.has(s.digest))
    copied = (saved for saved in epochs if not saved.update.in_place)
    disk += sum(saved.size for saved in copied if not api.transfers.has(str(saved.update.weights)))
    if not jobs:
        return DryRun(jobs=[], disk_bytes=disk, seconds=0, problems=scan.problems)

    from histopick.checkpoints.checkpoint import read_checkpoint
    from histopick.encoders.weights import EncoderWeights
    from histopick.methods.costs import measure_costs  # these bring torch

    computing = JOB_SECONDS * len(jobs)
    first = read_checkpoint(epochs[0].file.path, None, scan.options)
    if isinstance(weights := first.branch(suite.branch), EncoderWeights):
        costs = measure_costs(weights, settings.encoder, precision, pool)
        computing, disk = computing + costs.seconds(work), disk + costs.disk_bytes(work)
    # Workers on the CPU share the cores that were timed.
    seconds += WORKER_START_SECONDS + computing / (min(workers, len(jobs)) if pool == "gpu" else 1)
    return DryRun(
        jobs=jobs,
        axis=scan.axis,
        disk_bytes=disk,
        seconds=seconds,
        workers=workers,
        problems=scan.problems,
    )


def _reach(evaluation: Evaluation, every: list[Evaluation], suite: Suite, count: int) -> int:
    """Count the checkpoints that get an evaluation."""
    if evaluation.is_held_out:
        return 4  # the picks, and the final one
    if suite.budget == "auto":
        checks = 5 * (evaluation in planning.for_the_collapse_check(every))
        return USUALLY_MEASURED if planning.comes_free(evaluation, every) else checks
    return count if evaluation.scoring.role == "rank" else suite.budget or count


def _default_pool(api: Api) -> Pool:
    if api.http.embedded:
        return api.http.embedded.default_pool()
    return Environment().default_pool or local_pool()


def _bytes(shard: Shard) -> int:
    return shard.count * math.prod(shard.size) * 3 // (4 if shard.codec == "jpeg" else 1)
