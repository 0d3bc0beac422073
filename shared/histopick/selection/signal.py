"""Whether a benchmark can tell a run's checkpoints apart, and what would help if it cannot."""

import math
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from histopick._utils.arrays import Array
from histopick._utils.text import listed
from histopick.schemas.explanations import BenchmarkQuality, Needed, Quality, Remedy
from histopick.selection.curves import LEAST_POINTS, Curve, Curves
from histopick.selection.recommendation import LEAST_GAIN
from histopick.selection.votes import ceiling_of, scale_of
from histopick.tables.companions import deviations, paired_variance
from histopick.tables.table import Column

# A paired test at 5% finds a difference of so many times one score's noise four times in five.
DETECTABLE = 2**0.5 * (NormalDist().inv_cdf(0.975) + NormalDist().inv_cdf(0.8))
LEAST_WITH_KNOWN_NOISE = 4  # checkpoints
SURELY, LEAST_RATIO = 0.1, 0.4  # that quantile of the signal must exceed that share of the noise
# Shares of the ceiling. What shows nothing this near to it has no room to, nor has what is nearer.
NEAR_THE_CEILING, AT_THE_CEILING = 0.025, 0.01
MOST_TIMES = 16  # as much data, that is worth advising
LARGE_PART = 0.25  # of the variance
DRAWS, MOST_POINTS = 400, 100


def quality_of(curves: Curves, column: Column) -> BenchmarkQuality:
    """Judge a benchmark on the later three quarters of the run, since any shows the first rise."""
    rows = np.flatnonzero(column.known)
    least = LEAST_WITH_KNOWN_NOISE if column.has_known_noise else LEAST_POINTS
    if len(rows) < least:
        text = f"It takes {least} scored checkpoints to tell its signal from its noise."
        return BenchmarkQuality(
            verdict="too_few_checkpoints", remedy=Remedy(more="checkpoints", text=text)
        )
    start = min(rows[0] + (rows[-1] + 1 - rows[0]) // 4, rows[-3])
    # A fit to the whole run would carry some of the first rise on into the rest.
    late = np.where(np.arange(len(column.values)) < start, np.nan, column.values)
    curve, rows = curves[replace(column, values=late)], rows[rows >= start]
    epochs = curves.epochs[rows[0] : rows[-1] + 1]
    epochs = epochs[:: -(1 + len(epochs) // MOST_POINTS)][::-1]
    signals = curve.draws(epochs, DRAWS, np.random.default_rng(0)).std(axis=1)
    low, signal, high = np.quantile(signals, [SURELY, 0.5, 1 - SURELY])
    known = curve.known.of_a_pair
    noise = math.sqrt(known + curve.scatter**2)

    verdict: Quality = "informative" if low > LEAST_RATIO * noise else "noise"
    room = AT_THE_CEILING if verdict == "informative" else NEAR_THE_CEILING
    if (ceiling := ceiling_of(column)) and _lowest_late(curve, epochs) > (1 - room) * ceiling:
        verdict = "saturated"
    remedy = None
    if verdict == "saturated":
        remedy = Remedy(
            more="difficulty", text="It is at its ceiling, so a harder task would help."
        )
    elif verdict == "noise" and high < LEAST_GAIN / 2 * scale_of(column):
        text = "Its true score hardly moves, so a harder task would help more than more data."
        remedy = Remedy(more="difficulty", text=text)
    elif verdict == "noise":
        remedy = _more_data(column, rows, known, curve.scatter**2, signal)
    return BenchmarkQuality(
        verdict=verdict, signal=signal, noise=noise, detectable=DETECTABLE * noise, remedy=remedy
    )


def _lowest_late(curve: Curve, epochs: Array) -> float:
    return float(curve.mean_at(epochs[len(epochs) // 3 :]).min())


def _more_data(column: Column, rows: Array, known: float, scatter: float, signal: float) -> Remedy:
    """Shrink the large parts of the variance, until the noise is half the signal if it can be."""
    total = known + scatter
    parts = _parts_of(column, rows, known or total)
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
