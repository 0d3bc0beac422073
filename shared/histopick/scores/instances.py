"""AJI and PQ of two label maps, from one table of their overlaps."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from histopick._utils.arrays import Array, as_array
from histopick.errors import InputError


def aji(true: Any, predicted: Any) -> float:
    """Return the aggregated Jaccard index of integer label maps, in which 0 is background.

    It is 0 if one map is empty, and NaN if both are.

    >>> histopick.scores.aji(true=[[1, 1, 0, 2]], predicted=[[5, 5, 5, 0]])
    0.5
    """
    return Overlaps.of(true, predicted).aji()


def panoptic_quality(true: Any, predicted: Any) -> float:
    """Return the panoptic quality of integer label maps, in which 0 is background.

    It is 0 if one map is empty, and NaN if both are.

    >>> histopick.scores.panoptic_quality(true=[[1, 1, 0, 0]], predicted=[[7, 7, 0, 0]])
    1.0
    """
    return Overlaps.of(true, predicted).panoptic_quality()


@dataclass(frozen=True)
class Overlaps:
    true_areas: Array  # an entry for each nucleus, by ascending label
    predicted_areas: Array
    true: Array  # an entry for each pair that overlaps: positions in the areas, and shared pixels
    predicted: Array
    intersections: Array

    @classmethod
    def of(cls, true: Any, predicted: Any) -> "Overlaps":
        true, predicted = _label_map(true, "true"), _label_map(predicted, "predicted")
        if true.shape != predicted.shape:
            raise InputError(f"The label maps differ in shape: {true.shape} and {predicted.shape}.")
        true, predicted = true.ravel(), predicted.ravel()
        # Runs of equal label pairs are far fewer than pixels.
        changes = np.ones(true.size, bool)
        changes[1:] = (true[1:] != true[:-1]) | (predicted[1:] != predicted[:-1])
        starts = np.flatnonzero(changes)
        lengths = np.diff(starts, append=true.size)
        true_areas, true_of_run = _areas(true[starts], lengths)
        predicted_areas, predicted_of_run = _areas(predicted[starts], lengths)

        both = (true_of_run >= 0) & (predicted_of_run >= 0)
        columns = max(1, len(predicted_areas))
        pair_of_run = true_of_run[both] * columns + predicted_of_run[both]
        pairs, position = np.unique(pair_of_run, return_inverse=True)
        intersections = np.bincount(position, lengths[both])
        return cls(true_areas, predicted_areas, pairs // columns, pairs % columns, intersections)

    @property
    def unions(self) -> Array:
        areas = self.true_areas[self.true] + self.predicted_areas[self.predicted]
        return np.asarray(areas - self.intersections)

    def aji(self) -> float:
        # Each true nucleus takes its prediction of highest IoU, and the lowest label on a tie.
        order = np.lexsort((self.predicted, -self.intersections / self.unions, self.true))
        best = order[np.unique(self.true[order], return_index=True)[1]]
        unmatched = np.delete(self.true_areas, self.true[best]).sum()
        unused = np.delete(self.predicted_areas, self.predicted[best]).sum()
        return _ratio(self.intersections[best].sum(), self.unions[best].sum() + unmatched + unused)

    def panoptic_quality(self) -> float:
        iou = self.intersections / self.unions
        # TP + FP/2 + FN/2 is half of all the nuclei on both sides.
        return _ratio(iou[iou > 0.5].sum(), (len(self.true_areas) + len(self.predicted_areas)) / 2)

    def foreground_dice(self) -> float:
        total = self.true_areas.sum() + self.predicted_areas.sum()
        return _ratio(2 * self.intersections.sum(), total)


def _areas(labels: Array, lengths: Array) -> tuple[Array, Array]:
    """Return each nucleus's area, and each run's nucleus (-1 for background)."""
    inside = labels != 0
    nucleus = np.full(len(labels), -1)
    nucleus[inside] = np.unique(labels[inside], return_inverse=True)[1]
    return np.bincount(nucleus[inside], lengths[inside]), nucleus


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.nan


def _label_map(values: Any, name: str) -> Array:
    labels = as_array(values)
    whole = labels.dtype.kind in "biu" or (labels.dtype.kind == "f" and (labels % 1 == 0).all())
    if not whole:
        raise InputError(f"{name} must hold a whole-number label for each pixel.")
    return labels
