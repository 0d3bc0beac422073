"""Compare what a run should have with what it has, and queue the difference. Idempotent."""

from sqlalchemy import Select, exists, func, select
from sqlalchemy.orm import Session

from histopick.schemas.jobs import ACTIVE_STATES
from histopick.selection.budget import next_round
from histopick.selection.selecting import make_selection
from histopick.tables.table import MetricTable
from histopick_store.aliases import current_aliases, move_aliases
from histopick_store.missing_jobs import Queue
from histopick_store.models import Checkpoint, Job, Run
from histopick_store.results import run_table


def reconcile(
    db: Session, run: Run, only: Checkpoint | None = None, table: MetricTable | None = None
) -> None:
    """Queue what the run lacks, and move its aliases once nothing is due.

    The caller holds the run's lock. With `only`, no other checkpoint's scores are looked for.

    `table` is the run's, if the caller has just read it.
    """
    _queue_votes(db, run, only)
    is_settled = not is_provisional(db, run)
    if is_settled and run.budget and _spend(db, run, run_table(db, run)):
        _queue_votes(db, run, None)
        is_settled = not is_provisional(db, run)
    if is_settled:
        selection = make_selection(table or run_table(db, run), assess=False)
        move_aliases(db, run, selection)
        run.advice = selection.advice.model_dump()
    # During training, every saved epoch would be the final one for a while.
    is_trained = run.training.finished if run.training else not run.in_training
    _queue_held_out(db, run, is_settled and is_trained)


def reconcile_after(db: Session, job: Job) -> None:
    """Do what follows from the end of a job. The caller holds its run's lock."""
    if job.run:
        reconcile(db, job.run, only=job.checkpoint)


def reconcile_wholly(db: Session, run: Run) -> None:
    """Reconcile the run, without waiting any longer for more epochs."""
    run.expects_more, run.reconcile_at = False, None
    reconcile(db, run)


def is_provisional(db: Session, run: Run) -> bool:
    """Tell whether scores that could move a pick are still due."""
    due = exists().where(Job.run_id == run.id, Job.affects_pick, Job.state.in_(ACTIVE_STATES))
    return run.expects_more or bool(db.scalar(select(due)))


def with_weights(run: Run) -> Select[Checkpoint]:
    stored = select(Checkpoint).filter_by(run_id=run.id, pruned=False)
    return stored.where(Checkpoint.weights.is_not(None))


def _queue_votes(db: Session, run: Run, only: Checkpoint | None) -> None:
    every = [evaluation for evaluation in run.evaluations if not evaluation.is_held_out]
    cheap = [e for e in every if not run.budget or e.scoring.role == "rank"]
    looked_at = with_weights(run).filter_by(id=only.id) if only else with_weights(run)
    checkpoints = db.scalars(looked_at.order_by(Checkpoint.epoch))
    wanted = {checkpoint: every if checkpoint.in_budget else cheap for checkpoint in checkpoints}
    Queue(db, run, affects_pick=True, only=only).sync(wanted)


def _spend(db: Session, run: Run, table: MetricTable) -> bool:
    """Admit the next round of checkpoints to the benchmarks, if there is one."""
    checkpoints = {checkpoint.epoch: checkpoint for checkpoint in db.scalars(with_weights(run))}
    tried = [epoch for epoch, checkpoint in checkpoints.items() if checkpoint.in_budget]
    for epoch in (chosen := next_round(table, run.budget, checkpoints, tried)):
        checkpoints[epoch].in_budget = True
    return bool(chosen)


def _queue_held_out(db: Session, run: Run, may_add: bool) -> None:
    held_out = [evaluation for evaluation in run.evaluations if evaluation.is_held_out]
    final = db.scalar(with_weights(run).with_only_columns(func.max(Checkpoint.epoch)))
    epochs = [final, *(alias.epoch for alias in current_aliases(db, run).values())]
    judged = with_weights(run).where(Checkpoint.epoch.in_(epochs)).order_by(Checkpoint.epoch)
    Queue(db, run, affects_pick=False).sync(
        dict.fromkeys(db.scalars(judged), held_out), may_add=may_add
    )
