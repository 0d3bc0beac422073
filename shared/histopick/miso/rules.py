"""From the probabilities of an image's patches to a score for the image."""

import numpy as np

from histopick._utils.arrays import Array
from histopick.miso.patches import Patches

RULES = ("top_20", "mil", "majority", "weighted", "caucus_max", "caucus_majority")
TOP, CAUCUS_CELLS = 20, 10


def image_scores(patches: Patches, p: Array) -> dict[str, float]:
    if not len(p):
        return dict.fromkeys(RULES, 0.0)
    votes = p > 0.5
    block = patches.rows // CAUCUS_CELLS * patches.shape[1] + patches.columns // CAUCUS_CELLS
    _, caucus = np.unique(block, return_inverse=True)
    maxima = np.zeros(caucus.max() + 1)
    np.maximum.at(maxima, caucus, p)
    scores = (
        votes[np.argsort(-np.abs(p - 0.5), kind="stable")[:TOP]].mean(),
        p.max(),
        votes.mean(),
        (votes * p).mean(),
        maxima.mean(),
        (np.bincount(caucus, votes) / np.bincount(caucus)).mean(),
    )
    return dict(zip(RULES, map(float, scores), strict=True))
