"""Which checkpoints are averaged, and how an average fares beside the recommended checkpoint."""

from typing import Literal

import numpy as np

from histopick.schemas.selections import Average
from histopick.selection.ranking import rank
from histopick.tables.table import MetricTable

Place = Literal["last", "around"]


def windows(epochs: list[int], recommended: int, count: int) -> dict[Place, list[int]]:
    # Of an even number, the one left over is earlier, since the last are averaged anyway.
    centred = sum(epoch < recommended for epoch in epochs) - count // 2
    latest = max(0, len(epochs) - count)
    return {"last": epochs[latest:], "around": epochs[min(max(0, centred), latest) :][:count]}


def judged(
    source: str, epochs: list[int], run: MetricTable, recommended: int, own: MetricTable
) -> Average | None:
    """Compare an average with the recommended checkpoint, if its `own` scores are comparable."""
    if (
        gain := rank({"run": run, "average": own}, from_first=True).differences.get("average")
    ) is None:
        return None
    places = windows([*run.weights], recommended, len(epochs))
    scores = {
        name: c.values[0]
        for name, c in own.columns.items()
        if c.protocol and np.isfinite(c.values[0])
    }
    of = [place for place, members in places.items() if members == epochs]
    return Average(source=source, of=of, epochs=epochs, scores=scores, gain=gain)
