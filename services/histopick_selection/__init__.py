"""The selection service: it makes and reads selections, and compares runs."""

import re
from typing import Annotated

from fastapi import Query
from sqlalchemy import select

from histopick.errors import NotFoundError
from histopick.schemas.common import Id
from histopick.schemas.selections import (
    Average,
    Comparison,
    Selection,
    SelectionRequest,
    TableOptions,
)
from histopick.schemas.suites import Suite
from histopick.selection.comparing import compare, judged
from histopick.selection.selecting import required
from histopick_store import models
from histopick_store.access import Scope
from histopick_store.models import Checkpoint, Run
from histopick_store.results import run_table
from histopick_store.selections import selection_among, unfinished
from histopick_store.web import Authenticated, RowId, closed_router, needs

router = closed_router("selections")
ROUTERS = [router]


@router.post("/selections", status_code=201, openapi_extra=needs("reader"))
def create_selection(caller: Authenticated, body: SelectionRequest) -> Selection:
    """Pick from the scores so far. While jobs are due, picks are provisional and may be null.

    A choice among several runs is not stored, since not everyone who sees one may see them all.
    """
    with caller.transaction() as scope:
        run, *_ = (runs := _named(scope, [body.run, *body.others])).values()
        selection = selection_among(scope.db, runs, body, smooth=body.smooth)
        best = runs[str(selection.run)] if len(runs) > 1 else run
        selection.averages = averages_of(scope, best, selection, body)
        if not (selection.provisional or body.allow_empty):
            required(selection)
        if body.others or not (
            body.store and caller.has_role("writer") and run.team_id == caller.team_id
        ):
            return selection  # whoever may only read gets an answer, and leaves no trace
        stored = models.Selection(run_id=run.id, document=selection.model_dump(mode="json"))
        scope.db.add(stored)
        scope.db.flush()
    return selection.model_copy(update={"id": stored.id})


@router.get("/comparison")
def get_comparison(
    caller: Authenticated,
    run: Annotated[list[Id], Query(min_length=1, max_length=100)],
    curves: Annotated[bool, Query(description="With each run's curves.")] = False,
) -> Comparison:
    """Return each run's recommendation, picks and final checkpoint, on benchmarks and held-out
    tasks.
    """
    with caller.transaction() as scope:
        runs = _named(scope, run)
        warnings = [n.text for name, own in runs.items() for n in unfinished(scope.db, own, name)]
        tables = {name: run_table(scope.db, own) for name, own in runs.items()}
    comparison = compare(tables, with_curves=curves)
    return comparison.model_copy(update={"warnings": warnings + comparison.warnings})


@router.get("/selections/{selection_id}")
def get_selection(caller: Authenticated, selection_id: RowId) -> Selection:
    with caller.transaction() as scope:
        visible_runs = scope.visible(Run).with_only_columns(Run.id)
        query = select(models.Selection).filter_by(id=selection_id)
        stored = scope.db.scalar(query.where(models.Selection.run_id.in_(visible_runs)))
    if stored is None:
        raise NotFoundError(f"Selection {selection_id} does not exist.")
    return Selection.model_validate(stored.document | {"id": stored.id})


def _named(scope: Scope, ids: list[int]) -> dict[str, Run]:
    runs = [scope.get(Run, run_id) for run_id in ids]
    return {r.name if r.team_id == scope.team_id else f"{r.team.name}/{r.name}": r for r in runs}


def averages_of(
    scope: Scope, run: Run, selection: Selection, options: TableOptions
) -> list[Average]:
    references = (
        scope.visible(Run).filter_by(team_id=run.team_id).where(Run.name.startswith("reference-"))
    )
    named = references.join(Checkpoint).where(
        Checkpoint.file.startswith(f"avg:{run.name}@", autoescape=True)
    )
    found = scope.db.execute(named.add_columns(Checkpoint).order_by(Run.id)).all()
    if not (found and selection.recommended):
        return []
    table, averages = run_table(scope.db, run, options), []
    suite = Suite.model_validate(run.suite or {})
    for reference, mean in found:
        if ends := re.fullmatch(rf"avg:{re.escape(run.name)}@(\d+)\.\.(\d+)", mean.file):
            epochs = [epoch for epoch in table.weights if int(ends[1]) <= epoch <= int(ends[2])]
            # Otherwise the run's checkpoints have changed since.
            is_current = mean.how_read.source == suite.of_average(
                [table.weights[e] for e in epochs]
            )
            if is_current:
                own = run_table(scope.db, reference)
                averages.append(judged(mean.file, epochs, table, selection.recommended.epoch, own))
    return [*filter(None, averages)]
