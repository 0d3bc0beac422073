"""Reference models and averaged weights, beside a run's recommended checkpoint."""

from typing import Literal

from histopick.errors import InputError
from histopick.schemas.selections import Average, ReferenceModel
from histopick.selection.run_set import Differences, RunCandidate, RunSet
from histopick.tables.table import ScoreTable

Place = Literal["last", "around"]


def windows(epochs: list[int], recommended: int, count: int) -> dict[Place, list[int]]:
    # Of an even number, the one left over is earlier, since the last are averaged anyway.
    centred = sum(epoch < recommended for epoch in epochs) - count // 2
    latest = max(0, len(epochs) - count)
    return {"last": epochs[latest:], "around": epochs[min(max(0, centred), latest) :][:count]}


def judged(run: RunCandidate, model: ScoreTable) -> ReferenceModel | None:
    """Compare a model with the run's checkpoint, if some benchmark has scored both alike."""
    if not (own := RunSet.of({"model": model}).candidates):
        return None
    try:
        gains = Differences(both := RunSet([run, *own], []), smoothed=False).from_candidate(0)
    except InputError:
        return None
    alike = (c for key, c in own[0].columns.items() if c.protocol and both.is_alike(key))
    lacking = [run.columns[key] for key in run.voters if key not in both.benchmarks]
    return ReferenceModel(
        source=str(model.model),
        scores={column.name: column.values[0] for column in alike if column.known[0]},
        gain=gains.at(1).estimate(),
        lacking=[column.name for column in lacking],
        is_stale=any(column.protocol for column in lacking),
    )


def as_average(model: ReferenceModel, run: RunCandidate, epochs: list[int]) -> Average:
    places = windows([*run.table.weights], run.recommended.epoch, len(epochs))
    of = [place for place, members in places.items() if members == epochs]
    return Average(**dict(model), of=of, epochs=epochs)
