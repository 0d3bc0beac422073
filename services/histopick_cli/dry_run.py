"""What `evaluate` would do, and what it would cost. Nothing is registered."""

import math
import time
from collections import defaultdict

from pydantic import BaseModel
from rich.filesize import decimal

from histopick.client.suites import SuiteDraft
from histopick.client.sweep import Sweep
from histopick.errors import counted
from histopick.evaluation import planning
from histopick.evaluation.methods import METHODS
from histopick.schemas.datasets import Shard
from histopick.schemas.runs import RunInfo
from histopick.schemas.settings import DEFAULT_PRECISION, DEFAULT_REPEATS
from histopick.schemas.suites import HELD_OUT
from histopick.wording import duration
from histopick_cli.terminal import print_table, say
from histopick_store.pools import default_pool
from histopick_store.settings import StoreSettings

WORKER_START_SECONDS, JOB_SECONDS = 8, 0.5  # importing torch; loading, fitting a head and saving


class PlannedJob(BaseModel):
    epoch: int
    file: str
    evaluations: list[str]
    forward_passes: int


class Estimate(BaseModel):
    jobs: list[PlannedJob]
    disk_bytes: int
    seconds: float


def estimate(draft: SuiteDraft, sweep: Sweep, run: RunInfo | None) -> Estimate:
    api, settings, manifests = draft.api, draft.suite.settings(), draft.manifests()
    pool = settings.pool or (run and run.pool) or default_pool(StoreSettings())
    precision = settings.precision or DEFAULT_PRECISION[pool]
    suite = draft.suite.with_defaults(repeats=(run and run.repeats) or DEFAULT_REPEATS)
    evaluations = planning.plan(suite, manifests, precision)
    scored = {
        (checkpoint.weights, result.protocol)
        for checkpoint in (api.checkpoints(run.id) if run else ())
        for result in checkpoint.results.values()
    }

    started = time.monotonic()
    epochs = list(sweep.epochs(upload=False))
    seconds = time.monotonic() - started
    seconds += sum(map(draft.packer.seconds_to_pack, draft.samples.values()))
    jobs, work = [], []
    for saved in epochs:
        due = defaultdict(list)
        for evaluation in evaluations:
            # The last epochs stand in for those that will be picked, or that a budget will reach.
            most = draft.suite.budget if METHODS[evaluation.protocol.method].role != "rank" else 0
            if saved not in epochs[-(4 if evaluation.name.startswith(HELD_OUT) else most) :]:
                continue
            if (saved.update.weights, evaluation.protocol.digest) not in scored:
                due[evaluation.dataset].append(evaluation)
        for together in due.values():
            work.append(stages := planning.merged_work(e.work for e in together))
            jobs.append(
                PlannedJob(
                    epoch=saved.epoch,
                    file=saved.file.label,
                    evaluations=[evaluation.name for evaluation in together],
                    forward_passes=sum(stages.values()),
                )
            )

    shards = {s.digest: s for manifest in manifests.values() for s in manifest.shards}.values()
    disk = sum(_bytes(s) for s in shards if not api.transfers.has(s.digest))
    disk += sum(saved.size for saved in epochs if not api.transfers.has(str(saved.update.weights)))
    if not jobs:
        return Estimate(jobs=[], disk_bytes=disk, seconds=0)

    from histopick.evaluation.costs import measure_costs  # brings torch

    costs = measure_costs(epochs[0].file.path, draft.suite.branch, settings.encoder, precision)
    seconds += WORKER_START_SECONDS + JOB_SECONDS * len(jobs) + costs.seconds(work)
    return Estimate(jobs=jobs, disk_bytes=disk + costs.disk_bytes(work), seconds=seconds)


def _bytes(shard: Shard) -> int:
    return shard.count * math.prod(shard.size) * 3 // (4 if shard.codec == "jpeg" else 1)


def print_estimate(plan: Estimate) -> None:
    if not plan.jobs:
        say("Nothing to compute.")
        return
    print_table(
        ["epoch", "file", "evaluations", "forward passes"],
        ((j.epoch, j.file, ", ".join(j.evaluations), f"{j.forward_passes:,}") for j in plan.jobs),
    )
    say(
        f"\n{counted(len(plan.jobs), 'job')}, about {decimal(plan.disk_bytes)} of disk, and about "
        f"{duration(plan.seconds)} with one worker on this machine."
    )
