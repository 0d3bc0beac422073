"""What the benchmarks that classify share: decisions, confusions and nearest neighbours."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import confusion_matrix

from histopick._utils.arrays import Array
from histopick.datasets.splits import Partition
from histopick.schemas.datasets import Index
from histopick.scores import classification
from histopick.scores.outcome import Outcome
from histopick.scores.scorer import Metric, Predictions, score

NEIGHBOURS = 20
BLOCK_VALUES = 2**24
SPARE_CANDIDATES = 8  # since rounding may misorder the products of near twins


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


def nearest(known: Array, asked: Array, count: int, device: torch.device) -> tuple[Array, Array]:
    """Find each asked row's nearest rows of `known`, and their distances as unit vectors."""
    keys, queries = (F.normalize(torch.tensor(a, device=device).float()) for a in (known, asked))
    candidates = min(count + SPARE_CANDIDATES, len(keys))
    block = max(1, BLOCK_VALUES // max(len(keys), candidates * keys.shape[1]))
    rows, distances = [], []
    for some in queries.split(block):
        near = (some @ keys.T).topk(candidates).indices
        apart, order = (keys[near] - some[:, None]).norm(dim=2).topk(count, largest=False)
        rows.append(near.gather(1, order))
        distances.append(apart)
    return torch.cat(rows).cpu().numpy(), torch.cat(distances).cpu().numpy()


def knn_labels(train: Array, train_labels: Array, test: Array, device: torch.device) -> Array:
    """Take a vote of the nearest training tiles, each weighted by 1 / its distance."""
    rows, distances = nearest(train, test, min(NEIGHBOURS, len(train)), device)
    weights = 1 / distances.astype(np.float64).clip(min=1e-30)
    votes = np.zeros((len(test), train_labels.max() + 1))
    np.add.at(votes, (np.arange(len(test))[:, None], train_labels[rows]), weights)
    return np.asarray(votes.argmax(axis=1))
