"""Find the averages and reference models that belong beside a run."""

import re
from collections.abc import Collection

from histopick.schemas.runs import REFERENCE
from histopick.schemas.selections import Selection, TableOptions
from histopick.schemas.suites import Suite
from histopick.selection.references import as_average, judged
from histopick.selection.run_set import RunSet
from histopick_store.access import Scope
from histopick_store.models import Checkpoint, Evaluation, Run
from histopick_store.results import run_table

MOST_MODELS = 8  # the latest, since more lines could not be told apart


def add_models(
    scope: Scope, run: Run, selection: Selection, options: TableOptions, unless: Collection[int]
) -> None:
    """Add those that some benchmark of the run has scored, apart from the runs `unless`."""
    if selection.model or not selection.recommended:
        return
    on_its_data = Evaluation.dataset_id.in_([each.dataset_id for each in run.voters])
    references = scope.visible(Run).where(
        Run.name.startswith(REFERENCE),
        Run.id.not_in(unless),
        Run.team_id.in_([run.team_id, scope.team_id]),
        Run.evaluations.any(on_its_data),
    )
    rows = references.join(Checkpoint).filter_by(epoch=0).add_columns(Checkpoint)
    if not (found := scope.db.execute(rows.order_by(Run.id.desc())).all()):
        return
    [candidate] = RunSet.of({run.name: run_table(scope.db, run, options)}).candidates
    weights, suite = candidate.table.weights, Suite.model_validate(run.suite or {})
    for reference, row in found:
        shown = [model.source for model in selection.models()]
        if len(shown) == MOST_MODELS or row.file in shown:
            continue
        epochs = None
        if ends := re.fullmatch(r"avg:(.+)@(\d+)\.\.(\d+)", row.file or ""):
            epochs = [epoch for epoch in weights if int(ends[2]) <= epoch <= int(ends[3])]
            source = suite.of_average([weights[epoch] for epoch in epochs])
            if (ends[1], row.how_read.source) != (run.name, source):
                continue  # it is another run's, or this one's checkpoints have changed since
        table = run_table(scope.db, reference)
        if table.model and (model := judged(candidate, table)):
            if epochs:
                selection.averages.insert(0, as_average(model, candidate, epochs))
            else:
                selection.references.insert(0, model)
