"""The principal components that regression and survival are fitted on."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from histopick._utils.arrays import Array


def principal_components(features: "Array", fitted: "Array", most: int) -> "Array":
    """Project every row, by the standardisation and the axes of the `fitted` rows alone."""
    from sklearn.decomposition import PCA  # the API reads this module too, and lacks these
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    rows, width = len(fitted), features.shape[1]
    pca = PCA(min(most, rows - 1, width), svd_solver="full" if rows < width else "covariance_eigh")
    points = features.astype(np.float64)
    with np.errstate(invalid="ignore"):  # a collapsed encoder has no variance to share out
        return np.asarray(
            make_pipeline(StandardScaler(), pca).fit(points[fitted]).transform(points)
        )
