"""A dataset's images with their label maps, as one benchmark sees them."""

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
