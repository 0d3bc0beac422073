"""Bring a run's jobs and aliases in line with its scores. It is safe to repeat."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import get_args

from sqlalchemy import exists, func, select
from sqlalchemy.orm import Session

from histopick.evaluation.planning import missing_jobs, work_of
from histopick.schemas.datasets import Manifest
from histopick.schemas.jobs import ACTIVE_STATES, JobKind
from histopick.schemas.selections import AliasName, Selection
from histopick.schemas.suites import Suite
from histopick.selection.budget import coarse_to_fine
from histopick.selection.selecting import make_selection
from histopick.tables.table import ScoreTable
from histopick_store.models import BAG, Alias, Checkpoint, EvaluateSpec, Evaluation, Job, Run
from histopick_store.results import results_of, run_table, with_weights
from histopick_store.searching import NO_SAY, WAITING, Shares, bring_forward, epochs_to_check, spend
from histopick_store.store import wake_after_commit


def reconcile(
    db: Session, run: Run, only: Checkpoint | None = None, table: ScoreTable | None = None
) -> None:
    """Queue what the run lacks, and move its aliases once nothing is due.

    The caller holds the run's lock. With `only`, no other checkpoint's scores are looked for.

    `table` is the run's, if the caller has just read it.
    """
    _queue_votes(db, run, only)
    is_settled = not is_provisional(db, run)
    while is_settled and run.budget and spend(db, run):  # a round may find all its scores stored
        _queue_votes(db, run, None)
        is_settled = not is_provisional(db, run)
    if not (is_settled or run.budget or run.expects_more):
        bring_forward(db, run)
    if is_settled:
        selection = make_selection(table or run_table(db, run), assess=False)
        move_aliases(db, run, selection)
        run.advice = selection.advice.model_dump()
        run.floor = _floor(db, run) if selection.recommended else None
    elif not run.expects_more and run.voters:
        run.floor = _floor(db, run)  # already, so that a device that falls idle can score it
    _queue_checks(db, run, is_settled)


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


def _queue_votes(db: Session, run: Run, only: Checkpoint | None) -> None:
    looked_at = with_weights(run).filter_by(id=only.id) if only else with_weights(run)
    checkpoints, shares = db.scalars(looked_at.order_by(Checkpoint.epoch)).all(), Shares(run)
    in_order = (checkpoints[place] for place in coarse_to_fine(len(checkpoints)))
    wanted = {checkpoint: shares.of(checkpoint) for checkpoint in in_order}
    Queue(db, run, affects_pick=True, only=only).sync(wanted, wanted)


def _floor(db: Session, run: Run) -> str | None:
    """Name the random weights of the last checkpoint's architecture, if that is known."""
    if not (run.suite and Suite.model_validate(run.suite).settings().floor):
        return None
    last = db.scalar(with_weights(run).order_by(Checkpoint.epoch.desc()).limit(1))
    return last.how_read.floor(last.file) if last else run.floor


def _queue_checks(db: Session, run: Run, is_settled: bool) -> None:
    """Queue what judges the choice: the floor, held-out tasks, and a search's collapse check."""
    held_out = [evaluation for evaluation in run.evaluations if evaluation.is_held_out]
    final = db.scalar(with_weights(run).with_only_columns(func.max(Checkpoint.epoch)))
    chosen = {final, *(alias.epoch for alias in current_aliases(db, run).values())} - {None}
    wanted = dict.fromkeys(chosen, held_out)
    for epoch in epochs_to_check(db, run, chosen) if run.budget == "auto" and chosen else ():
        wanted[epoch] = wanted.get(epoch, []) + Shares(run).for_the_check
    judged = with_weights(run).where(Checkpoint.epoch.in_(wanted)).order_by(Checkpoint.epoch)
    # The floor is no row of the run, so this one is never added to the session.
    floor = {Checkpoint(weights=run.floor): run.voters} if run.floor and final is not None else {}
    every = floor | {checkpoint: wanted[checkpoint.epoch] for checkpoint in db.scalars(judged)}
    # During training, every saved epoch would be the final one for a while.
    due = every if is_settled and run.is_trained else floor
    Queue(db, run, affects_pick=False).sync(every, () if run.expects_more else due)


