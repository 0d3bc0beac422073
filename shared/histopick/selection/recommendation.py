"""The checkpoint to use: the last, unless the evidence supports an earlier one."""

import numpy as np

from histopick._utils.arrays import Array
from histopick._utils.text import listed
from histopick.schemas.selections import Recommendation, Verdict
from histopick.selection.caveats import collapse_since, conflict, diagnoses
from histopick.selection.posterior import Posterior

LEVEL = 0.9  # of the gain's interval
LEAST_GAIN = 0.002
# A sure loss on one benchmark foretells losses on tasks that have no vote, so it counts again.
LOSS_WEIGHT, MOST_PENALTY = 2, 0.04
ROUNDING = 1e-9
LOOK_BACK = 2 / 3  # of a candidate's epoch


def recommend(posterior: Posterior) -> Recommendation:
    gain, std = gains = posterior.mean_gain()
    is_supported = (gain > std) & (gain - _penalty(posterior) > LEAST_GAIN)
    place = int(np.where(is_supported, gain, -np.inf).argmax()) if is_supported.any() else -1
    low, high = gains.at(place).interval(LEVEL)
    verdict: Verdict = "keep_final" if place == -1 else "clear" if low > 0 else "likely"

    table, units, epoch = posterior.curves.table, posterior.units, int(posterior.epochs[place])
    unit = posterior.votes.unit
    trades = posterior.gains().mean[:, place] * units
    causes = [collapse_since(posterior, place), *diagnoses(posterior, place)]
    return Recommendation(
        epoch=epoch,
        file=table.files.get(epoch),
        weights=table.weights.get(epoch),
        verdict=verdict,
        gain=gain[place] * unit,
        interval=(low * unit, high * unit),
        tied=_ties(posterior, place),
        trades={c.name: trade for c, trade in zip(posterior.benchmarks, trades, strict=True)},
        reason=_why_final(posterior)
        if place == -1
        else " ".join([f"{_changes(posterior, place)}.", *filter(None, causes)]),
        conflict=conflict(posterior),
        sites={name: sites for (at, name), sites in table.sites.items() if at == epoch},
        final_epoch=int(posterior.epochs[-1]),
    )


def _ties(posterior: Posterior, place: int) -> list[int]:
    """List the epochs that cannot be told from the recommended one, which is at `place`.

    A checkpoint is tied if it trails on the fitted curves by no more than one standard deviation,
    which is the bar for recommending one; the last is, unless the gain over it is clear. So is any
    that measures as high as the recommended one, or is ahead of a tied one by both counts.
    """
    epochs, measured = posterior.curves.epochs[posterior.rows], posterior.measured
    gain, std = (np.interp(epochs, posterior.epochs, a) for a in posterior.mean_gain(over=place))
    is_tied = gain + std >= -ROUNDING
    is_tied[-1] = posterior.mean_gain(over=place).at(-1).interval(LEVEL)[1] >= -ROUNDING
    # The ends of a curve are its least certain parts, which must not tie the first checkpoint
    # when the last is ahead of it, and yet surely worse than the recommended one.
    if not is_tied[-1]:
        is_tied &= (gain > gain[-1]) | (measured > measured[-1])
    order = np.argsort(gain, kind="stable")
    lowest_tied = np.minimum.accumulate(np.where(is_tied, measured, np.inf)[order])
    is_tied[order] |= measured[order] >= lowest_tied
    is_tied |= measured >= measured[epochs == posterior.epochs[place]] - ROUNDING
    return list(epochs[is_tied].tolist())


def _penalty(posterior: Posterior) -> Array:
    """Return each candidate's penalty, from the benchmarks that still improve by the end."""
    gains, doubts = posterior.gains()
    losses = np.maximum(0, -(gains + doubts))
    # A benchmark that was climbing shortly before, and is not seen to fall since, may climb on.
    before = np.searchsorted(posterior.epochs, LOOK_BACK * posterior.epochs)
    losses = np.where(gains < doubts, np.maximum(losses, losses[:, before]), losses)
    return np.asarray(np.minimum(MOST_PENALTY, LOSS_WEIGHT * posterior.votes.mean(losses)))


def _changes(posterior: Posterior, place: int) -> str:
    """Say what each benchmark has done since a candidate."""
    gains, doubts = posterior.gains().at(np.s_[:, place])
    names = np.array([column.name for column in posterior.benchmarks])
    is_sure = np.abs(gains) > doubts
    since = posterior.position(place)
    if not (is_sure & (gains > 0)).any():
        return f"Since {since}, the mean score has got worse, though no single one surely has"
    order = np.argsort(-np.abs(gains), kind="stable")
    changes = {
        "got worse": is_sure & (gains > 0),
        "improved": is_sure & (gains < 0),
        "not clearly changed": ~is_sure,
    }
    parts = [
        f"{listed(names[order][which[order]], 3)} {'has' if which.sum() == 1 else 'have'} {change}"
        for change, which in changes.items()
        if which.any()
    ]
    return f"Since {since}, {'; '.join(parts)}"


def _why_final(posterior: Posterior) -> str:
    gain, std = posterior.mean_gain()
    if len(gain) == 1:
        return "It is the only checkpoint with benchmark scores."
    if not any(np.ptp(column.values[posterior.rows]) for column in posterior.benchmarks):
        return "No benchmark tells the checkpoints apart. Add a harder one."
    best = int(gain.argmax())
    # Its measured score need not be the highest, nor even above the last one's.
    leads = f"On the fitted curves, {posterior.position(best)} leads"
    if gain[best] <= ROUNDING:
        return "No earlier checkpoint is expected to score better."
    if gain[best] <= std[best]:
        return f"{leads}, but by no more than the noise."
    if gain[best] <= LEAST_GAIN:
        return f"{leads}, but by too little to matter."
    return (
        f"{leads}, but by too little to give up later training, "
        "which some benchmarks were still gaining from."
    )
