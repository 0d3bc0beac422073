"""Sentences on what lies behind a run's curves: a trade-off, or a diagnostic's change."""

from collections.abc import Iterator

import numpy as np

from histopick._utils.text import listed
from histopick.selection.posterior import Posterior
from histopick.tables.names import rivals

LEAST_CHANGE = 0.05  # of a diagnostic, both of which run up to 1
# Which way is worse, whether it bears on dense tasks or on the others, and what that suggests.
DIAGNOSTICS = {
    "stain_stability": (-1, False, "the features have come to depend more on the stain"),
    "patch_locality": (1, True, "the patch tokens have become more like the class token"),
}


def conflict(posterior: Posterior) -> str | None:
    """Describe two benchmarks that conflict, if each is surely worse at the other's peak."""
    names = [column.name for column in posterior.benchmarks]
    sides = rivals({column.name: column.role for column in posterior.benchmarks})
    if not all(sides):
        return None
    rows = [[names.index(name) for name in side] for side in sides]
    peaks = [int(posterior.means[own].mean(axis=0).argmax()) for own in rows]
    losses = []
    for own, peak, other in zip(rows, peaks, reversed(peaks), strict=True):
        gains, doubts = (each[own, other] for each in posterior.gains(over=peak))
        if -gains.sum() <= np.linalg.norm(doubts):
            return None
        losses.append(-(gains * posterior.units[own]).mean())
    accurate, robust = (f"{posterior.curves.table.axis} {posterior.epochs[n]}" for n in peaks)
    return (
        f"Accuracy ({listed(sides[0], 3)}) peaks at {accurate}, and robustness "
        f"({listed(sides[1], 3)}) at {robust}: taking {robust} gives up {losses[0]:.3f} of "
        f"accuracy for {losses[1]:.3f} of robustness."
    )


def diagnoses(posterior: Posterior, place: int) -> Iterator[str]:
    """Explain the benchmarks that have surely got worse since that candidate."""
    table, (gains, doubts) = posterior.curves.table, posterior.gains()
    fallen = [
        c
        for c, g, d in zip(posterior.benchmarks, gains, doubts, strict=True)
        if g[place] > d[place]
    ]
    for name, (worse, is_dense, meaning) in DIAGNOSTICS.items():
        hit = [c.name for c in fallen if (c.role == "segmentation") == is_dense]
        if hit and name in table.columns:
            then, now = table.columns[name].values[posterior.candidates[[place, -1]]]
            if worse * (now - then) >= LEAST_CHANGE:
                yield (
                    f"Meanwhile {name} went from {then:.2f} to {now:.2f}: {meaning}, which may "
                    f"explain {listed(hit, 3)}."
                )
