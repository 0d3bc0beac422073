"""SimpleShot: a tile takes the class whose mean of a few examples is nearest."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from histopick.plugins import (
    Chart,
    Method,
    Outcome,
    Predictions,
    SplitSettings,
    Task,
    repeated_splits,
    score,
)

if TYPE_CHECKING:
    from histopick._utils.arrays import Array
    from histopick.datasets.splits import Partition
    from histopick.schemas.datasets import Index

SHOTS = {"f1": 16, "f1_4_shots": 4, "f1_1_shot": 1}  # the first votes


class FewShotSettings(SplitSettings):
    draws: Annotated[int, Field(ge=1, le=1000)] = 20  # of the examples, in each repeat


def evaluate(task: Task, settings: FewShotSettings) -> Outcome:
    features, index = task.class_tokens(settings.tiles), task.index(settings.tiles)
    splits = repeated_splits(index, settings, task.seed, validate=False)
    repeats = [_predict(features, parts, settings.draws) for parts in splits]
    metrics = {name: partial(_mean_f1, f"draws_of_{shots}") for name, shots in SHOTS.items()}
    outcome = score(repeats, metrics, index.groups, task.seed, sites=index.sites)
    points = [(shots, outcome.scores[name], "") for name, shots in SHOTS.items()]
    outcome.charts = [
        Chart(
            kind="lines",
            title="By the number of examples",
            x="Examples of each class",
            y="F1",
            points=points,
        )
    ]
    return outcome


def examples(parts: Partition, draws: int) -> list[list[Array]]:
    """Choose the most examples that each draw and class needs.

    Fewer shots take the first of them.
    """
    random, labels = np.random.default_rng(parts.seed), parts.labels[parts.train]
    members = [parts.train[labels == label] for label in range(len(parts.classes))]
    return [
        [random.choice(own, min(len(own), SHOTS["f1"]), replace=False) for own in members]
        for _ in range(draws)
    ]


def check(index: Index, settings: FewShotSettings, seed: int) -> list[str]:
    splits = repeated_splits(index, settings, seed, validate=False)
    warnings = list(dict.fromkeys(warning for parts in splits for warning in parts.warnings))
    least = np.min([np.bincount(parts.labels[parts.train]) for parts in splits], axis=0)
    if few := [
        f"{n} of {name}"
        for name, n in zip(splits[0].classes, least, strict=True)
        if n < SHOTS["f1"]
    ]:
        warnings.append(
            f"it has fewer training examples than shots ({', '.join(few[:10])}), so all of those "
            "are "
            f"used. It needs {SHOTS['f1']} of each class beside its test split."
        )
    return warnings


def _predict(features: Array, parts: Partition, draws: int) -> Predictions:
    points = features - features[parts.train].mean(axis=0)
    points /= np.linalg.norm(points, axis=1, keepdims=True).clip(min=1e-12)
    test, values = points[parts.test], {"labels": parts.labels[parts.test]}
    drawn, decisions = examples(parts, draws), {}
    for shots in SHOTS.values():
        means = np.array([[points[own[:shots]].mean(axis=0) for own in draw] for draw in drawn])
        nearest = [(test @ m.T - np.square(m).sum(axis=1) / 2).argmax(axis=1) for m in means]
        decisions[f"draws_of_{shots}"] = decided = np.array(nearest, np.int32).T
        values[f"right_with_{shots}"] = (decided == values["labels"][:, None]).mean(axis=1)
    return Predictions(parts.test, values | decisions, {"classes": parts.classes})


def _mean_f1(key: str, values: Mapping[str, Array]) -> Callable[[Array], float]:
    """Return each draw's F1, with the classes weighted by size as in the linear benchmark."""
    labels, decided = values["labels"], values[key]
    draws, classes = decided.shape[1], max(labels.max(), decided.max()) + 1
    cells = (decided + classes * np.arange(draws)).ravel()
    is_right = (decided == labels[:, None]).ravel()

    def f1(counts: Array) -> float:
        true, each = np.bincount(labels, counts, classes), counts.repeat(draws)
        called, both = (
            np.bincount(cells, w, draws * classes).reshape(draws, -1)
            for w in (each, each * is_right)
        )
        scores = (2 * both / np.maximum(true + called, 1)).mean(axis=0)
        return float(scores @ true / true.sum()) if true.any() else np.nan

    return f1


few_shot = Method(
    "classification",
    evaluate,
    "f1",
    extras=tuple(SHOTS)[1:],
    by_site=True,
    settings=FewShotSettings,
    quick={"tiles": 5_000},
    check=check,
    splits=partial(repeated_splits, validate=False),
)
