"""Score the means of a run's last checkpoints, and of those around its recommended one."""

from typing import Literal

from histopick.client import Client
from histopick.encoders.discovery import AVERAGE_PREFIX
from histopick.errors import InputError
from histopick.schemas.selections import Average, Selection
from histopick.workflows.comparison import reference_run


def add_averages(client: Client, selection: Selection, count: int) -> None:
    api, best = client.api, selection.recommended
    run = api.run(str(selection.run))
    epochs = [checkpoint.epoch for checkpoint in api.checkpoints(run.id) if checkpoint.weights]
    if not best or len(epochs) < 2:
        selection.warnings.append(
            "No average was made: it takes two checkpoints, and their scores."
        )
        return
    if len(epochs) < count:
        selection.warnings.append(
            f"The average is of all {len(epochs)} checkpoints, and not of {count}."
        )
    # Of an even number, the one left over is earlier, since the last are averaged anyway.
    centred = sum(epoch < best.epoch for epoch in epochs) - count // 2
    latest = max(0, len(epochs) - count)
    starts: dict[Literal["last", "around"], int] = {
        "last": latest,
        "around": min(max(0, centred), latest),
    }
    for start in dict.fromkeys(starts.values()):
        members = epochs[start : start + count]
        source = f"{AVERAGE_PREFIX}{run.name}@{members[0]}..{members[-1]}"
        try:
            reference = reference_run(client, source, run.id, selection.problems)
        except InputError as error:
            selection.problems.append(f"{source}: {error}")
            continue
        row = api.comparison([run.id, reference], from_first=True).runs[-1]
        selection.averages.append(
            Average(
                source=source,
                of=[name for name, own in starts.items() if own == start],
                epochs=members,
                scores={name: score.value for name, score in row.scores.items()},
                gain=row.difference,
            )
        )
