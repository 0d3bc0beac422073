"""What the decoders learn to predict, from a label map. No loop runs over the nuclei."""

import cv2
import numpy as np

from histopick._utils.arrays import Array


def offset_targets(labels: Array) -> Array:
    """Return each pixel's (2, H, W) horizontal and vertical offset from its nucleus's centroid.

    Each side of each nucleus is scaled to reach -1 or 1. The background is 0.
    """
    pixels, nucleus = _foreground(labels)
    offsets = np.zeros((2, labels.size), np.float32)
    areas = np.maximum(np.bincount(nucleus), 1)
    rows = pixels // labels.shape[1]
    for axis, position in enumerate(np.array([pixels - rows * labels.shape[1], rows], float)):
        offset = position - (np.bincount(nucleus, position) / areas)[nucleus]
        side = 2 * nucleus + (offset > 0)
        offsets[axis, pixels] = offset / _largest(np.abs(offset), side)
    return offsets.reshape(2, *labels.shape)


def depth_target(labels: Array) -> Array:
    """Return how deep each of (H, W) pixels lies in its nucleus: 0 outside, 1 at the deepest."""
    inner = labels != 0
    differs = labels[:-1] != labels[1:], labels[:, :-1] != labels[:, 1:]
    inner[:-1] &= ~differs[0]
    inner[1:] &= ~differs[0]
    inner[:, :-1] &= ~differs[1]
    inner[:, 1:] &= ~differs[1]
    distance = cv2.distanceTransform(inner.astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    pixels, nucleus = _foreground(labels)
    inside = distance.ravel()[pixels] + 1.0  # the rim is one pixel deep
    depth = np.zeros(labels.size, np.float32)
    depth[pixels] = inside / _largest(inside, nucleus)
    return depth.reshape(labels.shape)


def _foreground(labels: Array) -> tuple[Array, Array]:
    pixels = np.flatnonzero(labels != 0)
    return pixels, labels.ravel()[pixels].astype(np.intp)


def _largest(values: Array, groups: Array) -> Array:
    """Return the largest of each value's group, but never 0, so that it can divide."""
    largest = np.full(groups.max(initial=0) + 1, 1e-6, values.dtype)
    np.maximum.at(largest, groups, values)
    return np.asarray(largest[groups])
