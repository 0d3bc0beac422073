"""The tile-subtype task: logistic regression by L-BFGS, with a search over its L2 strength."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.preprocessing import StandardScaler

from histopick._utils.arrays import Array
from histopick.datasets.splits import Partition, repeated_splits
from histopick.evaluation.task import Task
from histopick.methods.classifier import decisions, score_decisions
from histopick.schemas.datasets import Index
from histopick.schemas.settings import LogisticSettings
from histopick.scores import classification
from histopick.scores.outcome import Outcome
from histopick.scores.scorer import Metric, Predictions

METRICS: dict[str, Metric] = {"auc": classification.mean_auc} | classification.METRICS
GRADIENT_TOLERANCE = 1e-5
TYPICAL_CURVATURE = 0.05  # p(1 − p) of a tile, once the model is fairly sure of most


@dataclass(frozen=True)
class Model:
    weights: Array  # (classes, features)
    bias: Array
    strength: float

    def log_probabilities(self, features: Array) -> Array:
        return np.asarray(log_softmax(features @ self.weights.T + self.bias, axis=1))


def evaluate(task: Task, settings: LogisticSettings) -> Outcome:
    index = task.index(settings.tiles)
    return logistic_probe(task.class_tokens(settings.tiles), index, settings, task.seed)


def logistic_probe(features: Array, index: Index, settings: LogisticSettings, seed: int) -> Outcome:
    # The fit draws nothing, so a dataset that fixes all its parts needs only one.
    splits = {
        (p.train.tobytes(), p.test.tobytes()): p for p in repeated_splits(index, settings, seed)
    }
    repeats = [_predict(features, parts, settings) for parts in splits.values()]
    return score_decisions(repeats, METRICS, index, seed)


def _predict(features: Array, parts: Partition, settings: LogisticSettings) -> Predictions:
    scaler = StandardScaler().fit(features[parts.train])
    train, validation, test = (
        scaler.transform(features[part]) for part in (parts.train, parts.tuning, parts.test)
    )
    correct = np.arange(len(validation)), parts.labels[parts.tuning]
    best = max(
        path(train, parts.labels[parts.train], len(parts.classes), settings),
        key=lambda model: model.log_probabilities(validation)[correct].mean(),
    )
    on_validation, on_test = (np.exp(best.log_probabilities(part)) for part in (validation, test))
    return decisions(parts, on_validation, on_test, strength=best.strength)


def path(
    features: Array, labels: Array, classes: int, settings: LogisticSettings
) -> Iterator[Model]:
    """Minimise the summed cross-entropy + strength × |weights|² / 2, for each strength.

    Each fit starts from the last, and moves in coordinates in which the centred features are white.
    The minimum is the same, and takes a fraction of the iterations.
    """
    count, width = features.shape
    variances, axes = np.linalg.eigh((features.T @ features).astype(np.float64) / count)
    rows = np.arange(count)
    model = Model(np.zeros((classes, width)), np.zeros(classes), np.inf)
    for strength in sorted(set(settings.strengths), reverse=True):
        # Two classes share one vector in the usual form, and here have half of it each.
        penalty = strength / count * (2 if classes == 2 else 1)
        steps = 1 / np.sqrt(variances.clip(min=0) + (penalty + 1e-8) / TYPICAL_CURVATURE)
        basis = axes * steps

        def objective(
            flat: Array, basis: Array = basis, penalty: float = penalty
        ) -> tuple[float, Array]:
            weights, bias = flat[classes:].reshape(classes, width) @ basis.T, flat[:classes]
            errors = (features @ weights.T.astype(features.dtype)).T.astype(np.float64, order="C")
            errors += bias[:, None]
            errors -= errors.max(axis=0)
            loss = -errors[labels, rows].mean()
            totals = np.exp(errors, out=errors).sum(axis=0)
            errors /= totals
            errors[labels, rows] -= 1
            slopes = (errors.astype(features.dtype) @ features / count + penalty * weights) @ basis
            loss += np.log(totals).mean() + penalty * np.square(weights).sum() / 2
            return loss, np.concatenate([errors.mean(axis=1), slopes.ravel()])

        start = np.concatenate([model.bias, (model.weights @ axes / steps).ravel()])
        options = {"maxiter": settings.iterations, "gtol": GRADIENT_TOLERANCE}
        flat = minimize(objective, start, jac=True, method="L-BFGS-B", options=options).x
        model = Model(flat[classes:].reshape(classes, width) @ basis.T, flat[:classes], strength)
        yield model
