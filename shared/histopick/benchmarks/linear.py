"""The linear benchmark: a linear classifier on class tokens."""

from sklearn.preprocessing import StandardScaler

from histopick.arrays import Array
from histopick.benchmarks.classifier import decisions, score_decisions
from histopick.benchmarks.linear_head import fit_linear_head
from histopick.datasets.splits import Partition, repeated_splits
from histopick.evaluation.task import Task
from histopick.schemas.datasets import Index
from histopick.schemas.settings import LinearSettings
from histopick.scores import classification
from histopick.scores.outcome import Outcome
from histopick.scores.scorer import Predictions, mean_of

METRICS = classification.METRICS | {"knn_accuracy": mean_of("knn_correct")}


def evaluate(task: Task, settings: LinearSettings) -> Outcome:
    index = task.index(settings.tiles)
    return linear_probe(task.class_tokens(settings.tiles), index, settings, task.seed)


def linear_probe(features: Array, index: Index, settings: LinearSettings, seed: int) -> Outcome:
    splits = repeated_splits(index, settings, seed)
    return score_decisions([predict(features, p, settings) for p in splits], METRICS, index, seed)


def predict(features: Array, parts: Partition, settings: LinearSettings) -> Predictions:
    scaler = StandardScaler().fit(features[parts.train])
    train, validation, test = (
        (scaler.transform(features[part]), parts.labels[part])
        for part in (parts.train, parts.validation, parts.test)
    )
    head = fit_linear_head(train, validation, len(parts.classes), settings, parts.seed)
    predictions = decisions(
        parts,
        head.probabilities(validation[0]),
        head.probabilities(test[0]),
        weight_decay=head.weight_decay,
        epochs=head.epochs,
    )
    predictions.values["knn_correct"] = classification.knn_labels(*train, test[0]) == test[1]
    return predictions
