"""Smoothing, confidence, advice and budgets."""

import re
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import histopick
from histopick.schemas.selections import TableOptions
from histopick.selection import curves
from histopick.selection.budget import Search
from histopick.selection.selecting import make_selection
from histopick.tables.reading import read_table
from tests.notices import notices
from validation import shapes
from validation.simulation import BENCHMARKS, EPOCHS, as_table, simulate

TIME = np.linspace(0, 1, 40)


def table(noise=0.002, seed=0, **columns):
    random = np.random.default_rng(seed)
    noisy = {name: values + random.normal(0, noise, len(TIME)) for name, values in columns.items()}
    return {"epoch": np.arange(1, 41), "rankme": 100 + 0 * TIME, **noisy}


def peak_at(time):
    return 0.8 - 0.3 * (TIME - time) ** 2


def test_a_collapse_is_not_smoothed_over():
    truth = np.where(TIME > 0.7, 0.3, peak_at(0.6))
    curve = curves.fit_curve(TIME, table(f1=truth)["f1"])
    np.testing.assert_allclose(curve.mean, truth, atol=0.004)
    assert curve.noise == pytest.approx(0.002, rel=0.4)


def test_smoothing_passes_over_a_spike_and_reports_measured_scores():
    columns = table(0.01, f1=peak_at(0.7))
    columns["f1"][18] = 0.825
    assert histopick.select(columns).picks["all_round"].epoch == 19
    smoothed = histopick.select(columns, smooth=True)
    pick = smoothed.picks["all_round"]
    assert pick.epoch == pytest.approx(28, abs=3)
    assert pick.scores["f1"] == columns["f1"][pick.epoch - 1]
    assert smoothed.table["f1"] == columns["f1"].tolist()


def test_confidence_falls_as_the_noise_grows():
    clear, noisy = (
        histopick.select(table(n, f1=peak_at(20 / 39))).picks["all_round"] for n in (1e-5, 0.02)
    )
    assert (clear.epoch, clear.confidence.tied, clear.confidence.chance) == (21, [21], 1)
    assert noisy.confidence.chance < 0.3
    assert len(noisy.confidence.tied) > 4
    low, high = noisy.confidence.gain["f1"]
    assert (low + high) / 2 == pytest.approx(noisy.gain["f1"])
    assert high - low == pytest.approx(2 * 1.96 * 2**0.5 * table(0.02, f1=0)["f1"].std(), rel=0.2)


def test_warnings_name_the_columns_that_a_pick_hangs_on():
    warnings = histopick.select(
        table(1e-5, a_f1=peak_at(0), b_aji=peak_at(1) - 0.2 * TIME, crc_f1=0.99)
    ).warnings
    assert any("all_round pick moves to epoch" in w and "without crc_f1" in w for w in warnings)
    assert [w.split()[0] for w in warnings if "full vote" in w] == ["crc_f1"]


@pytest.mark.parametrize(
    ("columns", "stop", "reason"),
    [
        ({"f1": peak_at(0.4)}, True, "peaked near epoch 1[5-8]"),
        ({"f1": peak_at(1.5)}, False, "classification is still improving"),
        ({"f1": peak_at(1.2) / 4, "aji": peak_at(0)}, False, "classification is still improving"),
        ({"f1": 0.8}, False, "not yet clear"),
        ({"f1": np.minimum(0.8, 0.6 + TIME)}, False, "not yet clear"),
        ({"f1": np.where(TIME > 0.6, 0.2, peak_at(1))}, True, "peaked near epoch 24"),
    ],
)
def test_advice(columns, stop, reason):
    advice = histopick.select(table(**columns)).advice
    assert advice.stop == stop
    assert re.search(reason, advice.reason)


def test_too_few_checkpoints_give_the_plain_pick_and_say_so():
    few = {name: values[::8] for name, values in table(f1=peak_at(0.2)).items()}
    selection = histopick.select(few, smooth=True)
    assert selection.picks == histopick.select(few).picks
    assert (selection.picks["all_round"].confidence, selection.advice.stop) == (None, False)
    assert "not_smoothed" in notices(selection)
    assert "no_confidence" in notices(selection)


