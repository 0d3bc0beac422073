"""From class probabilities to decisions and scores."""

import math

import numpy as np
from sklearn import metrics

from histopick._utils.arrays import Array
from histopick.scores.scorer import Metric, PerItem, Weighted, weighted_mean

CALIBRATION_BINS = 15


def youden_threshold(labels: Array, positive: Array) -> float:
    """Return the threshold on `positive` with the largest sensitivity + specificity − 1."""
    if len(set(labels)) < 2:
        return 0.5
    false_rate, true_rate, thresholds = metrics.roc_curve(labels, positive, drop_intermediate=False)
    best = int(np.argmax(true_rate - false_rate))
    if best == 0:  # nothing beats chance
        return 0.5
    # Every threshold down to the next score does as well; the middle leaves a margin each way.
    return float(thresholds[best : best + 2].mean())


def decide(probabilities: Array, threshold: float | None) -> Array:
    if threshold is None:
        return np.asarray(probabilities.argmax(axis=1))
    return np.asarray(probabilities[:, 1] >= threshold, dtype=np.int64)


def weighted_f1(values: PerItem) -> Weighted:
    """Return each class's F1, weighted by its size."""

    def f1(counts: Array) -> float:
        true, called, both = _class_totals(values, counts)
        return weighted_mean(2 * both / np.maximum(true + called, 1), true)

    return f1


def balanced_accuracy(values: PerItem) -> Weighted:
    def mean_recall(counts: Array) -> float:
        true, _, both = _class_totals(values, counts)
        return weighted_mean(both / np.maximum(true, 1), true > 0)

    return mean_recall


def mean_auc(values: PerItem) -> Weighted:
    """Return the AUC of one class against the rest, averaged over the classes that are present."""
    labels, probabilities = values["labels"], values["probabilities"]
    classes = [
        (labels == c, np.unique(probabilities[:, c], return_inverse=True)[1])
        for c in np.unique(labels)
    ]

    def auc(counts: Array) -> float:
        areas = []
        for members, ranks in classes:
            positive, negative = (np.bincount(ranks, counts * side) for side in (members, ~members))
            if pairs := positive.sum() * negative.sum():
                areas.append(positive @ (negative.cumsum() - negative / 2) / pairs)
        return float(np.mean(areas)) if areas else math.nan

    return auc


def calibration_error(values: PerItem) -> Weighted:
    """Return the gap between confidence and accuracy, averaged over bins of confidence."""
    confidence = values["probabilities"].max(axis=1)
    bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    gaps = (values["probabilities"].argmax(axis=1) == values["labels"]) - confidence
    return lambda counts: float(np.abs(np.bincount(bins, gaps * counts)).sum() / counts.sum())


def _class_totals(values: PerItem, counts: Array) -> list[Array]:
    """Count each class's items, the items that were given it, and those that are both."""
    labels, decided = values["labels"], values["decided"]
    classes = max(labels.max(), decided.max()) + 1
    cases = [(labels, counts), (decided, counts), (labels, counts * (labels == decided))]
    return [np.bincount(members, weights, classes) for members, weights in cases]


METRICS: dict[str, Metric] = {
    "f1": weighted_f1,
    "balanced_accuracy": balanced_accuracy,
    "auc": mean_auc,
    "ece": calibration_error,
}
