"""A dataset's images as one benchmark sees them, and what the decoders learn to predict of them."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from histopick._utils.arrays import Array
from histopick.datasets.packed import PackedDataset
from histopick.schemas.settings import NucleiSettings

DECODER_PATCH = 16  # the paper's decoder doubles its token maps four times


@dataclass
class Samples:
    dataset: PackedDataset
    settings: NucleiSettings
    patch: int

    def __getitem__(self, item: int) -> tuple[Array, Array]:
        """Return the (H, W, 3) image and its (H, W) labels."""
        image, labels = self.dataset.masked_image(item)
        crop, shrink = self.settings.crop, self.settings.shrink
        if crop:
            image, labels = _centre(image, crop), _centre(labels, crop)
        if shrink > 1:
            labels = labels[::shrink, ::shrink]
            image = cv2.resize(image, labels.shape[::-1], interpolation=cv2.INTER_AREA)
        # PanNuke at 20× is cropped again, from 112 to 96 pixels, except at patch 14.
        if crop and self.patch != 14 and (side := min(labels.shape) // 32 * 32):
            image, labels = _centre(image, side), _centre(labels, side)
        return np.array(image), labels.astype(np.int32)

    def shape(self, item: int) -> tuple[int, ...]:
        return self[item][1].shape

    @property
    def longest_side(self) -> int:
        an_item_of_each_size = {s.size: item for item, (s, _) in enumerate(self.dataset.places)}
        return max(max(self.shape(item)) for item in an_item_of_each_size.values())

    @property
    def multiple(self) -> int:
        """Return what a side must be a multiple of, for the encoder and the paper's decoder."""
        return math.lcm(self.patch, DECODER_PATCH)


def _centre(array: Array, side: int) -> Array:
    top, left = (max(0, length - side) // 2 for length in array.shape[:2])
    return array[top : top + side, left : left + side]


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
