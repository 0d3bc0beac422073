"""Whether more training is likely to give a better checkpoint."""

import math
from dataclasses import replace

import numpy as np

from histopick.schemas.selections import Advice, Role
from histopick.selection.posterior import Posterior

LEAST_CHECKPOINTS = 12
RECENT_SHARE, LEAST_RECENT = 0.2, 5  # of the epochs, and of the checkpoints
LEAST_FALL = 0.15  # of the noise; a level curve has not peaked
# Of the chance that a recent checkpoint is the best.
STOP_BELOW, IMPROVING_ABOVE = 0.1, 0.9

WHILE_PROVISIONAL = Advice(stop=False, reason="scores that could move a pick are still due")
_KINDS: dict[Role, str] = {
    "classification": "classification",
    "segmentation": "segmentation",
    "other": "another kind of benchmark",
}


def advise(posterior: Posterior | None) -> Advice:
    if posterior is None or len(posterior.rows) < LEAST_CHECKPOINTS:
        scored = len(posterior.rows) if posterior else 0
        reason = (
            f"it takes {LEAST_CHECKPOINTS} fully scored checkpoints to tell, and the run has "
            f"{scored}"
        )
        return Advice(stop=False, reason=reason)
    improving = [
        kind
        for role, kind in _KINDS.items()
        if (own := [column for column in posterior.benchmarks if column.role == role])
        and _chance_of_a_recent_best(replace(posterior, benchmarks=own), -1) > IMPROVING_ABOVE
    ]
    if improving:
        verb = "is" if len(improving) == 1 else "are"
        return Advice(stop=False, reason=f"{' and '.join(improving)} {verb} still improving")
    if _chance_of_a_recent_best(posterior, 1) > STOP_BELOW:
        return Advice(stop=False, reason="it is not yet clear that the scores have peaked")
    epochs, peak = posterior.epochs, posterior.position(int(posterior.fitted.argmax()))
    reason = f"the scores peaked near {peak}, and have not come back by {epochs[-1]}"
    return Advice(stop=True, reason=reason)


def _chance_of_a_recent_best(posterior: Posterior, leeway: int) -> float:
    """Estimate the chance that the best checkpoint is a recent one.

    With a `leeway` of 1 a near tie counts, and with -1 only a clear lead.
    """
    epochs, draws = posterior.epochs, posterior.draws
    noise = [posterior.curves[column].noise for column in posterior.benchmarks] / posterior.units
    margin = leeway * (LEAST_FALL * math.sqrt(posterior.votes.variance(noise**2)) + 1e-9)
    since = min(epochs[-LEAST_RECENT], epochs[-1] - math.floor(RECENT_SHARE * np.ptp(epochs)))
    leads = draws[:, epochs >= since].max(axis=1) - draws[:, epochs < since].max(axis=1)
    return float((leads >= -margin).mean())
