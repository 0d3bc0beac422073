"""The linear benchmark: a linear classifier on class tokens.

The heads share each batch and one matrix product, and their gradients are written out, because
at this size autograd and a data loader cost far more than the arithmetic.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import softmax
from sklearn.preprocessing import StandardScaler
from threadpoolctl import ThreadpoolController

from histopick._utils.arrays import Array
from histopick.datasets.splits import Partition, repeated_splits
from histopick.encoders.embedding import CPU
from histopick.evaluation.task import Task
from histopick.methods.classifier import decisions, knn_labels, score_decisions
from histopick.schemas.datasets import Index
from histopick.schemas.settings import LinearSettings
from histopick.scores import classification
from histopick.scores.outcome import Outcome
from histopick.scores.scorer import Predictions, mean_of

METRICS = classification.METRICS | {"knn_accuracy": mean_of("knn_correct")}
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
STEPS_PER_EPOCH = 100  # what a small dataset needs to converge within 50 epochs at 1e-3
MAX_BATCH = 256
_THREAD_POOLS = ThreadpoolController()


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


@dataclass(frozen=True)
class LinearHead:
    weights: Array  # (classes, features + 1); the last column is the bias
    weight_decay: float
    epochs: int
    validation_loss: float

    def probabilities(self, features: Array) -> Array:
        logits = features @ self.weights[:, :-1].T + self.weights[:, -1]
        return np.asarray(softmax(logits.astype(np.float64), axis=1))


def batch_size(samples: int) -> int:
    return min(MAX_BATCH, max(1, samples // STEPS_PER_EPOCH))


def fit_linear_head(
    train: tuple[Array, Array],
    validation: tuple[Array, Array],
    classes: int,
    settings: LinearSettings,
    seed: int,
) -> LinearHead:
    """Train on (features, labels), and keep the decay and epoch with the lowest validation loss."""
    features, validation_features = _with_ones(train[0]), _with_ones(validation[0])
    targets = np.eye(classes, dtype=np.float32)[train[1]]
    heads = _Heads(settings, classes, features.shape[1])
    random = np.random.default_rng(seed)
    size = batch_size(len(features))
    best: dict[float, LinearHead] = {}
    # Small products lose more by waking threads than they gain from them.
    threads = None if size == MAX_BATCH else 1

    for epoch in range(1, settings.epochs + 1):
        order = random.permutation(len(features))
        with _THREAD_POOLS.limit(limits=threads, user_api="blas"):
            for start in range(0, len(order), size):
                batch = order[start : start + size]
                heads.step(features.take(batch, axis=0), targets.take(batch, axis=0))
        losses = heads.losses(validation_features, validation[1])
        for decay, weights, loss in zip(heads.decays, heads.weights, losses, strict=True):
            if decay not in best or loss < best[decay].validation_loss:
                best[decay] = LinearHead(weights.copy(), decay, epoch, float(loss))
        heads.keep([epoch - best[decay].epochs < settings.patience for decay in heads.decays])
        if not heads.decays:
            break
    return min(best.values(), key=lambda head: head.validation_loss)


class _Heads:
    """The heads that are still training, with their Adam state: each (heads, classes, inputs)."""

    def __init__(self, settings: LinearSettings, classes: int, inputs: int) -> None:
        self.decays = list(dict.fromkeys(settings.weight_decays))
        self.rate = settings.learning_rate
        self.steps = 0
        self.weights, self.first, self.second = np.zeros(
            (3, len(self.decays), classes, inputs), np.float32
        )
        self.keep([True] * len(self.decays))

    def keep(self, mask: list[bool]) -> None:
        self.decays = [decay for decay, kept in zip(self.decays, mask, strict=True) if kept]
        self.weights, self.first, self.second = (
            state[mask] for state in (self.weights, self.first, self.second)
        )
        self.decay_column = np.array(self.decays, np.float32).reshape(-1, 1, 1)
        self.gradient, self.scratch = np.empty((2, *self.weights.shape), np.float32)

    def logits(self, features: Array) -> Array:
        """Return (heads, classes, samples), less each sample's largest, so that exp cannot
        overflow.
        """
        flat: Array = (features @ self.weights.reshape(-1, features.shape[1]).T).T.copy()
        logits = flat.reshape(*self.weights.shape[:2], -1)
        logits -= logits.max(axis=1, keepdims=True)
        return logits

    def losses(self, features: Array, labels: Array) -> Array:
        logits = self.logits(features)
        correct = logits[:, labels, np.arange(len(labels))]
        totals = np.exp(logits, out=logits).sum(axis=1)
        return np.asarray((np.log(totals) - correct).mean(axis=1, dtype=np.float64))

    def step(self, features: Array, targets: Array) -> None:
        errors = self.logits(features)
        np.exp(errors, out=errors)
        errors /= errors.sum(axis=1, keepdims=True)
        errors -= targets.T
        errors /= len(features)

        gradient, scratch = self.gradient, self.scratch
        flat_gradient = gradient.reshape(-1, features.shape[1])
        np.matmul(errors.reshape(-1, len(features)), features, out=flat_gradient)
        gradient += np.multiply(self.weights, self.decay_column, out=scratch)

        # The moments are kept without their (1 - beta) factors, which go into the scalars below.
        self.steps += 1
        self.first *= BETA1
        self.first += gradient
        self.second *= BETA2
        self.second += np.square(gradient, out=gradient)
        first_scale = (1 - BETA1) / (1 - BETA1**self.steps)
        second_scale = math.sqrt((1 - BETA2) / (1 - BETA2**self.steps))
        np.sqrt(self.second, out=scratch)
        scratch += EPSILON / second_scale
        np.divide(self.first, scratch, out=scratch)
        scratch *= self.rate * first_scale / second_scale
        self.weights -= scratch


def _with_ones(features: Array) -> Array:
    return np.hstack([features, np.ones((len(features), 1))], dtype=np.float32)
