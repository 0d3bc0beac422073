"""The recommendation depends on the scores, and not on how they are given."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import histopick
from histopick.schemas.selections import TableOptions
from histopick.selection.selecting import make_selection
from histopick.tables.companions import noise_columns
from histopick.tables.reading import read_tables
from histopick.tables.table import ScoreTable, Stated, make_columns
from histopick.tables.writing import to_csv

seeds, quick = st.integers(0, 10**6), settings(max_examples=25)


def curve(random, count, noise):
    time = np.linspace(0, 1, count)
    peak = 0.7 - random.uniform(0, 0.2) * (time - random.uniform(0.1, 0.9)) ** 2
    return peak + random.normal(0, noise, count)


def table_of(seed, names=("a_f1", "b_aji")):
    random = np.random.default_rng(seed)
    count, noise = random.integers(3, 14), random.choice([0.003, 0.01, 0.05])
    table = {"epoch": np.arange(1, count + 1)} | {n: curve(random, count, noise) for n in names}
    return table | ({f"{names[0]}_stderr": np.full(count, noise)} if seed % 2 else {})


def assert_same_answer(first, second, unit=1):
    a, b = first.recommended, second.recommended
    assert (a.run, a.epoch, a.verdict, a.tied) == (b.run, b.epoch, b.verdict, b.tied)
    assert np.multiply(a.interval, unit) == pytest.approx(b.interval, rel=1e-4, abs=1e-9)


@given(seeds)
@quick
def test_computed_scores_give_one_answer_from_their_exported_table(tmp_path_factory, seed):
    random, table = np.random.default_rng(seed), table_of(2 * seed)
    epochs, values = table.pop("epoch").tolist(), dict(table)
    for name, scores in table.items():
        drift = random.normal(0, 0.01, (50, len(scores))).cumsum(axis=1)
        repeats = scores + random.normal(0, 0.02, (5, len(scores)))
        values |= noise_columns(name, scores, scores + drift, repeats)
    run = ScoreTable(epochs, make_columns(values, Stated()))
    (file := tmp_path_factory.mktemp("table") / "run.csv").write_text(to_csv(run))
    assert_same_answer(make_selection(run), histopick.select(file))
    retyped = (
        histopick.select(file).to_dataframe().rename(columns=lambda n: n.replace("_", " ").title())
    )
    assert_same_answer(make_selection(run), histopick.select(retyped))


@given(seeds, st.sampled_from(["seed", "fold"]))
@quick
def test_seeds_and_folds_give_one_verdict_from_their_exported_tables(tmp_path_factory, seed, kind):
    random, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("tables")
    rows = [
        (run, replicate, epoch, score + offset)
        for run in "ab"
        for replicate, offset in enumerate(random.normal(0, 0.02, 3))
        for epoch, score in enumerate(curve(random, 9, 0.003))
    ]
    table = dict(zip(("run", kind, "epoch", "crc_f1"), zip(*rows, strict=True), strict=True))
    for run, own in read_tables(table, TableOptions()).items():
        (folder / f"{run}.csv").write_text(to_csv(own))
    assert_same_answer(histopick.select(table), histopick.select(sorted(folder.iterdir())))


@given(seeds, st.sampled_from(["copy_f1", "rounded_dice", "again_acc", "gapped_f1"]), st.booleans())
@quick
def test_a_copy_of_a_column_changes_nothing(seed, name, comes_first):
    table = table_of(seed)
    scores = table["a_f1"]
    forms = {"again_acc": 100 * scores, "rounded_dice": scores.round(2)}
    copy = {name: (forms | {"gapped_f1": np.append(scores[:-1], np.nan)}).get(name, scores)}
    with_copy = copy | table if comes_first else table | copy
    assert_same_answer(histopick.select(table), histopick.select(with_copy))


def test_two_scores_of_one_dataset_share_a_vote():
    falls, rises = [0.8, 0.75, 0.7, 0.65], [0.5, 0.57, 0.64, 0.71]
    table = {"epoch": range(4), "other_f1": rises, "crc_linear_f1": falls}
    twice = histopick.select(table | {"crc_knn_acc": np.subtract(falls, 0.1)})
    assert twice.recommended.epoch == histopick.select(table).recommended.epoch == 3


@given(seeds, st.sampled_from([1e-4, 0.05, 12, 365, 1e6]), st.booleans())
@quick
def test_the_unit_of_an_error_changes_nothing(seed, unit, is_alone):
    table = table_of(seed, ["age_mae", "b_f1"][: 1 if is_alone else 2])
    table["age_mae"] = 1 - table["age_mae"]
    scaled = {name: column * unit for name, column in table.items() if name.startswith("age")}
    first, second = histopick.select(table), histopick.select(table | scaled)
    assert_same_answer(first, second, unit if is_alone else 1)


@given(seeds)
@settings(max_examples=60)
def test_ties_are_those_that_cannot_be_told_from_the_recommended_one(seed):
    table = table_of(seed, ["a_f1"])
    selection = histopick.select(table | {"rankme": np.cos(table["epoch"]) + 2})
    best, scores = selection.recommended, table["a_f1"]
    is_tied = np.isin(table["epoch"], best.tied)
    assert is_tied[scores >= scores[best.epoch - 1]].all()
    assert is_tied[-1] == (best.verdict != "clear") or scores[-1] >= scores[best.epoch - 1]
    assert scores[~is_tied].max(initial=0) < scores[is_tied].min() + 0.1
    sure = (pick.confidence for pick in selection.picks.values() if pick and pick.confidence)
    assert all(confidence.tied == best.tied for confidence in sure)


@pytest.mark.parametrize("stderr", [0.02, 0.04, 0.06, 0.08, 0.1, 0.15])
def test_a_poor_first_checkpoint_is_not_tied_ahead_of_a_better_second(stderr):
    scores = [0.51, 0.66, 0.68, 0.69, 0.70, 0.70]
    table = {"epoch": range(6), "a_f1": scores, "a_f1_stderr": [stderr] * 6}
    tied = histopick.select(table).recommended.tied
    assert tied == [*range(tied[0], 6)]
