"""What lost between two checkpoints. It reads blobs, which the selection service cannot."""

import io
from collections.abc import Iterator
from typing import Annotated

import numpy as np
from fastapi import Query

from histopick.schemas.common import Epoch
from histopick.schemas.datasets import Manifest
from histopick.schemas.explanations import Losses
from histopick.scores.outcome import SAMPLES
from histopick.selection.losses import Paired, losses_in, merit_of
from histopick_registry.transfers import read_index, read_whole
from histopick_store.access import Scope
from histopick_store.models import Checkpoint, Dataset, Evaluation, Run
from histopick_store.results import results_of
from histopick_store.web import Authenticated, RowId, closed_router

router = closed_router("losses")


@router.get("/runs/{run_id}/losses")
def get_losses(
    caller: Authenticated,
    run_id: RowId,
    since: Epoch,
    until: Epoch,
    column: Annotated[list[str], Query(description="The benchmarks' scores to look into.")],
) -> Losses:
    """Name the classes and sites that surely lost, in the datasets that the caller may see."""
    with caller.transaction() as scope:
        run = scope.get(Run, run_id)
        wanted = [e for e in run.evaluations if e.metric_names[e.scoring.score] in column]
        paired = [*_paired(scope, run, wanted, since, until)]
    return losses_in(paired, run.at(since))


def _paired(scope: Scope, run: Run, wanted: list[Evaluation], *epochs: int) -> Iterator[Paired]:
    results = [
        {r.protocol_digest: r for r in results_of(scope.db, run, Checkpoint.epoch == e).values()}
        for e in epochs
    ]
    for evaluation in wanted:
        found = [own.get(evaluation.protocol_digest) for own in results]
        both = [result for result in found if result and SAMPLES in result.artifacts]
        dataset = scope.db.scalar(scope.visible(Dataset).filter_by(id=evaluation.dataset_id))
        if len(both) < 2 or dataset is None:
            continue
        files = (read_whole(scope, run.team_id, result.artifacts[SAMPLES]) for result in both)
        before, after = (dict(np.load(io.BytesIO(file))) for file in files)
        sign = -1 if evaluation.scoring.direction == "lower" else 1
        then, now = (merit_of(own, evaluation.scoring.score, sign) for own in (before, after))
        is_paired = "items" in before and np.array_equal(before["items"], after.get("items", ()))
        if is_paired and then is not None and now is not None:
            index = read_index(scope, dataset.team_id, Manifest.model_validate(dataset.manifest))
            classes = both[0].details.get("classes") if "decided" in before else None
            yield Paired(evaluation.name, dataset.id, index, classes, before, after, (then, now))
