"""Apply the search for the best checkpoint to a run: as its budget, or as the order of its jobs."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from histopick.evaluation.planning import comes_free, for_the_collapse_check, work_of
from histopick.schemas.selections import WorkDone
from histopick.selection.budget import FIRST_ROUND, Search
from histopick_store.job_queue import live_workers
from histopick_store.models import Checkpoint, Evaluation, Job, Run
from histopick_store.results import results_of, run_table, with_weights

NEXT, WAITING, NO_SAY = range(3)  # a job's delay
SCREEN_SHARE = 1 / 3  # of a checkpoint's work; a costlier screen would save too little


@dataclass(frozen=True)
class Shares:
    """What each of a run's checkpoints is scored on, under its budget."""

    run: Run

    def of(self, checkpoint: Checkpoint) -> list[Evaluation]:
        every = [e for e in self.run.evaluations if not e.is_held_out]
        if self.run.budget != "auto":
            has_all = checkpoint.in_budget or not self.run.budget
            return [e for e in every if has_all or e.scoring.role == "rank"]
        if checkpoint.in_budget:
            return [e for e in every if comes_free(e, every)]
        return [*self.screens.values()] if checkpoint.is_screened else []

    @cached_property
    def screens(self) -> dict[Evaluation, Evaluation]:
        """Map the cheapest benchmarks to what a candidate gets first: they, or their samples."""
        voters = self.run.voters
        samples = {e.sample_of: e for e in self.run.evaluations}
        cheapest = {voter: samples.get(voter.name, voter) for voter in voters}
        screens: dict[Evaluation, Evaluation] = {}
        for voter in sorted(voters, key=lambda voter: work_of([cheapest[voter]])):
            if work_of([*screens.values(), cheapest[voter]]) <= SCREEN_SHARE * work_of(voters):
                screens[voter] = cheapest[voter]
        return screens if self.run.budget == "auto" else {}

    @property
    def for_the_check(self) -> list[Evaluation]:
        return for_the_collapse_check(self.run.evaluations)


def search_of(db: Session, run: Run) -> Search:
    checkpoints = db.scalars(with_weights(run)).all()
    is_auto = run.budget == "auto"
    return Search(
        run_table(db, run),
        available=[c.epoch for c in checkpoints],
        tried=[c.epoch for c in checkpoints if c.in_budget or (is_auto and c.is_screened)],
        screens={_column(voter): _column(own) for voter, own in Shares(run).screens.items()},
    )


def spend(db: Session, run: Run) -> bool:
    """Admit the candidates that have passed their screens, or else the next round, if any."""
    search, checkpoints = search_of(db, run), {c.epoch: c for c in db.scalars(with_weights(run))}
    passed = [e for e in search.tried if not (checkpoints[e].in_budget or e in search.behind)]
    workers = sum(run.pool in worker.pools for worker in live_workers(db))
    may_grow = run.budget == "auto" and not run.is_trained
    for epoch in (
        chosen := passed or search.next_round(run.budget, workers or 1, may_grow=may_grow)
    ):
        # Every gain is measured from the last, so that one is never screened out.
        if search.screens and not passed and epoch != max(checkpoints):
            checkpoints[epoch].is_screened = True
        else:
            checkpoints[epoch].in_budget = True
    return bool(chosen)


def bring_forward(db: Session, run: Run) -> None:
    """Once the jobs that were put first have begun, do that for those where the best may lie."""
    queued = select(Job, Checkpoint.epoch).join(Job.checkpoint)
    queued = queued.where(Job.run_id == run.id, Job.state == "queued")
    if db.scalar(queued.where(Job.delay == NEXT).limit(1)):
        return
    waiting = db.execute(queued.where(Job.delay == WAITING)).all()
    if len(epochs := {epoch for _, epoch in waiting}) < FIRST_ROUND:
        return
    search = Search(table := run_table(db, run), epochs, {*table.epochs} - epochs)
    if len(search.scored) >= FIRST_ROUND:  # until then, the jobs' own order is from coarse to fine
        # Rounds grow, so that a long run needs few of them.
        first = {*search.promising(len(search.scored) // 2), *search.begun}
        for job, epoch in waiting:
            job.delay = NEXT if epoch in first else WAITING


def epochs_to_check(db: Session, run: Run, chosen: Collection[Any]) -> set[int]:
    """Choose where the rank metrics would show a collapse: the choice, and three before it."""
    earlier = db.scalars(with_weights(run).where(Checkpoint.epoch < min(chosen))).all()
    epochs = sorted(c.epoch for c in [c for c in earlier if c.in_budget] or earlier)
    return {*chosen, *(epochs[len(epochs) * third // 3] for third in range(3) if epochs)}


def work_done(db: Session, run: Run) -> WorkDone | None:
    """Set what a search has scored against what scoring everything takes."""
    if run.budget != "auto":
        return None
    weights = [*filter(None, db.scalars(select(Checkpoint.weights).filter_by(run_id=run.id)))]
    every = [e for e in run.evaluations if not e.is_held_out]
    if not (whole := len(weights) * work_of(every)):
        return None
    results, floor = results_of(db, run), work_of(run.voters) if run.floor else 0
    done = [[e for e in every if (digest, e.protocol_digest) in results] for digest in weights]
    return WorkDone(
        measured=sum({*run.voters} <= {*own} for own in done),
        checkpoints=len(weights),
        share=(sum(map(work_of, done)) + floor) / (whole + floor),
    )


def _column(evaluation: Evaluation) -> str:
    return evaluation.metric_names[evaluation.scoring.score]
