"""The principal components that regression and survival are fitted on."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from histopick._utils.arrays import Array


def principal_components(features: Array, fitted: Array, most: int) -> Array:
    """Project every row, by the standardisation and the axes of the `fitted` rows alone."""
    own = features[fitted].astype(np.float64)
    mean, spread = own.mean(axis=0), own.std(axis=0)
    spread = np.where(spread > 1e-10 * np.abs(mean), spread, 1)
    own = (own - mean) / spread
    if len(own) < own.shape[1]:
        axes = np.linalg.svd(own, full_matrices=False)[2].T
    else:
        axes = np.linalg.eigh(own.T @ own)[1][:, ::-1]
    return np.asarray((features - mean) @ (axes[:, : min(most, len(own) - 1)] / spread[:, None]))
