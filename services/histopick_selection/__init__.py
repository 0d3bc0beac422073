"""The selection service: it makes and reads selections, and compares runs."""

from typing import Annotated

from fastapi import Query
from sqlalchemy import select

from histopick.errors import NotFoundError
from histopick.schemas.comparisons import Comparison, ComparisonRequest
from histopick.schemas.selections import (
    Selection,
    SelectionRequest,
)
from histopick.selection.comparing import compare
from histopick.selection.selecting import required
from histopick_selection.references import add_models
from histopick_store import models
from histopick_store.access import Scope
from histopick_store.models import Run
from histopick_store.results import run_table
from histopick_store.selections import selection_among, unfinished, vet_files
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
        add_models(scope, best, selection, body, unless=[each.id for each in runs.values()])
    vet_files(caller.store, best, selection)
    if not (selection.provisional or body.allow_empty):
        required(selection)
    is_own = caller.has_role("writer") and run.team_id == caller.team_id
    if body.others or not (body.store and is_own):
        return selection  # whoever may only read gets an answer, and leaves no trace
    with caller.transaction() as scope:
        document = selection.model_dump(mode="json")
        scope.db.add(
            stored := models.Selection(run_id=scope.get(Run, run.id).id, document=document)
        )
        scope.db.flush()
    return selection.model_copy(update={"id": stored.id})


@router.get("/comparison")
def get_comparison(
    caller: Authenticated, asked: Annotated[ComparisonRequest, Query()]
) -> Comparison:
    """Return the runs' picks and final checkpoints, on benchmarks and held-out tasks."""
    with caller.transaction() as scope:
        runs, given = _named(scope, asked.run), dict(zip(asked.run, asked.name, strict=False))
        warnings = [n.text for name, own in runs.items() for n in unfinished(scope.db, own, name)]
        tables = {name: run_table(scope.db, own, asked) for name, own in runs.items()}
    names = {name: given.get(run.id, "") for name, run in runs.items()}
    comparison = compare(tables, names, with_curves=asked.curves)
    return comparison.model_copy(update={"warnings": warnings + comparison.warnings})


@router.get("/selections/{selection_id}")
def get_selection(caller: Authenticated, selection_id: RowId) -> Selection:
    with caller.transaction() as scope:
        visible_runs = scope.visible(Run).with_only_columns(Run.id)
        query = select(models.Selection).filter_by(id=selection_id)
        stored = scope.db.scalar(query.where(models.Selection.run_id.in_(visible_runs)))
        if stored is None:
            raise NotFoundError(f"Selection {selection_id} does not exist.")
        is_own = scope.get(Run, stored.run_id).team_id == scope.team_id
    # The models beside a shared run are runs of their own, which may be private.
    hidden: dict[str, list[object]] = {} if is_own else {"averages": [], "references": []}
    return Selection.model_validate(stored.document | hidden | {"id": stored.id})


def _named(scope: Scope, ids: list[int]) -> dict[str, Run]:
    runs = [scope.get(Run, run_id) for run_id in ids]
    return {r.name if r.team_id == scope.team_id else f"{r.team.name}/{r.name}": r for r in runs}
