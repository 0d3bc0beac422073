"""A run's selection and advice, as of now."""

from collections.abc import Iterator, Mapping

from sqlalchemy import select
from sqlalchemy.orm import Session

from histopick._utils.files import Memo, cache_of
from histopick.checkpoints.vetting import staleness
from histopick.schemas.common import Notice
from histopick.schemas.jobs import EVALUATING, STOPPED_STATES
from histopick.schemas.selections import Advice, Selection, StoppedJob, TableOptions, WorkDone
from histopick.selection.advice import WHILE_PROVISIONAL
from histopick.selection.selecting import make_selection
from histopick.selection.summary import on_stopped
from histopick.selection.verdict import choose
from histopick_store.models import Checkpoint, Job, Run
from histopick_store.reconcile import is_provisional
from histopick_store.results import run_table
from histopick_store.searching import work_done
from histopick_store.store import Store


def selection_of(
    db: Session, run: Run, options: TableOptions | None = None, *, smooth: bool = False
) -> Selection:
    # Read before the scores: a job that ends in between must not make old picks look final.
    provisional = is_provisional(db, run)
    selection = make_selection(table := run_table(db, run, options), smooth=smooth)
    selection.run, selection.branch, selection.provisional = run.name, table.branch, provisional
    selection.profile = run.suite["profile"] if run.suite else None
    selection.advice = WHILE_PROVISIONAL if provisional else selection.advice
    selection.stopped, selection.work = _stopped(db, run), work_done(db, run)
    selection.notices += [*_caveats(run, selection), *_of_the_floor(db, run)]
    return selection


def selection_among(
    db: Session,
    runs: Mapping[str, Run],
    options: TableOptions | None = None,
    *,
    smooth: bool = False,
) -> Selection:
    if len(runs) == 1:
        return selection_of(db, next(iter(runs.values())), options, smooth=smooth)
    is_due = any(is_provisional(db, run) for run in runs.values())
    caveats = [warning for name, run in runs.items() for warning in unfinished(db, run, name)]
    tables = {name: run_table(db, run, options) for name, run in runs.items()}
    selection = choose(tables, lambda name: selection_of(db, runs[name], options, smooth=smooth))
    selection.provisional |= is_due
    if works := [work for run in runs.values() if (work := work_done(db, run))]:
        count = sum(work.checkpoints for work in works)
        share = sum(work.share * work.checkpoints for work in works) / count
        selection.work = WorkDone(
            measured=sum(w.measured for w in works), checkpoints=count, share=share
        )
    selection.notices += caveats
    return selection


def unfinished(db: Session, run: Run, name: str) -> Iterator[Notice]:
    """Warn of unfinished work, for a run that stands among others."""
    if is_provisional(db, run):
        yield Notice("provisional_run", f"{name} is provisional: scores are due.")
    if stopped := _stopped(db, run):
        yield Notice("unfinished_run", f"{name} is unfinished. {on_stopped(stopped, run.axis)}")


def _stopped(db: Session, run: Run) -> list[StoppedJob]:
    jobs = select(Job.id.label("job"), Checkpoint.epoch, Job.state, Job.error).join(Job.checkpoint)
    jobs = jobs.where(Job.run_id == run.id, Job.state.in_(STOPPED_STATES)).order_by(Job.id)
    return [StoppedJob(**row) for row in db.execute(jobs).mappings()]


def staleness_of(store: Store, run: Run, row: Checkpoint) -> str | None:
    """Check a home's own file. That may read it, so no transaction should be open.

    The files of another machine are for its client to check.
    """
    if not (place := row.place) or place.host:
        return None
    reading, memo = (
        row.how_read if row.reading else None,
        Memo(cache_of(store.settings.home) / "memo"),
    )
    return staleness(place, row.weights, reading, run.reader_version, memo)


def vet_files(store: Store, run: Run, selection: Selection) -> None:
    choices = selection.choices().values()
    chosen = select(Checkpoint).filter_by(run_id=run.id).order_by(Checkpoint.epoch)
    with store.transaction() as db:
        rows = db.scalars(chosen.where(Checkpoint.epoch.in_([c.epoch for c in choices]))).all()
    for row in rows:
        for choice in choices:
            choice.is_lost |= row.pruned and choice.epoch == row.epoch
        if (row.file or row.in_place) and (why := staleness_of(store, run, row)):
            selection.disown_file(row.epoch, why, has_copy=not (row.in_place or row.pruned))
        elif row.pruned:
            text = f"The weights of {run.at(row.epoch)} were pruned, so use your own file of it."
            selection.notices.append(Notice("pruned", text))


def _caveats(run: Run, selection: Selection) -> Iterator[Notice]:
    final = selection.recommended and selection.recommended.final_epoch
    if run.budget not in (0, "auto") and final not in (None, selection.table["epoch"][-1]):
        yield (
            Notice(
                "budget_spent",
                f"The budget did not reach the {run.axis}s after {final}, so they have no "
                "benchmark scores. Raise --budget.",
            )
        )


def _of_the_floor(db: Session, run: Run) -> Iterator[Notice]:
    """Tell of an unfinished floor, lest silence be taken for a lead over random weights."""
    jobs = select(Job).filter_by(run_id=run.id, checkpoint_id=None).where(Job.kind.in_(EVALUATING))
    jobs = jobs.where(Job.state != "done").order_by(Job.id)
    if stopped := db.scalar(jobs.where(Job.state.in_(STOPPED_STATES)).limit(1)):
        why = f"job {stopped.id} {'failed' if stopped.error else 'was cancelled'}"
        yield Notice("no_floor", f"Random weights lack a score to compare with, since {why}.")
    elif db.scalar(jobs.limit(1)):
        yield Notice("no_floor", "Random weights are still to be scored.", "note")


def latest_advice(run: Run, provisional: bool) -> Advice | None:
    """Return what the last `reconcile` found, which costs no selection."""
    if provisional:
        return WHILE_PROVISIONAL
    return Advice.model_validate(run.advice) if run.advice else None
