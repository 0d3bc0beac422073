"""Spectra of embeddings, largest value first.

Sums are in float64, because a float32 Gram matrix loses the small eigenvalues of collapsed
features. They go block by block, so that no float64 copy of the input is made.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import scipy.linalg

from histopick._utils.arrays import Array
from histopick.errors import InputError

BLOCK_VALUES = 2**20
LIDAR_DELTA = 1e-6
# Below this share of the largest eigenvalue, a Gram matrix holds mostly rounding error.
NOISE_FLOOR = 1e-10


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
