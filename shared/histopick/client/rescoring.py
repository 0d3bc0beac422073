"""Say why a run is scored again, and find the heads that an earlier release guessed wrongly."""

import json
from collections.abc import Iterator

from pydantic import RootModel

from histopick.client.api import Api
from histopick.client.weights import stored_checkpoint
from histopick.errors import NotFoundError
from histopick.schemas.runs import RunInfo

_Correction = RootModel[dict[str, int]]
KEPT = "The earlier scores are kept under their own protocol."


def why_scored_again(before: RunInfo | None, now: RunInfo) -> Iterator[str]:
    if not (before and before.suite and before.checkpoints and now.suite):
        return
    corrections = [
        each for each in now.suite.detected.items() if each not in before.suite.detected.items()
    ]
    earlier = {evaluation.name: evaluation.protocol for evaluation in before.evaluations}
    if before.suite.settings().encoder != now.suite.settings().encoder and corrections:
        settings = ", ".join(f"{name} = {json.dumps(value)}" for name, value in corrections)
        yield (
            f"Run {now.name} is scored again, since its checkpoints show {settings}, and something "
            f"else was assumed. {KEPT}"
        )
    for evaluation in now.evaluations:
        new, old = evaluation.protocol, earlier.get(evaluation.name)
        if old and old.data == new.data and new.folds and not old.folds:
            yield (
                f"{evaluation.name} is scored again, since its few groups are now tested in turn, "
                f"and no longer share tiles between training and validation. {KEPT}"
            )
        if old and old.method == new.method and old.version != new.version:
            yield f"{evaluation.name} is scored again, since its method was corrected. {KEPT}"


def heads_in_stored_weights(api: Api, run: RunInfo) -> dict[str, int]:
    """Give the correction of a run whose heads an earlier release guessed, if it needs one."""
    stored = (
        [c for c in api.checkpoints(run.id) if c.weights and not c.pruned]
        if run.checkpoints
        else []
    )
    last = stored[-1] if stored else None
    if not (last and last.reading and "heads" in last.reading.assumed) or last.reading.is_examined:
        return {}
    if run.suite and run.suite.settings().encoder.heads:
        return {}
    if (known := api.memo.get(key := ["heads", last.weights], _Correction)) is None:
        from histopick.checkpoints.checkpoint import read_checkpoint
        from histopick.checkpoints.evidence import count_heads  # these bring torch

        try:
            file = stored_checkpoint(api, run.full_name, str(last.epoch))
        except NotFoundError:  # it was scored in place, and its file has gone
            return {}
        heads = count_heads(read_checkpoint(file.path, file.label).branch("student").tensors)
        is_wrong = heads and heads != last.reading.assumed["heads"]
        api.memo.put(key, known := _Correction({"heads": heads} if heads and is_wrong else {}))
    return known.root
