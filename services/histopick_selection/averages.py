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
    table, averages = run_table(scope.db, run, options), []
    suite = Suite.model_validate(run.suite or {})
    for reference, mean in found:
        if ends := re.fullmatch(rf"avg:{re.escape(run.name)}@(\d+)\.\.(\d+)", mean.file):
            epochs = [epoch for epoch in table.weights if int(ends[1]) <= epoch <= int(ends[2])]
            # Otherwise the run's checkpoints have changed since.
            is_current = mean.how_read.source == suite.of_average(
                [table.weights[e] for e in epochs]
            )
            # Release 0.2.0 averaged those statistics, so that its scores are not the average's.
            if is_current and not any(n.startswith("BatchNorm") for n in mean.how_read.notes):
                own = run_table(scope.db, reference)
                averages.append(judged(mean.file, epochs, table, selection.recommended.epoch, own))
    return [*filter(None, averages)]
