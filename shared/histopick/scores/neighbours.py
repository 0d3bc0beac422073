"""Each tile's nearest others, and the robustness index that PathoROB makes of them."""

import math
from typing import Any

import numpy as np

from histopick._utils.arrays import Array, as_array
from histopick.errors import InputError

BLOCK_VALUES, CHUNK = 2**23, 64


def nearest(features: Any, k: int, groups: Any = None) -> Array:
    """Find the `k` other rows that are nearest by cosine to each row of `features`, in any order.

    With `groups`, those of its own group do not count. Where too few are left, the rest are -1.

    >>> histopick.plugins.nearest([[1, 0], [9, 1], [0, 1]], k=1).tolist()
    [[1], [0], [1]]
    """
    points = _centred_directions(features)
    count = len(points)
    own = np.arange(count) if groups is None else _numbered(groups, "groups", count)
    chunks = math.ceil(max(count, k) / CHUNK)
    # Nearest is the largest q·p − |p|²/2, which one product gives with a column added to each.
    keys = np.zeros((chunks * CHUNK, points.shape[1] + 1), np.float32)
    keys[:count, :-1], keys[:count, -1] = points, -np.square(points).sum(axis=1) / 2
    found, step = [], max(1, BLOCK_VALUES // len(keys))
    for start in range(0, count, step):
        some = points[start : start + step]
        nearness = np.hstack([some, np.ones((len(some), 1), np.float32)]) @ keys.T
        nearness[:, count:] = -np.inf
        np.copyto(nearness[:, :count], -np.inf, where=own[start : start + step, None] == own)
        found.append(_largest(nearness, k))
    return np.concatenate(found)


def robustness_index(
    features: Any, labels: Any, sites: Any, groups: Any = None, k: int = 11
) -> float:
    """Measure whether a tile's neighbours share its site, which gives 0, or its class, which gives
    1.

        >>> features = [[1, 0], [1, 0.1], [0, 1], [0.1, 1]]
        >>> histopick.scores.robustness_index(features, [0, 0, 1, 1], ["a", "b", "a", "b"], k=1)
        1.0

    It takes the tiles as they are, so give equally many of each class at each site.

    Args:
        features: (n, width).
        labels: Each tile's class.
        sites: Each tile's hospital or scanner.
        groups: Each tile's slide or patient, whose other tiles are then no neighbours.
        k: The number of neighbours.

    Returns:
        SO / (SO + OS), where SO counts the neighbours of the same class and another site, and OS
        the reverse. NaN if there are neither.
    """
    if not (isinstance(k, int | np.integer) and k > 0):
        raise InputError(f"k must be a whole number from 1, and is {k!r}.")
    rows = nearest(features, k, groups)
    same_class, same_site = (
        (numbers := _numbered(values, name, len(rows)))[rows] == numbers[:, None]
        for name, values in (("labels", labels), ("sites", sites))
    )
    by_class, by_site = (
        ((rows >= 0) & a & ~b).sum() for a, b in ((same_class, same_site), (same_site, same_class))
    )
    return float(by_class / (by_class + by_site)) if by_class + by_site else math.nan


def _centred_directions(features: Any) -> Array:
    """Centre the features, which keeps distances, and lets float32 tell nearly equal ones apart."""
    points = as_array(features)
    if not (points.ndim == 2 and points.size and points.dtype.kind in "biuf"):
        raise InputError("The features must be numbers, in a row for each tile.")
    if not np.isfinite(points := points.astype(np.float64)).all():
        raise InputError("The features hold NaN or infinite values.")
    points /= np.linalg.norm(points, axis=1, keepdims=True).clip(min=1e-30)
    points -= points.mean(axis=0)
    return points.astype(np.float32)


def _largest(values: Array, k: int) -> Array:
    """Find each row's k largest, quickly: they lie in the k chunks with the largest maxima."""
    by_chunk = values.reshape(len(values), CHUNK, -1)
    chunks = by_chunk.shape[2]
    best = by_chunk.max(axis=1).argpartition(-min(k, chunks), axis=1)[:, -k:]
    columns = (best[:, :, None] + chunks * np.arange(CHUNK)).reshape(len(values), -1)
    candidates = np.take_along_axis(values, columns, axis=1)
    top = candidates.argpartition(-k, axis=1)[:, -k:]
    is_real = np.take_along_axis(candidates, top, axis=1) > -np.inf
    return np.where(is_real, np.take_along_axis(columns, top, axis=1), -1)


def _numbered(values: Any, name: str, count: int) -> Array:
    if (array := as_array(values)).shape != (count,):
        raise InputError(f"Give one of {name} for each of the {count:,} rows of features.")
    return np.unique(array.astype(str), return_inverse=True)[1].astype(np.int32)