@settings(max_examples=30)
@given(st.integers(0, 10**6), st.sampled_from([1e-9, 0.2, 1e90]), st.booleans())
def test_uneven_epochs_gaps_and_ties_give_no_crash(seed, scale, smooth):
    random = np.random.default_rng(seed)
    count = random.integers(2, 30)
    columns = {
        name: scale * random.integers(random.integers(1, 6), size=count)
        for name in ("rankme", "a", "b")
    }
    columns = {
        name: np.where((random.random(count) < 0.1) & (np.arange(count) > 0), np.nan, c)
        for name, c in columns.items()
    }
    columns["epoch"] = np.cumsum(random.choice([1, 7, 10**6], count))
    selection = histopick.select(columns, smooth, classification="a", segmentation="b")
    best = selection.recommended
    assert best.epoch in best.tied
    assert best.interval[0] <= best.gain <= best.interval[1]
    for pick in selection.picks.values():
        if sure := pick.confidence:
            assert sure.tied == best.tied
            assert 0 <= sure.chance <= 1
            assert np.isfinite([*sure.gain.values()]).all()


@pytest.mark.parametrize("budget", [1, 3, 10, 99])
def test_a_budget_is_spent_exactly_and_near_the_peak(budget):
    run, measured = simulate(0), []
    columns = run.table | {name: np.full(56, np.nan) for name in BENCHMARKS}
    while epochs := histopick.suggest(columns, budget=budget):
        measured += epochs
        columns |= {
            name: np.where(np.isin(EPOCHS, measured), run.table[name], np.nan)
            for name in BENCHMARKS
        }
    assert len(measured) == len(set(measured)) == min(budget, 56)
    assert EPOCHS[-1] in measured
    assert (pick := histopick.select(columns).picks["all_round"].epoch) in measured
    assert budget != 10 or run.regret(pick) < 0.003


@pytest.mark.parametrize("shape", ["falls", "narrow peak at 8", "peak at 17", "collapse at 70"])
def test_auto_finds_early_peaks_and_collapses_with_few_checkpoints(shape):
    regrets, counts = [], []
    for seed in range(5):
        (whole, truth), measured = shapes.simulate(shape, seed), []
        columns = whole | {name: [None] * 100 for name in [*whole][1:]}
        while epochs := histopick.suggest(columns, budget="auto"):
            measured += epochs
            is_known = np.isin(shapes.EPOCHS, measured)
            columns |= {name: np.where(is_known, whole[name], np.nan) for name in [*whole][1:]}
        regrets.append(truth.max() - truth[histopick.select(columns).recommended.epoch - 1])
        counts.append(len(measured))
    assert np.mean(regrets) < 0.002
    assert np.mean(counts) <= 13


def test_a_growing_run_is_measured_ever_more_rarely():
    scores = np.full(100, np.nan)
    for count in range(1, 101):
        so_far = as_table({"epoch": np.arange(count), "crc_f1": scores[:count]})
        scores[Search(so_far, range(count)).next_round("auto", may_grow=True)] = 0.8
    assert 8 <= np.isfinite(scores).sum() <= 12
    assert np.isfinite(scores[55:]).any()


def test_a_sample_is_compared_only_with_itself():
    """Every sample scores far below the whole benchmark, which says nothing."""
    columns = {"crc_f1": [np.nan, np.nan, 0.9], "extra_small_f1": [0.5, 0.69, 0.7]}
    run = as_table({"epoch": np.arange(1, 4)} | {n: np.array(v) for n, v in columns.items()})
    assert Search(run, screens={"crc_f1": "extra_small_f1"}).behind == [1]


def test_suggest_skips_what_cannot_be_picked_and_needs_a_benchmark():
    columns = {"epoch": [1, 2, 3], "rankme": [1, 2, None], "cheap_f1": [0.1] * 3, "aji": [None] * 3}
    assert histopick.suggest(columns, budget=5) == [1, 2]
    with pytest.raises(histopick.InputError, match="no benchmark"):
        histopick.suggest({"epoch": [1], "rankme": [1]})


@pytest.mark.parametrize("noise", [0, 0.002])
def test_a_level_curve_has_not_peaked_even_with_a_spike(noise):
    tables = [
        table(noise, seed, f1=0.9 + 0.03 * (np.arange(40) == 4) * (seed % 2)) for seed in range(20)
    ]
    assert sum(histopick.select(columns).advice.stop for columns in tables) <= 2
    assert len(histopick.select(tables[1], smooth=True).picks["all_round"].confidence.tied) > 1


@pytest.mark.parametrize("rows", [5000, 30_000])
def test_a_long_tables_draws_are_not_held_at_once(rows):
    time = np.linspace(0, 1, rows)
    scores = 0.8 - (time - 0.4) ** 2 / 2 + np.random.default_rng(0).normal(0, 0.01, len(time))
    table = read_table({"epoch": range(len(time)), "rankme": time, "a_f1": scores}, TableOptions())
    tracemalloc.start()
    advice = make_selection(table).advice
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert advice.stop
    assert peak < 200 * max(rows, 15_000) * 8  # less than 200 draws of three columns
