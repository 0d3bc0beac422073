"""The linear protocol of kaiko-ai/eva, with the heads of all seeds trained at once."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from histopick._utils.arrays import Array
from histopick.datasets.splits import Partition, repeated_splits
from histopick.evaluation.task import Task
from histopick.methods.classifier import score_decisions
from histopick.schemas.settings import EvaSettings
from histopick.scores.classification import balanced_accuracy
from histopick.scores.outcome import Outcome
from histopick.scores.scorer import Predictions, score

PATIENT_STEPS = 2500  # each of eva's patiences is the epochs that make so many
METRICS = {"balanced_accuracy": balanced_accuracy}


def evaluate(task: Task, settings: EvaSettings) -> Outcome:
    """Score the validation split, which also chooses the head. A test split never votes."""
    features, index = task.class_tokens(settings.tiles), task.index(settings.tiles)
    points = F.pad(torch.tensor(features, device=task.device), (0, 1), value=1)  # for the bias
    splits = repeated_splits(index, settings, task.seed, validate=False)
    voting, tested = [], []
    for _, group in groupby(splits, lambda parts: (parts.train.tobytes(), parts.test.tobytes())):
        alike = [*group]
        for parts, head in zip(alike, fit_heads(points, alike, settings), strict=True):
            voting.append(_predictions(points, head, parts, _validation(parts)))
            if len(parts.validation):
                tested.append(_predictions(points, head, parts, parts.test))
        task.advance(0)
    outcome = score_decisions(voting, METRICS, index.model_copy(update={"sites": None}), task.seed)
    if tested:
        on_test = score(tested, METRICS, index.groups, task.seed).scores["balanced_accuracy"]
        outcome.scores["test_balanced_accuracy"] = on_test
    return outcome


def fit_heads(points: Tensor, alike: Sequence[Partition], settings: EvaSettings) -> Tensor:
    """Return (seeds, inputs, logits) heads for one split, each as it was at its best epoch."""
    parts, device = alike[0], points.device
    classes, labels = len(parts.classes), torch.tensor(parts.labels, device=device)
    targets = F.one_hot(labels, classes).float()[:, int(classes == 2) :]  # two have one logit
    generators = [torch.Generator().manual_seed(each.seed) for each in alike]
    bound = (points.shape[1] - 1) ** -0.5  # as torch.nn.Linear begins
    shape = points.shape[1], targets.shape[1]
    heads = torch.stack(
        [torch.empty(shape).uniform_(-bound, bound, generator=g) for g in generators]
    )
    heads = heads.to(device)
    optimizer = torch.optim.AdamW([heads], settings.learning_rate, fused=True)

    validation, truth = points[_validation(parts)], labels[_validation(parts)]
    sizes = truth.bincount(minlength=classes)
    shares = 1 / (sizes[truth] * (sizes > 0).sum()).double()  # of the balanced accuracy
    steps = math.ceil(len(parts.train) / settings.batch)
    patience = settings.patience or math.ceil(PATIENT_STEPS / steps)
    kept, best = heads.clone(), torch.full((len(heads),), -1.0, dtype=torch.float64, device=device)
    best_epochs = torch.zeros(len(heads), dtype=torch.long, device=device)
    for epoch in range(max(1, settings.steps // steps)):
        for rows in _batches(parts.train, settings.batch, generators, device):
            batch = F.embedding(rows, points)
            errors = (_activated(batch @ heads) - targets[rows]) / rows.shape[1]
            heads.grad = batch.mT @ errors
            optimizer.step()
        scores = (_decided(validation @ heads) == truth).double() @ shares
        is_better = (scores > best + 1e-9) & (epoch - best_epochs <= patience)
        kept[is_better], best[is_better] = heads[is_better], scores[is_better]
        best_epochs[is_better] = epoch
        if epoch - best_epochs.max() >= patience:
            break
    return kept


def _validation(parts: Partition) -> Array:
    return parts.validation if len(parts.validation) else parts.test


def _batches(
    train: Array, size: int, generators: list[torch.Generator], device: torch.device
) -> Iterator[Tensor]:
    """Yield an epoch's (seeds, size) rows, which each seed shuffles in its own way."""
    orders = torch.stack([torch.randperm(len(train), generator=each) for each in generators])
    yield from torch.as_tensor(train)[orders].to(device).split(size, dim=1)


def _activated(logits: Tensor) -> Tensor:
    return logits.sigmoid() if logits.shape[-1] == 1 else logits.softmax(dim=-1)


def _decided(logits: Tensor) -> Tensor:
    return (logits[..., 0] > 0).long() if logits.shape[-1] == 1 else logits.argmax(dim=-1)


def _predictions(points: Tensor, head: Tensor, parts: Partition, rows: Array) -> Predictions:
    chances = _activated(logits := points[rows] @ head).cpu().numpy()
    values = {
        "labels": parts.labels[rows],
        "decided": _decided(logits).cpu().numpy(),
        "probabilities": np.hstack([1 - chances, chances]) if chances.shape[1] == 1 else chances,
    }
    return Predictions(rows, values, {"classes": parts.classes})
