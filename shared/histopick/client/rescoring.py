"""Why a run's scores are computed again, where it is not because the user changed a setting."""

import json
from collections.abc import Iterator

from histopick.schemas.runs import RunInfo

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
