"""A plug-in with a benchmark and a rank metric. In both, lower is better."""

import numpy as np

from histopick.plugins import (
    Method,
    Outcome,
    Predictions,
    SampleSettings,
    SplitSettings,
    Task,
    mean_of,
    repeated_splits,
    score,
)


class CentroidSettings(SplitSettings):
    cosine: bool = True  # set under [centroid] in a config file


def centroid_error(task: Task, settings: CentroidSettings) -> Outcome:
    """How often a test tile lies nearest to the mean of another class."""
    features, index = task.class_tokens(settings.tiles), task.index(settings.tiles)
    features = unit_length(features) if settings.cosine else features
    repeats = []
    for parts in repeated_splits(index, settings, task.seed, validate=False):
        train, labels = features[parts.train], parts.labels[parts.train]
        centroids = np.array([train[labels == c].mean(axis=0) for c in range(len(parts.classes))])
        distances = (centroids**2).sum(axis=1) - 2 * features[parts.test] @ centroids.T
        is_wrong = distances.argmin(axis=1) != parts.labels[parts.test]
        repeats.append(Predictions(parts.test, {"wrong": is_wrong}))
    return score(repeats, {"error": mean_of("wrong")}, index.groups, task.seed)


def mean_similarity(task: Task, settings: SampleSettings) -> Outcome:
    """The mean cosine between tiles, which nears 1 as an encoder collapses."""
    centre = unit_length(task.class_tokens(settings.tiles)).mean(axis=0)
    return Outcome({"crowding": centre @ centre})


def unit_length(features: np.ndarray) -> np.ndarray:
    return features / np.linalg.norm(features, axis=1, keepdims=True)


centroid = Method(
    "classification",
    centroid_error,
    "error",
    direction="lower",
    settings=CentroidSettings,
    quick={"tiles": 2_000},
)
crowding = Method("rank", mean_similarity, "crowding", direction="lower", quick={"tiles": 2_000})
