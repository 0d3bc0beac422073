"""A run's table of metrics, out and in."""

from fastapi import Response
from sqlalchemy import select

from histopick._utils.text import truncated_list
from histopick.schemas.runs import ImportReport, MetricImport, RunImport
from histopick.schemas.selections import Columns
from histopick.tables.writing import to_csv
from histopick_store.access import Scope
from histopick_store.database import insert
from histopick_store.models import Run
from histopick_store.reconcile import reconcile
from histopick_store.recording import record_table
from histopick_store.results import run_table
from histopick_store.web import Authenticated, RowId, closed_router

router = closed_router("metrics")


class CsvResponse(Response):
    media_type = "text/csv"


@router.get("/runs/{run_id}/metrics")
def get_metrics(caller: Authenticated, run_id: RowId) -> Columns:
    with caller.transaction() as scope:
        return run_table(scope.db, scope.get(Run, run_id)).to_columns()


@router.get("/runs/{run_id}/metrics.csv", response_class=CsvResponse)
def export_metrics(caller: Authenticated, run_id: RowId) -> str:
    with caller.transaction() as scope:
        table = run_table(scope.db, scope.get(Run, run_id))
    return to_csv(table)


@router.post("/runs/{run_id}/metrics")
def import_metrics(caller: Authenticated, run_id: RowId, body: MetricImport) -> ImportReport:
    """Record a table of metrics: all of it, or nothing."""
    with caller.transaction() as scope:
        return _import(scope, scope.to_change(Run, run_id), body)


@router.post("/imports")
def import_run(caller: Authenticated, body: RunImport) -> ImportReport:
    """Import a table into a run that is given by name."""
    with caller.transaction() as scope:
        own = {"team_id": scope.team_id, "name": body.run}
        if scope.db.scalar(
            insert(scope.db, Run).values(own).on_conflict_do_nothing().returning(Run.id)
        ):
            scope.record(f"made run {body.run}")
        return _import(
            scope,
            scope.to_change(Run, scope.db.scalars(select(Run.id).filter_by(**own)).one()),
            body,
        )


def _import(scope: Scope, run: Run, table: MetricImport) -> ImportReport:
    recorded, warnings = record_table(scope.db, run, table)
    scope.record(f"imported {truncated_list(table.columns)} into run {run.name}")
    reconcile(scope.db, run, table=(whole := run_table(scope.db, run)))
    roles = whole.roles()
    columns = {name: roles.get(name, "ignored") for name in table.columns}
    return ImportReport(checkpoints=recorded, columns=columns, warnings=warnings)
