"""Several splits and head seeds, and the one scorer."""

import numpy as np
import pytest
from sklearn.metrics import f1_score

from histopick.methods.linear import linear_probe
from histopick.schemas.datasets import Index
from histopick.schemas.settings import LinearSettings
from histopick.scores.scorer import Predictions, mean_of, score
from tests.torch.test_linear import blobs

FEATURES, LABELS = blobs(300, 3)


def probe(repeats, seed=0, **columns):
    index = Index(paths=[""] * 300, labels=LABELS.astype(str).tolist(), **columns)
    return linear_probe(FEATURES, index, LinearSettings(epochs=3, repeats=repeats), seed)


def by_repeat(outcome, key):
    numbers = outcome.samples["repeat"]
    return [outcome.samples[key][numbers == n] for n in np.unique(numbers)]


def test_a_score_is_the_mean_of_its_repeats_and_the_first_is_the_single_split():
    outcome = probe(4)
    pairs = zip(by_repeat(outcome, "labels"), by_repeat(outcome, "decided"), strict=True)
    expected = [f1_score(*pair, average="weighted") for pair in pairs]
    assert outcome.repeated == pytest.approx(expected)
    assert outcome.scores["f1"] == pytest.approx(np.mean(expected))
    assert len({tuple(items) for items in by_repeat(outcome, "items")}) == 4
    assert probe(None).scores["f1"] == pytest.approx(expected[0])


def test_neighbouring_seeds_share_no_split():
    splits = [tuple(items) for seed in (0, 1) for items in by_repeat(probe(3, seed), "items")]
    assert len({*splits}) == 6


def test_an_official_split_is_kept_and_the_heads_still_differ():
    outcome = probe(3, splits=["train"] * 150 + ["val"] * 50 + ["test"] * 100)
    assert all(items.tolist() == [*range(200, 300)] for items in by_repeat(outcome, "items"))
    first, second, _ = by_repeat(outcome, "probabilities")
    assert np.abs(first - second).max() > 1e-5


def test_an_item_that_every_repeat_tests_is_not_counted_as_many():
    values = np.random.default_rng(0).normal(size=400)
    repeats = [Predictions(np.arange(400), {"x": values})] * 5
    resampled = score(repeats, {"x": mean_of("x")}, None, 0).resampled
    assert np.std(resampled) == pytest.approx(values.std() / 400**0.5, rel=0.15)
