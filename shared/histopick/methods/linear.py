"""The linear benchmark: a linear classifier on class tokens."""

import torch
from sklearn.preprocessing import StandardScaler

from histopick._utils.arrays import Array
from histopick.datasets.splits import Partition, repeated_splits
from histopick.encoders.placement import CPU
from histopick.evaluation.task import Task
from histopick.methods.classifier import decisions, score_decisions
from histopick.methods.linear_head import fit_linear_head
from histopick.methods.neighbours import knn_labels
from histopick.schemas.datasets import Index
from histopick.schemas.settings import LinearSettings
from histopick.scores import classification
from histopick.scores.outcome import Outcome
from histopick.scores.scorer import Predictions, mean_of

METRICS = classification.METRICS | {"knn_accuracy": mean_of("knn_correct")}


def evaluate(task: Task, settings: LinearSettings) -> Outcome:
    index = task.index(settings.tiles)
    return linear_probe(task.class_tokens(settings.tiles), index, settings, task.seed, task.device)


def linear_probe(
    features: Array, index: Index, settings: LinearSettings, seed: int, device: torch.device = CPU
) -> Outcome:
    splits = repeated_splits(index, settings, seed)
    repeats = [predict(features, parts, settings, device) for parts in splits]
    return score_decisions(repeats, METRICS, index, seed)


def predict(
    features: Array, parts: Partition, settings: LinearSettings, device: torch.device = CPU
) -> Predictions:
    scaler = StandardScaler().fit(features[parts.train])
    train, validation, test = (
        (scaler.transform(features[part]), parts.labels[part])
        for part in (parts.train, parts.tuning, parts.test)
    )
    head = fit_linear_head(train, validation, len(parts.classes), settings, parts.seed)
    predictions = decisions(
        parts,
        head.probabilities(validation[0]),
        head.probabilities(test[0]),
        weight_decay=head.weight_decay,
        epochs=head.epochs,
    )
    predictions.values["knn_correct"] = knn_labels(*train, test[0], device) == test[1]
    return predictions
