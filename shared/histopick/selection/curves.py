"""A metric over a run, as a true curve plus noise."""

from dataclasses import dataclass

import numpy as np

from histopick._utils.arrays import Array
from histopick.selection.gaussian_process import Points, regress
from histopick.selection.noise import KnownNoise
from histopick.selection.votes import scale_of
from histopick.tables.table import Column, MetricTable

LEAST_POINTS = 8  # to smooth, or to judge a pick by its curves alone
MOST_BLOCKS = 100  # a longer curve is fitted to the means of blocks of neighbours
RARE_SCATTER = 0.07  # of 1, or of a larger score
SPIKE = 4  # typical steps, better than two neighbours that agree
JUMP, MOST_JUMPS = 5, 10  # typical steps; a curve is not smoothed across more, as at a collapse


@dataclass(frozen=True)
class Curve:
    knots: Array  # epochs
    mean: Array
    spread: Array  # (knots, k): the true curve is mean + spread @ k standard normals
    known: KnownNoise
    scatter: float  # between checkpoints, beyond the known noise
    spikes: tuple[int, ...] = ()  # the epochs whose scores were set aside

    @property
    def noise(self) -> float:
        """Return the standard deviation of one measurement, as against the others."""
        return float(np.hypot(self.known.typical, self.scatter))

    def mean_at(self, epochs: Array) -> Array:
        return np.asarray(np.interp(epochs, self.knots, self.mean))

    def spread_at(self, epochs: Array) -> Array:
        return np.column_stack([np.interp(epochs, self.knots, part) for part in self.spread.T])

    def draws(self, epochs: Array, count: int, random: np.random.Generator) -> Array:
        """Draw (count, epochs) curves that could be the true one."""
        drawn = self.mean + random.normal(size=(count, self.spread.shape[1])) @ self.spread.T
        return np.array([np.interp(epochs, self.knots, each) for each in drawn])


class Curves(dict[Column, Curve]):
    """Of one table's columns, each fitted when it is first needed."""

    def __init__(self, table: MetricTable) -> None:
        self.table, self.epochs = table, np.array(table.epochs)

    def __missing__(self, column: Column) -> Curve:
        rows = column.known
        curve = fit_curve(
            self.epochs[rows],
            column.values[rows],
            column.sign,
            KnownNoise.of(column),
            scale_of(column),
        )
        return self.setdefault(column, curve)


def fit_curve(
    epochs: Array, values: Array, sign: int = 1, known: KnownNoise | None = None, scale: float = 1
) -> Curve:
    """Fit finite values. `sign` is -1 if lower ones are better, and `scale` what counts as 1."""
    known = known or KnownNoise.none(len(values))
    if len(values) == 1 or not (np.ptp(values) or known.typical):
        return Curve(epochs, values, np.zeros((len(values), 1)), known, 0)
    unit = max(np.abs(values).max(), known.typical)
    scores = sign * values / unit
    steps = np.diff(scores)
    # Equal scores on a small test set are chance, and no sign of precision.
    level = (steps == 0).mean()
    least_scatter = (
        level * np.sqrt((1 - level) / 2) * np.median(np.abs(steps[steps != 0]) if level < 1 else 0)
    )
    typical = max(
        1.48 * np.median(np.abs(steps - np.median(steps))),
        np.abs(steps).mean() / 2,
        2**0.5 * max(known.typical / unit, least_scatter),
    )
    # Training can fall apart for one checkpoint, but not excel for one: that is noise.
    above, apart = np.minimum(steps[:-1], -steps[1:]), np.abs(steps[:-1] + steps[1:])
    spikes = np.flatnonzero((above > SPIKE * typical) & (apart < above / 2)) + 1
    scores[spikes] = (scores[spikes - 1] + scores[spikes + 1]) / 2
    heights = np.abs(np.diff(scores))
    highest = np.argsort(heights)[-MOST_JUMPS:]
    jumps = np.sort(highest[heights[highest] > JUMP * typical]) + 1

    starts = _block_starts(len(values), jumps)
    sizes = np.diff(starts, append=len(values))
    knots = np.add.reduceat(epochs.astype(float), starts) / sizes
    points = Points(
        time=(knots - knots[0]) / np.ptp(knots),
        values=np.add.reduceat(scores, starts) / sizes,
        piece=np.searchsorted(jumps, starts, side="right"),
        sizes=sizes,
        covariance=known.of_block_means(starts) / unit**2,
        known=known.typical / unit if known.typical > 1e-9 * unit else 0,
        least_scatter=least_scatter,
        rare_scatter=RARE_SCATTER * max(1, scale / unit),
    )
    fit = regress(points)
    return Curve(
        knots,
        sign * unit * fit.mean,
        unit * root_of(fit.covariance),
        known,
        unit * fit.scatter,
        tuple(epochs[spikes].tolist()),
    )


def root_of(covariance: Array) -> Array:
    """Return a matrix that, times its transpose, is the covariance."""
    variances, axes = np.linalg.eigh(covariance)
    return np.asarray(axes * np.sqrt(variances.clip(min=0)))


def _block_starts(count: int, jumps: Array) -> Array:
    """Find where the blocks start.

    The points at either end, and on either side of a jump, stand alone.
    """
    even = np.linspace(0, count, min(count, MOST_BLOCKS), endpoint=False).round().astype(int)
    starts = np.unique(np.concatenate([even, [1, count - 1], jumps - 1, jumps, jumps + 1]))
    return np.asarray(starts[starts < count])
