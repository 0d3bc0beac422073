"""What the benchmarks that classify have in common: decisions, and a table of confusions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.metrics import confusion_matrix

from histopick._utils.arrays import Array
from histopick.datasets.splits import Partition
from histopick.schemas.datasets import Index
from histopick.scores import classification
from histopick.scores.outcome import Outcome
from histopick.scores.scorer import Metric, Predictions, score


def decisions(parts: Partition, on_validation: Array, on_test: Array, **fit: Any) -> Predictions:
    """Turn a head's probabilities into decisions. The test labels set nothing."""
    threshold = None
    if len(parts.classes) == 2:
        labels = parts.labels[parts.tuning]
        threshold = classification.youden_threshold(labels, on_validation[:, 1])
    values = {
        "labels": parts.labels[parts.test],
        "decided": classification.decide(on_test, threshold),
        "probabilities": on_test,
    }
    return Predictions(parts.test, values, {"classes": parts.classes, "threshold": threshold} | fit)


def score_decisions(
    repeats: Sequence[Predictions], metrics: Mapping[str, Metric], index: Index, seed: int
) -> Outcome:
    outcome = score(repeats, metrics, index.groups, seed, sites=index.sites)
    samples, classes = outcome.samples, range(len(outcome.details["classes"]))
    confusion = confusion_matrix(samples["labels"], samples["decided"], labels=classes)
    outcome.details["confusion"] = confusion.tolist()
    samples["probabilities"] = samples["probabilities"].astype(np.float32)
    return outcome
