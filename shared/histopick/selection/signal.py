"""Whether a benchmark can tell a run's checkpoints apart, and what would help if it cannot."""

import math
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from histopick._utils.arrays import Array
from histopick._utils.text import listed
from histopick.schemas.explanations import BenchmarkQuality, Needed, Quality, Remedy
from histopick.selection.curves import Curves
from histopick.selection.recommendation import LEAST_GAIN, ROUNDING
from histopick.selection.votes import ceiling_of, scale_of
from histopick.tables.companions import deviations, paired_variance
from histopick.tables.table import Column

# A paired test at 5% finds a difference of so many times one score's noise four times in five.
DETECTABLE = 2**0.5 * (NormalDist().inv_cdf(0.975) + NormalDist().inv_cdf(0.8))
LEAST_SCORES = {True: 3, False: 6}  # by whether their noise is known
SURELY, LEAST_RATIO = 0.1, 0.4  # that quantile of the signal must exceed that share of the noise
NEARLY = 0.975  # of a perfect score
MOST_TIMES = 16  # as much data, that is worth advising
LARGE_PART = 0.25  # of the variance
# A fit finds about this share of the known variance as scatter where there is none at all.
PRESUMED_SCATTER = 0.25
DRAWS, MOST_POINTS = 400, 100


def quality_of(curves: Curves, column: Column) -> BenchmarkQuality:
    """Judge a benchmark on the later three quarters of the run, since any shows the first rise."""
    first, last = curves.epochs[column.known][[0, -1]]
    # A fit to the whole run would carry some of the first rise on into the rest.
    late = replace(
        column, values=np.where(4 * (curves.epochs - first) < last - first, np.nan, column.values)
    )
    rows, least = np.flatnonzero(late.known), LEAST_SCORES[column.has_known_noise]
    if len(rows) < least:
        text = f"To tell signal from noise takes {least} scores after the run's first quarter."
        return BenchmarkQuality(
            verdict="too_few_checkpoints", remedy=Remedy(more="checkpoints", text=text)
        )
    curve, epochs = curves[late], curves.epochs[rows[0] : rows[-1] + 1]
    epochs = epochs[:: -(1 + len(epochs) // MOST_POINTS)][::-1]
    draws, scale = curve.draws(epochs, DRAWS, np.random.default_rng(0)), scale_of(column)
    signal, high = np.quantile(draws.std(axis=1), [0.5, 1 - SURELY])
    known = curve.known.of_a_pair
    noise = math.sqrt(known + curve.scatter**2)

    def moves(part: Array) -> bool:
        return bool(np.quantile(part.std(axis=1), SURELY) > LEAST_RATIO * noise + ROUNDING * scale)

    verdict: Quality = "informative" if moves(draws) else "noise"
    later_half, ceiling = draws[:, len(epochs) // 3 :], ceiling_of(column)
    if ceiling and later_half.mean(axis=0).min() > NEARLY * ceiling and not moves(later_half):
        verdict = "saturated"
    remedy = None
    if verdict == "saturated":
        remedy = Remedy(
            more="difficulty", text="It is at its ceiling, so a harder task would help."
        )
    elif verdict == "noise" and high < LEAST_GAIN / 2 * scale:
        text = "Its true score hardly moves, so another task would help more than more data."
        remedy = Remedy(more="difficulty", text=text)
    elif verdict == "noise":
        remedy = _more_data(column, rows, known, curve.scatter**2, signal)
    return BenchmarkQuality(
        verdict=verdict, signal=signal, noise=noise, detectable=DETECTABLE * noise, remedy=remedy
    )


def _more_data(column: Column, rows: Array, known: float, scatter: float, signal: float) -> Remedy:
    """Shrink the large parts of the variance, until the noise is half the signal if it can be."""
    total = known + scatter
    parts: dict[Needed, float] = {"patients": total}
    if known:
        presumed = min(scatter / known, PRESUMED_SCATTER)
        parts = {
            name: (1 + presumed) * part for name, part in _parts_of(column, rows, known).items()
        }
    if not (large := [name for name in parts if parts[name] >= LARGE_PART * total]):
        text = (
            "Most of its noise is scatter from one checkpoint to the next, and not the test set's. "
            "More repeats of the head may help, or scoring an average of checkpoints."
        )
        return Remedy(more="repeats", text=text)
    rest = total - (part := sum(parts[name] for name in large))
    wanted = max((signal / 2) ** 2 - rest, part / MOST_TIMES, LARGE_PART * rest)
    times = max(2, round(part / wanted))
    noise, what = math.sqrt(rest + part / times), listed(large).replace("patients", "test patients")
    text = (
        f"About {times} times as many {what} would cut its noise from {math.sqrt(total):.2g} to "
        f"{noise:.2g}{'' if known else ', if that comes from the test set'}."
    )
    text += " That may still hide its signal, so consider another task." if noise > signal else ""
    return Remedy(more=max(large, key=parts.__getitem__), times=times, noise=noise, text=text)


def _parts_of(column: Column, rows: Array, variance: float) -> dict[Needed, float]:
    """Split a variance into what the test set's luck causes, and what that of the heads does."""
    sampled = variance
    if column.resampled is not None and column.repeated is not None:
        shared = deviations(column.resampled[:, rows], column.values[rows])
        sampled = min(variance, paired_variance(shared))
    elif column.replicates and column.stderr is None:
        sampled = 0
    return {"patients": sampled, "repeats": variance - sampled}
