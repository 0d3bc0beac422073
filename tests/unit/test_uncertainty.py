"""The curve model against a literal version, and its intervals against known truths."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn.datasets import load_digits

import histopick
from histopick.selection import curves
from histopick.selection.noise import KnownNoise
from histopick.selection.selecting import make_selection
from histopick.tables.companions import noise_columns
from histopick.tables.table import ScoreTable, Stated, make_columns
from validation import drifting_features, simulation
from validation.simulation import EPOCHS, against_the_truth, as_table, simulate


@pytest.mark.parametrize("known", [0, 0.02])
def test_regression_equals_a_literal_average_of_gaussian_processes(known):
    random, time = np.random.default_rng(0), np.linspace(0, 1, 9)
    values = 0.8 - (time - 0.4) ** 2 / 3 + random.normal(0, 0.02, 9) - 0.3 * (time > 0.8)
    piece, shared = (time > 0.8).astype(int), random.normal(0, known / 5, (9, 25))
    points = curves.Points(time, values, piece, np.ones(9), shared @ shared.T, known, 0.004, 0.02)
    fit = curves.regress(points)

    usual, span = 0.3 * known or 0.005 * np.median(values), np.ptp(values)
    levels = 30.0 * (piece[:, None] == piece)  # as good as flat
    models = []
    for shape in curves._shapes(time, piece):
        for amplitude in np.geomspace(max(usual, known) / 30, 30 * span, 25):
            for scatter in np.geomspace(0.004, span, 10 if known else 48):
                prior = levels + amplitude**2 * shape
                total = prior + points.covariance + scatter**2 * np.eye(9)
                weight = multivariate_normal(cov=total).pdf(values - 0.7)
                weight *= min((scatter / usual) ** 8, usual / scatter)
                weight *= min(1, 0.02 / scatter) ** 4
                gain = prior @ np.linalg.inv(total)
                models.append((weight, 0.7 + gain @ (values - 0.7), prior - gain @ prior))
    weights, means, covariances = map(np.array, zip(*models, strict=True))
    mean = np.average(means, axis=0, weights=weights)
    covariance = np.average(covariances, axis=0, weights=weights)
    covariance += np.cov(means.T, aweights=weights, ddof=0)
    np.testing.assert_allclose(fit.mean, mean, atol=5e-5)
    np.testing.assert_allclose(fit.covariance, covariance, atol=0.01 * covariance.max())


def test_benchmarks_that_move_together_are_believed_on_a_short_run():
    falling = np.array([0.9008, 0.8988, 0.8946, 0.8926, 0.8918, 0.8922])
    table = {"epoch": range(1, 7), "a_f1": falling}
    assert histopick.select(table).recommended.verdict == "keep_final"
    assert histopick.select(table | {"b_f1": falling + [0.03, 0.031] * 3}).recommended.epoch <= 2


def share(rows, key):
    return np.mean([row[key] for row in rows])


def test_intervals_and_ties_hold_the_truth_about_as_often_as_they_claim():
    runs = [simulate(seed) for seed in range(20_000, 20_200) if seed % 6 < 3]  # those that peak
    rows = [
        against_the_truth(
            make_selection(as_table(r.table), assess=False).recommended, EPOCHS, r.quality
        )
        for r in runs
    ]
    assert 0.8 <= share(rows, "interval") <= 0.97
    assert share(rows, "tied") >= 0.85
    assert share(rows, "ties") < 14  # of 56
    assert share(rows, "gain") == pytest.approx(share(rows, "true gain"), rel=0.06)


@pytest.mark.parametrize(("tasks", "checkpoints"), [(1, 6), (3, 20)])
def test_noise_alone_gives_no_gain(tasks, checkpoints):
    tables = (as_table(simulation.flat(seed, tasks, checkpoints, 0.01)) for seed in range(150))
    chosen = [make_selection(table).recommended for table in tables]
    assert np.mean([best.verdict == "clear" for best in chosen]) <= 0.05
    assert np.mean([best.gain for best in chosen]) < 0.01 / 4


def test_computed_scores_have_the_noise_that_fresh_samples_show(monkeypatch):
    """On real features: scikit-learn's digits. The run is flat, so every difference is noise."""
    monkeypatch.setattr(drifting_features, "SAMPLE", 400)
    pixels, labels = load_digits(return_X_y=True)
    digits = drifting_features.Population(pixels, labels.astype(str))
    tables = [digits.measured(np.full(12, 0.4), seed) for seed in range(8)]
    columns = [table.columns["probe_f1"] for table in tables]
    seen = np.mean([column.values.var(ddof=1) for column in columns]) ** 0.5
    claimed = np.mean([KnownNoise.of(column).typical ** 2 for column in columns]) ** 0.5
    assert 0.85 * seen < claimed < 1.6 * seen
    assert sum(make_selection(table).recommended.verdict == "clear" for table in tables) <= 1


SCORES = np.array([0.70, 0.74, 0.70])


def selection_with(resampled=None, repeated=None, stderr=None):
    values = {"f1": SCORES, "rankme": np.ones(3)}
    values |= (
        noise_columns("f1", SCORES, resampled, repeated)
        if stderr is None
        else {"f1_stderr": stderr}
    )
    return make_selection(ScoreTable([1, 2, 3], make_columns(values, Stated())))


def test_a_test_set_that_is_easier_for_all_alike_leaves_no_doubt():
    random = np.random.default_rng(0)
    alike = SCORES + random.normal(0, 0.05, (200, 1)) + random.normal(0, 0.001, (200, 3))
    selection = selection_with(resampled=alike)
    assert (selection.recommended.verdict, selection.recommended.tied) == ("clear", [2])
    assert selection.picks["all_round"].confidence.chance > 0.85


@pytest.mark.parametrize(
    ("source", "deviation"), [("resampled", 0.05), ("repeated", 0.05 * 200**0.5), ("stderr", 0.05)]
)
def test_each_source_of_noise_reaches_the_recommendation_and_the_papers_picks(source, deviation):
    drawn = SCORES + np.random.default_rng(0).normal(0, deviation, (200, 3))
    noise = {source: np.full(3, deviation) if source == "stderr" else drawn}
    selection = selection_with(**{"resampled": np.tile(SCORES, (200, 1))} | noise)
    assert (selection.recommended.verdict, selection.recommended.tied) == ("keep_final", [1, 2, 3])
    sure = selection.picks["all_round"].confidence
    assert (sure.chance < 0.6, sure.tied) == (True, [1, 2, 3])
    assert np.ptp(sure.gain["f1"]) == pytest.approx(2 * 1.96 * 2**0.5 * 0.05, rel=0.2)


def test_a_score_that_is_flat_by_chance_is_not_taken_for_exact():
    """Like a small test set on which most checkpoints give one answer to every item."""
    scores = np.where(np.isin(np.arange(16), [3, 4, 9]), 0.39, 0.365)
    best = histopick.select({"step": range(16), "wsc_acc": scores}).recommended
    assert best.verdict != "clear"
    assert len(best.tied) > 3
