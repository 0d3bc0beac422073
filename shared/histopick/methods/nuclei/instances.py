"""From a decoder's maps to numbered nuclei, by marker watersheds."""

from typing import NamedTuple

import cv2
import numpy as np
from scipy import ndimage
from skimage.morphology import local_maxima, reconstruction
from skimage.segmentation import watershed

from histopick._utils.arrays import Array


class Scale(NamedTuple):
    sobel_kernel: int
    least_marker: int  # pixels
    blur: float  # σ in pixels, for the depth map


AT_40X = Scale(sobel_kernel=21, least_marker=10, blur=2.0)
AT_20X = Scale(sobel_kernel=11, least_marker=3, blur=1.0)

LEAST_NUCLEUS = 10  # pixels
BORDER_STRENGTH = 0.4
PEAK_PROMINENCE = 0.1


def from_offsets(foreground: Array, offsets: Array, scale: Scale) -> Array:
    """Separate nuclei by their offsets, which rise steadily within one, and fall where two meet."""
    inside = _numbered(foreground >= 0.5, LEAST_NUCLEUS) > 0
    falls = [
        1 - _unit(cv2.Sobel(_unit(offset), cv2.CV_64F, dx, dy, ksize=scale.sobel_kernel))
        for offset, (dx, dy) in zip(offsets, [(1, 0), (0, 1)], strict=True)
    ]
    border = np.maximum(*falls) * inside
    cores = ndimage.binary_fill_holes(inside & (border < BORDER_STRENGTH)).astype(np.uint8)
    cores = cv2.morphologyEx(
        cores, cv2.MORPH_OPEN, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))
    )
    height = -cv2.GaussianBlur((1 - border) * inside, (3, 3), 0)
    return np.asarray(watershed(height, _numbered(cores, scale.least_marker), mask=inside))


def from_depth(foreground: Array, depth: Array, scale: Scale) -> Array:
    """Separate nuclei, seeded at each peak of the depth that stands out from its surroundings."""
    inside = _numbered(foreground >= 0.5, LEAST_NUCLEUS) > 0
    depth = cv2.GaussianBlur(depth, (0, 0), scale.blur) * inside
    peaks = local_maxima(reconstruction(depth - PEAK_PROMINENCE, depth)) & inside
    return np.asarray(watershed(-depth, _numbered(peaks, 1), mask=inside))


def _numbered(mask: Array, least_area: int) -> Array:
    """Label the connected parts, without the small ones."""
    labels = ndimage.label(mask)[0]
    return np.asarray(labels * (np.bincount(labels.ravel()) >= least_area)[labels])


def _unit(values: Array) -> Array:
    span = np.ptp(values)
    return np.asarray((values - values.min()) / (span or 1))
