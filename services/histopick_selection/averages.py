"""The averages of a run's checkpoints that have been scored, each as a reference run."""

import re

from histopick.schemas.selections import Average, Selection, TableOptions
from histopick.schemas.suites import Suite
from histopick.selection.averages import judged
from histopick_store.access import Scope
from histopick_store.models import Checkpoint, Run
from histopick_store.results import run_table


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
    table, averages = run_table(scope.db, run, options, resampled=True), []
    suite = Suite.model_validate(run.suite or {})
    for reference, mean in found:
        if ends := re.fullmatch(rf"avg:{re.escape(run.name)}@(\d+)\.\.(\d+)", mean.file):
            epochs = [epoch for epoch in table.weights if int(ends[1]) <= epoch <= int(ends[2])]
            # Otherwise the run's checkpoints have changed since.
            if mean.how_read.source == suite.of_average([table.weights[e] for e in epochs]):
                own = run_table(scope.db, reference, resampled=True)
                averages.append(judged(mean.file, epochs, table, selection.recommended.epoch, own))
    return [*filter(None, averages)]
