"""Label-free measures of how many directions an encoder's embeddings use.

Sums are in float64, because a float32 Gram matrix loses the small eigenvalues of collapsed
features. They go block by block, so that no float64 copy of the input is made.
"""

import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import scipy.linalg

from histopick._utils.arrays import Array, as_array
from histopick.errors import InputError

__all__ = ["alpha_req", "lidar", "rankme"]
BLOCK_VALUES = 2**20
LIDAR_DELTA = 1e-6
# Below this share of the largest eigenvalue, a Gram matrix holds mostly rounding error.
NOISE_FLOOR = 1e-10


def rankme(z: Any) -> float:
    """Return the effective rank of the singular values of (n, d) embeddings, without centring.

    >>> round(histopick.rank.rankme(z=np.eye(3)), 6)
    3.0
    """
    return effective_rank(singular_values(_checked(z, "z", n=1, d=1)))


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
    return decay_exponent(covariance_eigenvalues(z), samples=len(z))


def lidar(views: Any) -> float:
    """Return the effective rank of the discriminant spectrum of n tiles with q views each.

    >>> views = np.random.default_rng(0).normal(size=(2000, 4, 3))  # (n, q, d)
    >>> round(histopick.rank.lidar(views))
    3
    """
    views = _checked(views, "views", n=2, q=2, d=1)
    return effective_rank(discriminant_eigenvalues(views))


def effective_rank(spectrum: Array) -> float:
    positive = spectrum[spectrum > 0]
    if not positive.size:
        return 0.0
    p = positive / positive.sum()
    return float(np.exp(-(p * np.log(p)).sum()))


def decay_exponent(eigenvalues: Array, samples: int) -> float:
    # Centring costs one dimension when n <= d, and LayerNorm costs one when n > d.
    fitted = eigenvalues[: min(samples, len(eigenvalues)) - 1]
    fitted = fitted[(fitted > 0) & (fitted >= NOISE_FLOOR * eigenvalues[0])]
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


def singular_values(z: Array) -> Array:
    if len(z) < z.shape[1]:
        z = z.T
    eigenvalues, directions = np.linalg.eigh(_gram(_blocks(z)))
    faint = eigenvalues < NOISE_FLOOR * eigenvalues[-1]
    if faint.any():
        # The square root would magnify that error, so measure these directions on their own.
        basis = directions[:, faint]
        eigenvalues[faint] = np.linalg.eigvalsh(_gram(block @ basis for block in _blocks(z)))
    return np.sort(np.sqrt(eigenvalues.clip(min=0)))[::-1]


def covariance_eigenvalues(z: Array) -> Array:
    mean = z.mean(axis=0, dtype=np.float64)
    scatter = _gram(block - mean for block in _blocks(z))
    return np.linalg.eigvalsh(scatter / (len(z) - 1))[::-1].clip(min=0)


def discriminant_eigenvalues(views: Array) -> Array:
    """Return the generalised eigenvalues of the covariance between tiles and that within them."""
    n, q, d = views.shape
    means = views.mean(axis=1, dtype=np.float64)
    within = _gram(
        (block - block.mean(axis=1, keepdims=True)).reshape(-1, d) for block in _blocks(views)
    ) / (n * (q - 1))
    between = _gram([means - means.mean(axis=0)]) / (n - 1)
    try:
        eigenvalues: Array = scipy.linalg.eigh(
            between, within + LIDAR_DELTA * np.eye(d), eigvals_only=True
        )
    except np.linalg.LinAlgError:
        raise InputError("The views are too large for LiDAR's δ; L2-normalise them.") from None
    return eigenvalues[::-1].clip(min=0)


def _blocks(array: Array) -> Iterator[Array]:
    rows = max(1, BLOCK_VALUES // array[0].size)
    for start in range(0, len(array), rows):
        yield array[start : start + rows].astype(np.float64)


def _gram(blocks: Iterable[Array]) -> Array:
    gram = np.asarray(sum(block.T @ block for block in blocks))
    if not np.isfinite(gram).all():
        raise InputError("The embeddings hold NaN or infinite values.")
    return gram
