"""RankMe, α-ReQ and LiDAR."""

import math
import warnings
from typing import Any

import numpy as np

from histopick._utils.arrays import Array, as_array
from histopick.errors import InputError
from histopick.rank import spectra


def rankme(z: Any) -> float:
    """Return the effective rank of the singular values of (n, d) embeddings, without centring.

    >>> round(histopick.rank.rankme(z=np.eye(3)), 6)
    3.0
    """
    return effective_rank(spectra.singular_values(_checked(z, "z", n=1, d=1)))


def alpha_req(z: Any) -> float:
    """Return the exponent of the power law of the covariance eigenvalues of (n, d) embeddings.

    NaN if fewer than two eigenvalues are left to fit.

    >>> z = np.random.default_rng(0).normal(size=(5000, 20)) / np.sqrt(np.arange(1, 21))
    >>> round(histopick.rank.alpha_req(z), 1)
    1.0
    """
    z = _checked(z, "z", n=2, d=1)
    if warning := small_sample_warning(*z.shape):
        warnings.warn(warning, stacklevel=2)
    return decay_exponent(spectra.covariance_eigenvalues(z), samples=len(z))


def lidar(views: Any) -> float:
    """Return the effective rank of the discriminant spectrum of n tiles with q views each.

    >>> views = np.random.default_rng(0).normal(size=(2000, 4, 3))  # (n, q, d)
    >>> round(histopick.rank.lidar(views))
    3
    """
    views = _checked(views, "views", n=2, q=2, d=1)
    return effective_rank(spectra.discriminant_eigenvalues(views))


def effective_rank(spectrum: Array) -> float:
    positive = spectrum[spectrum > 0]
    if not positive.size:
        return 0.0
    p = positive / positive.sum()
    return float(np.exp(-(p * np.log(p)).sum()))


def decay_exponent(eigenvalues: Array, samples: int) -> float:
    # Centring costs one dimension when n <= d, and LayerNorm costs one when n > d.
    fitted = eigenvalues[: min(samples, len(eigenvalues)) - 1]
    fitted = fitted[(fitted > 0) & (fitted >= spectra.NOISE_FLOOR * eigenvalues[0])]
    if len(fitted) < 2:
        return math.nan
    ranks = np.arange(1, len(fitted) + 1)
    return float(-np.polyfit(np.log(ranks), np.log(fitted), deg=1)[0])


def small_sample_warning(n: int, d: int) -> str | None:
    if n >= 10 * d:
        return None
    return (
        f"α-ReQ is biased upwards on {n:,} embeddings of {d:,} dimensions. Give it {10 * d:,} "
        "tiles or more."
    )


def _checked(values: Any, name: str, **least: int) -> Array:
    array = as_array(values)
    fits = array.ndim == len(least) and np.all(np.greater_equal(array.shape, [*least.values()]))
    if not fits or array.dtype.kind not in "biuf":
        bounds = ", ".join(f"{axis} >= {size}" for axis, size in least.items())
        raise InputError(
            f"{name} must be numbers of shape ({', '.join(least)}) with {bounds}, "
            f"not {array.dtype} of shape {array.shape}."
        )
    return array
