"""A metric over a run, as a true curve plus noise.

score = the level of its piece + amplitude × a curve of some shape + known noise + scatter

A few points cannot say which shape, amplitude and scatter are right, so all those of a grid are
weighted by their posterior probability. Levels have a flat prior: only contrasts are fitted.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from histopick._utils.arrays import Array
from histopick.selection.noise import KnownNoise
from histopick.selection.votes import Votes, scale_of
from histopick.tables.table import Column, ScoreTable

LEAST_POINTS = 8  # to smooth, or to judge a pick by its curves alone
MOST_BLOCKS = 100  # a longer curve is fitted to the means of blocks of neighbours
RARE_SCATTER = 0.07  # of 1, or of a larger score
LONE_GRAIN = 0.05  # likewise: what one item of a small test set is worth
SPIKE = 4  # typical steps, better than two neighbours that agree
JUMP, MOST_JUMPS = 5, 10  # typical steps; a curve is not smoothed across more, as at a collapse
WARPS = (1.0, 0.5)  # powers of time; a metric moves fastest at first
# A schedule's last epochs can move a score by themselves: how far, and for what share of the run.
END_HEIGHT, END_LENGTH = 1.3, 0.06
AMPLITUDES = 25
# The usual scatter, as a share of the score or, if there is any, of the known noise.
USUAL_OF_SCORE, USUAL_OF_KNOWN = 0.005, 0.3
# Benchmarks that move together scatter less. This share of their disagreement is then usual, down
# to a fifth of the above.
USUAL_OF_DISAGREEMENT, STEADIEST = 0.7, 0.2
# Powers. A few points that line up do not show little scatter, nor does a high peak show much.
RARITY_BELOW_USUAL, RARITY_ABOVE_RARE = 8, 4
# More scatter than disagreement grows rarer with each point beyond the first, up to the second.
FEW_POINTS, MANY_POINTS = 6, 12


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

    def __init__(self, table: ScoreTable) -> None:
        self.table, self.epochs = table, np.array(table.epochs)

    def __missing__(self, column: Column) -> Curve:
        rows = column.known
        curve = fit_curve(
            self.epochs[rows],
            column.values[rows],
            column.sign,
            KnownNoise.of(column),
            scale_of(column),
            self._disagreement(column),
        )
        return self.setdefault(column, curve)

    def _disagreement(self, column: Column) -> float:
        """Give a benchmark's scatter about the mean of the other datasets' benchmarks.

        Datasets err apart, so what they do together is no noise, and this bounds its own.
        """
        benchmarks = self.table.benchmarks()
        if column not in benchmarks:
            return np.inf
        votes, own = self._votes, benchmarks.index(column)
        weights = votes.weights * (votes.datasets != votes.datasets[own])
        others = np.flatnonzero(weights)
        scores = np.array([np.where(c.known, c.sign * c.values, np.nan) for c in benchmarks])
        scores /= votes.units[:, None]
        apart = scores[own] - weights[others] @ scores[others] / (weights.sum() or 1)
        if not len(others) or len(steps := np.diff(apart[np.isfinite(apart)])) < 3:
            return np.inf
        return float(votes.units[own] * np.sqrt(np.mean(steps**2) / 2))

    @cached_property
    def _votes(self) -> Votes:
        return Votes.of(self.table.benchmarks())


def fit_curve(
    epochs: Array,
    values: Array,
    sign: int = 1,
    known: KnownNoise | None = None,
    scale: float = 1,
    disagreement: float = np.inf,
) -> Curve:
    """Fit finite values. `sign` is -1 if lower ones are better, and `scale` what counts as 1."""
    known = known or KnownNoise.none(len(values))
    if len(values) == 1 or not (np.ptp(values) or known.typical):
        return Curve(epochs, values, np.zeros((len(values), 1)), known, 0)
    unit = max(np.abs(values).max(), known.typical)
    scores = sign * values / unit
    steps = np.diff(scores)
    # Equal scores on a small test set are chance, and no sign of precision.
    level, moves = (steps == 0).mean(), np.abs(steps[steps != 0])
    # A lone move may be a fall from a ceiling, and so says little of one item's worth.
    grain = np.median(moves) if len(moves) > 1 else min(moves.sum(), LONE_GRAIN * scale / unit)
    least_scatter = level * np.sqrt((1 - level) / 2) * grain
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
        disagreement=disagreement / unit,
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


@dataclass(frozen=True)
class Points:
    time: Array  # from 0 to 1
    values: Array
    piece: Array  # points of different pieces say nothing of one another
    sizes: Array  # how many scores each is the mean of
    covariance: Array  # of the known noise
    known: float  # its typical standard deviation, for one score
    least_scatter: float
    rare_scatter: float  # more takes many points to show
    disagreement: float = np.inf  # with the other benchmarks


@dataclass(frozen=True)
class Fit:
    mean: Array
    covariance: Array
    scatter: float  # the standard deviation that the known noise leaves unexplained


def regress(points: Points) -> Fit:
    values, size = points.values, np.median(np.abs(points.values))
    usual = USUAL_OF_KNOWN * points.known or USUAL_OF_SCORE * (size or np.ptp(values))
    usual = float(np.clip(USUAL_OF_DISAGREEMENT * points.disagreement, STEADIEST * usual, usual))
    span = max(np.ptp(values), usual)
    amplitudes = np.geomspace(max(usual, points.known) / 30, 30 * span, AMPLITUDES)
    least = max(points.least_scatter, usual / (2 if points.known else 1000))
    scatters = np.geomspace(least, max(span, 4 * least), 10 if points.known else 48)
    ratios = np.log(scatters / usual)
    priors = np.minimum(RARITY_BELOW_USUAL * ratios, -ratios)
    priors -= RARITY_ABOVE_RARE * np.log(scatters / points.rare_scatter).clip(min=0)
    excess = np.log(np.maximum(1, scatters / max(usual, points.disagreement)))
    priors -= (np.clip(len(values), FEW_POINTS, MANY_POINTS) - FEW_POINTS) * excess

    # With no known noise, one decomposition serves every scatter.
    groups = np.array_split(np.arange(len(scatters)), len(scatters) if points.known else 1)
    contrasts = _contrasts(points.piece)
    shapes = [contrasts.T @ shape @ contrasts for shape in _shapes(points.time, points.piece)]
    evidence, fits = [], []
    for group in groups:
        noise = points.covariance + np.diag(scatters[group[0]] ** 2 / points.sizes)
        scales = scatters[group] / scatters[group[0]]
        for fit in _fits(values, noise, contrasts, shapes, amplitudes, scales):
            evidence.append(fit.log_likelihood + priors[group, None])
            fits.append(fit)
    weights = np.exp(np.array(evidence) - np.max(evidence))
    weights /= weights.sum()

    # The truth is the score less its noise, so these are the moments of the noise.
    first, second = np.zeros(len(values)), np.zeros((len(values), len(values)))
    for fit, weight in zip(fits, weights, strict=True):
        if weight.sum() > 1e-6:
            own_first, own_second = fit.moments(weight)
            first, second = first + own_first, second + own_second
    by_scatter = weights.reshape(len(groups), len(shapes), -1, AMPLITUDES).sum(axis=(1, 3)).ravel()
    scatter = float(np.exp(by_scatter @ np.log(scatters)))
    return Fit(values - first, second - np.outer(first, first), scatter)


@dataclass(frozen=True)
class _Fits:
    """Of one shape and one pattern of noise, for each (scale of that noise, amplitude)."""

    noise: Array  # (points, points)
    scales: Array
    axes: Array  # (points, contrasts): along these, both the noise and the curve are uncorrelated
    along: Array  # (contrasts,): the values
    variances: Array  # (scales, amplitudes, contrasts)
    log_likelihood: Array  # (scales, amplitudes)

    def moments(self, weights: Array) -> tuple[Array, Array]:
        """Return the weighted first and second moments of the noise, given the values."""
        of_noise = self.scales[:, None, None] ** 2
        shares = of_noise / self.variances  # of each contrast, how much is noise
        expected = (shares * self.along).reshape(weights.size, -1)
        explained = np.einsum("sa,sac->c", weights, shares * of_noise)
        inner = (expected.T * weights.ravel()) @ expected - np.diag(explained)
        prior = self.noise * (weights.sum(axis=1) @ self.scales**2)
        return self.axes @ (weights.ravel() @ expected), prior + self.axes @ inner @ self.axes.T


def _fits(
    values: Array,
    noise: Array,
    contrasts: Array,
    shapes: list[Array],
    amplitudes: Array,
    scales: Array,
) -> Iterator[_Fits]:
    root = np.linalg.cholesky(contrasts.T @ noise @ contrasts)
    whiten = np.linalg.inv(root)
    for shape in shapes:
        strengths, rotation = np.linalg.eigh(whiten @ shape @ whiten.T)
        to_values = contrasts @ whiten.T @ rotation
        along = values @ to_values
        variances = scales[:, None, None] ** 2 + amplitudes[:, None] ** 2 * strengths.clip(min=0)
        misfit = (np.log(variances) + along**2 / variances).sum(axis=2)
        log_likelihood = -misfit / 2 - np.log(root.diagonal()).sum()
        yield _Fits(noise, scales, noise @ to_values, along, variances, log_likelihood)


def _contrasts(piece: Array) -> Array:
    """Return an orthonormal basis of what a change of each piece's level leaves alone."""
    members = piece[:, None] == np.unique(piece)
    return np.asarray(np.linalg.qr(members.astype(float), mode="complete").Q[:, members.shape[1] :])


def _shapes(time: Array, piece: Array) -> Iterator[Array]:
    """Yield covariances of curves: a rough one (Matérn 3/2) and a smooth one, under each warp."""
    together = piece[:, None] == piece
    end = END_HEIGHT * np.exp((time - (together * time).max(axis=1)) / END_LENGTH)
    centring = np.eye(len(time)) - 1 / len(time)
    # Checkpoints are often saved, or measured, most densely where the scores move fastest.
    for warped in (*(time**warp for warp in WARPS), np.linspace(0, 1, len(time))):
        apart = np.abs(warped[:, None] - warped)
        for kernel in ((1 + 3**0.5 * apart) * np.exp(-(3**0.5) * apart), np.exp(-2 * apart**2)):
            centred = centring @ kernel @ centring
            yield (centred / centred.diagonal().mean() + np.outer(end, end)) * together
