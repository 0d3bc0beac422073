"""From what a benchmark's heads predict for each test item, to its scores and their noise."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from histopick._utils.arrays import Array
from histopick.scores.outcome import BY_SITE, SITE_ITEMS, Outcome

RESAMPLES = 200
FEW_GROUPS = 10
PerItem = Mapping[str, Array]  # labels, predictions and the like, with a row for each test item
# Takes how often each item counts, so that one function gives a score and its resamples.
Weighted = Callable[[Array], float]
Metric = Callable[[PerItem], Weighted]


def resamples(items: Array, groups: Sequence[str] | None, seed: int) -> Iterator[Array]:
    """Yield how often each resample takes each of `items`, which are positions in `groups`."""
    random = np.random.default_rng(seed)
    _, unit = np.unique(items if groups is None else np.array(groups)[items], return_inverse=True)
    _, item = np.unique(items, return_inverse=True)
    units = unit.max() + 1
    for _ in range(RESAMPLES):
        counts = random.multinomial(units, np.full(units, 1 / units))[unit]
        if units < min(FEW_GROUPS, item.max() + 1):  # alone, so few would show too little spread
            counts = counts * random.poisson(1, item.max() + 1)[item]
        yield counts


@dataclass(frozen=True)
class Predictions:
    """Of one repeat: one split, and one seed for the head. Each value has a row for each item."""

    items: Array  # the test items' positions in the dataset
    values: dict[str, Array]
    details: dict[str, Any] = field(default_factory=dict)  # what the fit chose


def score(
    repeats: Sequence[Predictions],
    metrics: Mapping[str, Metric],
    groups: Sequence[str] | None,
    seed: int,
    *,
    pooled: bool = False,
    sites: Sequence[str] | None = None,
) -> Outcome:
    """Return each metric's mean over the repeats or, if `pooled`, its value on all their
    predictions.

    The first metric is the one that votes. It is also given for each repeat, and for each
    resample of the test items; an item that several repeats test is drawn once for them all.

    `groups` are those of the dataset's index, which are resampled whole, and `seed` is the task's.
    With the index's `sites`, the first metric is also given for each site.

    >>> from histopick.plugins import Predictions, mean_of, score
    >>> repeats = [Predictions(np.arange(4), {"correct": np.array([1, 1, 1, 0])})]
    >>> score(repeats, metrics={"accuracy": mean_of("correct")}, groups=None, seed=0).scores
    {'accuracy': 0.75}
    """
    samples = {key: np.concatenate([r.values[key] for r in repeats]) for key in repeats[0].values}
    items = np.concatenate([repeat.items for repeat in repeats])
    number = np.repeat(np.arange(len(repeats)), [len(repeat.items) for repeat in repeats])
    each_repeat = [np.flatnonzero(number == n) for n in range(len(repeats))]

    def mean_over(parts: list[Array], metric: Metric) -> Weighted:
        scorers = [metric({key: value[rows] for key, value in samples.items()}) for rows in parts]
        return lambda counts: weighted_mean(
            np.array([scorer(counts[rows]) for scorer, rows in zip(scorers, parts, strict=True)]),
            np.ones(len(parts)),
        )

    parts, once = [np.arange(len(items))] if pooled else each_repeat, np.ones(len(items))
    main = next(iter(metrics.values()))
    scores = {name: mean_over(parts, metric)(once) for name, metric in metrics.items()}
    details = dict(repeats[0].details)
    if sites:
        at, by_site = np.array(sites)[items], {}
        for site in sorted({*sites} - {""}):
            own = [rows for part in parts if len(rows := part[at[part] == site])]
            value = mean_over(own, main)(once) if own else math.nan
            by_site[site] = value if math.isfinite(value) else None
        details[BY_SITE] = by_site
        details[SITE_ITEMS] = {site: len({*items[at == site]}) for site in by_site}
    return Outcome(
        scores=scores,
        details=details,
        samples={"items": items, "repeat": number, **samples},
        resampled=list(map(mean_over(parts, main), resamples(items, groups, seed))),
        main=next(iter(metrics)),
        repeated=[mean_over([rows], main)(once) for rows in each_repeat],
    )


def mean_of(key: str) -> Metric:
    """Return the metric that is the mean of a value that each item has by itself.

    >>> metric = histopick.plugins.mean_of(key="error")
    >>> metric({"error": np.array([1.0, 3.0])})(np.ones(2))  # each item counts once
    2.0
    """
    return lambda values: lambda counts: weighted_mean(values[key], counts)


def weighted_mean(values: Array, counts: Array) -> float:
    """Average the values that are not NaN."""
    total = counts[~np.isnan(values)].sum()
    return float(np.nansum(values * counts) / total) if total else math.nan