@dataclass(frozen=True)
class Queue:
    """A run's jobs that could move a pick, or those that could not; perhaps of one checkpoint."""

    db: Session
    run: Run
    affects_pick: bool
    only: Checkpoint | None = None

    def sync(
        self, wanted: Mapping[Checkpoint, list[Evaluation]], due: Iterable[Checkpoint]
    ) -> None:
        """Withdraw the jobs that are not wanted, and add those that the due checkpoints lack."""
        by_id: dict[int | None, Checkpoint] = {checkpoint.id: checkpoint for checkpoint in wanted}
        known, jobs = self._jobs(), defaultdict(list)
        # After the jobs: one that ends in between is then seen in at least one of the two.
        is_asked = any(wanted.values())
        which = Checkpoint.id.in_([*filter(None, by_id)])
        scored = results_of(self.db, self.run, which, floor=True) if is_asked else {}
        for job in known:
            checkpoint = by_id.get(job.checkpoint_id)
            # Its results may have come from elsewhere, and no worker here may be able to run it.
            is_spent = job.state not in ("running", "done") and all(
                (job.spec["weights"], digest) in scored for digest in job.spec["protocols"].values()
            )
            if checkpoint and not is_spent and self._serves(job, checkpoint, wanted[checkpoint]):
                jobs[checkpoint].append(job)
                if job.state in ACTIVE_STATES:
                    wake_after_commit(self.db, job.pool)
            elif job.state != "done":
                self.db.delete(job)

        for checkpoint in due:
            # A failed or cancelled job covers its evaluations too: only the user retries it.
            covered = {
                n for j in jobs[checkpoint] if j.kind == "evaluate" for n in j.spec["protocols"]
            }
            uncovered = (each for each in wanted[checkpoint] if each.name not in covered)
            for together in missing_jobs(checkpoint.weights, uncovered, scored):
                if together[0].dataset.manifest["kind"] == "slides":
                    self._add_slide_jobs(checkpoint, together, jobs[checkpoint])
                else:
                    spec = self._spec(checkpoint, together)
                    self._add("evaluate", checkpoint, spec, work_of(together))

    def _jobs(self) -> list[Job]:
        """List the jobs that are unfinished, and those that hold a bag."""
        query = select(Job).filter_by(run_id=self.run.id, affects_pick=self.affects_pick)
        query = query.filter_by(checkpoint_id=self.only.id) if self.only else query
        is_relevant = (Job.kind == "evaluate") & (Job.state != "done") | (Job.kind == "embed")
        return list(self.db.scalars(query.where(is_relevant)))

    def _serves(self, job: Job, checkpoint: Checkpoint, evaluations: list[Evaluation]) -> bool:
        spec = EvaluateSpec.model_validate(job.spec)
        wanted = {
            (e.name, e.protocol_digest) for e in evaluations if e.dataset_id == spec.dataset_id
        }
        same_task = spec.weights == checkpoint.weights and job.pool == self.run.pool
        return same_task and wanted.issuperset(spec.protocols.items())

    def _add_slide_jobs(
        self, checkpoint: Checkpoint, evaluations: list[Evaluation], jobs: list[Job]
    ) -> None:
        """Add a job to embed each slide and, when those are done, one to learn from their bags."""
        spec = self._spec(checkpoint, evaluations)
        embedding = {j.spec["slide"]: j for j in jobs if j.spec["dataset_id"] == spec.dataset_id}
        if not embedding:
            slides = Manifest.model_validate(evaluations[0].dataset.manifest).slides
            for number, slide in enumerate(slides):
                self._add(
                    "embed", checkpoint, spec.model_copy(update={"slide": number}), slide.tiles
                )
        elif all(job.state == "done" for job in embedding.values()):
            spec.bags = [embedding[number].artifacts[BAG] for number in sorted(embedding)]
            splits = sum(e.protocol.spec["settings"].get("splits", 1) for e in evaluations)
            self._add("evaluate", checkpoint, spec, splits)

    def _spec(self, checkpoint: Checkpoint, evaluations: list[Evaluation]) -> EvaluateSpec:
        return EvaluateSpec(
            weights=str(checkpoint.weights),
            dataset_id=evaluations[0].dataset_id,
            protocols={evaluation.name: evaluation.protocol_digest for evaluation in evaluations},
        )

    def _add(self, kind: JobKind, checkpoint: Checkpoint, spec: EvaluateSpec, work: int) -> None:
        doing = "Evaluating" if spec.slide is None else f"Embedding slide {spec.slide + 1} for"
        decides = any(e.decides for e in self.run.evaluations if e.name in spec.protocols)
        model = self.run.model_in([(checkpoint.epoch, checkpoint.file)])
        subject = model or self.run.at(checkpoint.epoch) if checkpoint.id else "random weights"
        job = Job(
            team_id=self.run.team_id,
            run_id=self.run.id,
            checkpoint_id=checkpoint.id,
            kind=kind,
            title=f"{doing} {subject}",
            affects_pick=self.affects_pick,
            delay=WAITING if decides else NO_SAY,
            pool=self.run.pool,
            spec=spec.model_dump(),
            work=work,
        )
        self.db.add(job)
        wake_after_commit(self.db, job.pool)


def current_aliases(db: Session, run: Run) -> dict[AliasName, Alias]:
    return {alias.name: alias for alias in aliases_of(db, [run.id])}


def aliases_of(db: Session, runs: Collection[int]) -> Iterable[Alias]:
    """Return where the picks of these runs point now."""
    latest = select(func.max(Alias.id)).where(Alias.run_id.in_(runs))
    latest = latest.group_by(Alias.run_id, Alias.name)
    return db.scalars(select(Alias).where(Alias.id.in_(latest), Alias.epoch.is_not(None)))


def move_aliases(db: Session, run: Run, selection: Selection) -> None:
    current = {name: (a.epoch, a.weights) for name, a in current_aliases(db, run).items()}
    chosen = {name: (c.epoch, c.weights) for name, c in selection.choices().items()}
    for name in get_args(AliasName):
        epoch, weights = chosen.get(name, (None, None))
        if current.get(name, (None, None)) != (epoch, weights):
            db.add(Alias(run_id=run.id, name=name, epoch=epoch, weights=weights))
