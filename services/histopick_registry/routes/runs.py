"""Runs and their suites."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial

from sqlalchemy import delete, false, func, select

from histopick.errors import ConflictError
from histopick.schemas.common import Label, Name, Page
from histopick.schemas.jobs import ACTIVE_STATES, STOPPED_STATES
from histopick.schemas.runs import Rewind, RunCreate, RunInfo, RunOrder, RunSummary
from histopick.schemas.selections import AliasName
from histopick.schemas.suites import Evaluation, EvaluationSpec, Suite
from histopick.schemas.teams import Sharing
from histopick_registry.suites import apply_suite
from histopick_store.access import Scope
from histopick_store.database import insert
from histopick_store.models import Checkpoint, Job, Run
from histopick_store.reconcile import aliases_of, reconcile
from histopick_store.recording import renumber_by_step
from histopick_store.results import results_of
from histopick_store.selections import latest_advice
from histopick_store.web import Authenticated, Paging, RowId, closed_router

router = closed_router("runs")


@router.post("/runs", status_code=201)
def create_run(caller: Authenticated, body: RunCreate) -> RunInfo:
    with caller.transaction() as scope:
        new = insert(scope.db, Run).values(team_id=scope.team_id, name=body.name)
        run = scope.db.scalar(new.on_conflict_do_nothing().returning(Run))
        if run is None:
            raise ConflictError(f"There is already a run named {body.name}.")
        scope.record(f"made run {run.name}")
        return _info(scope, run)


@router.get("/runs")
def list_runs(
    caller: Authenticated,
    paging: Paging,
    name: Name | None = None,
    search: Label | None = None,
    sort: RunOrder = "oldest",
) -> Page[RunSummary]:
    with caller.transaction() as scope:
        runs = scope.visible(Run).filter_by(**{"name": name} if name else {})
        runs = runs.where(Run.name.icontains(search, autoescape=True)) if search else runs
        by, describe = Run.name if sort == "name" else None, partial(_summaries, scope)
        return paging.page(scope.db, runs, Run.id, describe, descending=sort == "newest", by=by)


@router.get("/runs/{run_id}")
def get_run(caller: Authenticated, run_id: RowId) -> RunInfo:
    with caller.transaction() as scope:
        return _info(scope, scope.get(Run, run_id))


@router.delete("/runs/{run_id}", status_code=204)
def delete_run(caller: Authenticated, run_id: RowId) -> None:
    with caller.transaction() as scope:
        scope.db.delete(run := scope.to_change(Run, run_id))
        scope.record(f"deleted run {run.name}")


@router.patch("/runs/{run_id}")
def share_run(caller: Authenticated, run_id: RowId, body: Sharing) -> RunInfo:
    with caller.transaction() as scope:
        run = scope.to_change(Run, run_id)
        run.visibility = body.visibility
        scope.record(f"made run {run.name} visible to the {body.visibility}")
        return _info(scope, run)


@router.put("/runs/{run_id}/suite")
def set_suite(caller: Authenticated, run_id: RowId, suite: Suite) -> RunInfo:
    """Replace the suite, and queue whatever the run's checkpoints lack under it."""
    with caller.transaction() as scope:
        run = scope.to_change(Run, run_id)
        apply_suite(scope, run, suite)
        scope.record(f"set the suite of run {run.name}")
        return _info(scope, run)


@router.post("/runs/{run_id}/rewind")
def rewind_run(caller: Authenticated, run_id: RowId, body: Rewind) -> RunInfo:
    """Forget the checkpoints after an epoch, as when training restarts from it."""
    with caller.transaction() as scope:
        run = scope.to_change(Run, run_id)
        later = (Checkpoint.run_id == run.id, Checkpoint.epoch > body.to)
        if run.training:
            raise ConflictError(
                f"histopick trains run {run.name}, and can resume only from where it got to."
            )
        scope.db.execute(delete(Checkpoint).where(*later))
        reconcile(scope.db, run)
        scope.record(f"rewound run {run.name} to {run.at(body.to)}")
        return _info(scope, run)


@router.post("/runs/{run_id}/by-step")
def go_by_step(caller: Authenticated, run_id: RowId) -> RunInfo:
    """Number each checkpoint by its step from now on, as when two share an epoch."""
    with caller.transaction() as scope:
        renumber_by_step(scope.db, run := scope.to_change(Run, run_id))
        scope.record(f"renumbered run {run.name} by step")
        return _info(scope, run)


def _summaries(scope: Scope, runs: Sequence[Run]) -> list[RunSummary]:
    db, ids = scope.db, [run.id for run in runs]
    totals = select(
        Checkpoint.run_id, func.count(), func.max(Checkpoint.epoch), func.max(Checkpoint.file)
    )
    totals = totals.where(Checkpoint.run_id.in_(ids)).group_by(Checkpoint.run_id)
    by_run = {run_id: (count, last, file) for run_id, count, last, file in db.execute(totals)}
    active = select(Job.run_id, Job.affects_pick, func.count()).group_by(
        Job.run_id, Job.affects_pick
    )
    active = active.where(Job.run_id.in_(ids), Job.state.in_(ACTIVE_STATES))
    jobs = Counter(
        {(run_id, affects_pick): count for run_id, affects_pick, count in db.execute(active)}
    )
    halted = select(Job.run_id, func.count()).where(
        Job.run_id.in_(ids), Job.state.in_(STOPPED_STATES)
    )
    stopped = dict(db.execute(halted.group_by(Job.run_id)).all())
    picks: dict[int, dict[AliasName, int | None]] = defaultdict(dict)
    for alias in aliases_of(db, ids):
        picks[alias.run_id][alias.name] = alias.epoch
    return [
        RunSummary(
            id=run.id,
            name=run.name,
            team=run.team.name,
            own=run.team_id == scope.team_id,
            visibility=run.visibility,
            model=run.model_in([(0, file)]) if last == 0 else None,
            checkpoints=count,
            last_epoch=last,
            jobs_left=jobs[run.id, True] + jobs[run.id, False],
            jobs_stopped=stopped.get(run.id, 0),
            axis=run.axis,
            recommended=picks[run.id].pop("recommended", None),
            picks=picks[run.id],
            advice=latest_advice(run, run.expects_more or jobs[run.id, True] > 0),
            created_at=run.created_at,
        )
        for run in runs
        for count, last, file in [by_run.get(run.id, (0, None, None))]
    ]


def _info(scope: Scope, run: Run) -> RunInfo:
    suite = None if run.suite is None else Suite.model_validate(run.suite)
    return RunInfo(
        **dict(_summaries(scope, [run])[0]),
        suite=suite,
        pool=run.pool,
        precision=run.precision,
        reader_version=run.reader_version,
        repeats=(suite.settings().repeats or run.repeats) if suite else None,
        evaluations=[
            Evaluation(
                name=evaluation.name,
                dataset=evaluation.dataset.name,
                protocol=EvaluationSpec.model_validate(evaluation.protocol.spec),
                scoring=evaluation.scoring,
                votes=evaluation.votes,
                is_held_out=evaluation.is_held_out,
                work=evaluation.work,
            )
            for evaluation in run.evaluations
        ],
        floor_protocols=[
            protocol for _, protocol in results_of(scope.db, run, false(), floor=True)
        ],
        warnings=run.warnings,
    )
