"""Gaussian process regression, averaged over its hyperparameters.

score = the level of its piece + amplitude × a curve of some shape + known noise + scatter

A few points cannot say which shape, amplitude and scatter are right, so all those of a grid are
weighted by their posterior probability. Levels have a flat prior: only contrasts are fitted.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from histopick._utils.arrays import Array

WARPS = (1.0, 0.5)  # powers of time; a metric moves fastest at first
# A schedule's last epochs can move a score by themselves: how far, and for what share of the run.
END_HEIGHT, END_LENGTH = 1.3, 0.06
AMPLITUDES = 25
# The usual scatter, as a share of the score or, if there is any, of the known noise.
USUAL_OF_SCORE, USUAL_OF_KNOWN = 0.005, 0.3
# Powers. A few points that line up do not show little scatter, nor does a high peak show much.
RARITY_BELOW_USUAL, RARITY_ABOVE_RARE = 8, 4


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


@dataclass(frozen=True)
class Fit:
    mean: Array
    covariance: Array
    scatter: float  # the standard deviation that the known noise leaves unexplained


def regress(points: Points) -> Fit:
    values, size = points.values, np.median(np.abs(points.values))
    usual = USUAL_OF_KNOWN * points.known or USUAL_OF_SCORE * (size or np.ptp(values))
    span = max(np.ptp(values), usual)
    amplitudes = np.geomspace(max(usual, points.known) / 30, 30 * span, AMPLITUDES)
    least = max(points.least_scatter, usual / (2 if points.known else 1000))
    scatters = np.geomspace(least, max(span, 4 * least), 10 if points.known else 48)
    ratios = np.log(scatters / usual)
    priors = np.minimum(RARITY_BELOW_USUAL * ratios, -ratios)
    priors -= RARITY_ABOVE_RARE * np.log(scatters / points.rare_scatter).clip(min=0)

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
    for warp in WARPS:
        apart = np.abs(time[:, None] ** warp - time**warp)
        for kernel in ((1 + 3**0.5 * apart) * np.exp(-(3**0.5) * apart), np.exp(-2 * apart**2)):
            centred = centring @ kernel @ centring
            yield (centred / centred.diagonal().mean() + np.outer(end, end)) * together
