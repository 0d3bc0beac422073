"""A run's table of metrics, out and in."""

from fastapi import Response

from histopick.schemas.runs import ImportReport, MetricImport
from histopick.schemas.selections import Columns
from histopick.tables.writing import to_csv
from histopick.text import truncated_list
from histopick_store.models import Run
from histopick_store.recording import record_table
from histopick_store.results import run_table
from histopick_store.web.routing import Authenticated, RowId, closed_router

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
        run = scope.to_change(Run, run_id)
        recorded, warnings = record_table(scope.db, run, body)
        scope.record(f"imported {truncated_list(body.columns)} into run {run.name}")
        roles = run_table(scope.db, run).roles()
    columns = {name: roles.get(name, "ignored") for name in body.columns}
    return ImportReport(checkpoints=recorded, columns=columns, warnings=warnings)
