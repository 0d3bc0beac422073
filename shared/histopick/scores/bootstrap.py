"""Resampled test sets. Every checkpoint gets the same resamples, so its scores are paired."""

from collections.abc import Iterator, Sequence

import numpy as np

from histopick._utils.arrays import Array

RESAMPLES = 200
FEW_GROUPS = 10


def resamples(items: Array, groups: Sequence[str] | None, seed: int) -> Iterator[Array]:
    """Yield how often each resample takes each of `items`, which are positions in `groups`."""
    random = np.random.default_rng(seed)
    _, unit = np.unique(items if groups is None else np.array(groups)[items], return_inverse=True)
    _, item = np.unique(items, return_inverse=True)
    units = unit.max() + 1
    for _ in range(RESAMPLES):
        counts = random.multinomial(units, np.full(units, 1 / units))[unit]
        if units < min(FEW_GROUPS, item.max() + 1):  # alone, so few would show too little spread
            counts = counts * random.poisson(1, item.max() + 1)[item]
        yield counts
