import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import histopick
from histopick import InputError
from tests.notices import notices

CLASSIFICATION, SEGMENTATION = ["crc_f1", "bach_f1"], ["monuseg_aji", "pannuke_aji"]
RANKS = ["rankme", "lidar", "alpha_req"]


def literal_pick(rows, benchmarks, ranks):
    """The method's four steps, in exact arithmetic. Gives the winner and each candidate's sum."""
    rows = {
        e: row for e, row in rows.items() if all(row[c] is not None for c in benchmarks + ranks)
    }
    if not (rows and benchmarks):
        return None
    scaled = {}
    for column in benchmarks + ranks:
        values = {epoch: row[column] for epoch, row in rows.items()}
        if column == "alpha_req":
            values = {epoch: -abs(value - 1) for epoch, value in values.items()}
        low, high = min(values.values()), max(values.values())
        scaled[column] = {
            e: (v - low) / (high - low) if high > low else 0 for e, v in values.items()
        }
    candidates = {
        max(sorted(rows), key=lambda epoch: scaled[benchmark][epoch] + scaled[rank][epoch])
        for benchmark in benchmarks
        for rank in ranks
    }
    sums = {epoch: sum(scaled[b][epoch] for b in benchmarks) for epoch in sorted(candidates)}
    return max(sums, key=sums.get), sums


@st.composite
def tables(draw):
    """Few distinct values, so ties and constant columns are common. Epochs come in any order."""
    epochs = draw(st.lists(st.integers(0, 300), min_size=1, max_size=9, unique=True))
    columns = draw(
        st.lists(st.sampled_from(CLASSIFICATION + SEGMENTATION), min_size=1, unique=True)
    )
    columns += draw(st.lists(st.sampled_from(RANKS), min_size=1, unique=True))
    rows = {epoch: {} for epoch in epochs}
    for column in columns:
        tenths = st.integers(5, 15) if column == "alpha_req" else st.integers(0, 10)
        levels = [Fraction(n, 10) for n in draw(st.lists(tenths, min_size=1, max_size=5))]
        for epoch in epochs:
            rows[epoch][column] = draw(st.sampled_from(levels))
        for epoch in draw(st.lists(st.sampled_from(epochs), max_size=min(2, len(epochs) - 1))):
            rows[epoch][column] = None
    return rows, columns


@given(tables(), st.sampled_from([None, math.nan, math.inf, -math.inf]))
@settings(max_examples=500)
def test_picks_equal_the_literal_algorithm(drawn, gap):
    rows, columns = drawn
    table = {
        c: [gap if row[c] is None else float(row[c]) for row in rows.values()] for c in columns
    }
    table |= {"epoch": list(rows), "loss": list(range(len(rows)))}
    ranks = [column for column in columns if column in RANKS]
    kinds = {
        "all_round": CLASSIFICATION + SEGMENTATION,
        "classification": CLASSIFICATION,
        "segmentation": SEGMENTATION,
    }
    expected = {
        k: literal_pick(rows, [c for c in columns if c in v], ranks) for k, v in kinds.items()
    }
    if all(value is None for row in rows.values() for c, value in row.items() if c not in RANKS):
        with pytest.raises(InputError, match="no benchmark score"):
            histopick.select(table)
        return

    selection = histopick.select(table)
    for name, pick in selection.picks.items():
        if expected[name] is None:
            assert pick is None
            continue
        winner, sums = expected[name]
        assert pick.epoch == pick.candidates[0].epoch == winner
        assert {c.epoch: c.score for c in pick.candidates} == pytest.approx(sums)
    incomplete = sorted(epoch for epoch, row in rows.items() if None in row.values())
    assert [exclusion.epoch for exclusion in selection.excluded] == incomplete


PEAKS = {
    "epoch": [10, 20, 30, 40],
    "rankme": [100, 180, 200, 190],
    "crc_f1": [0.80, 0.88, 0.95, 0.90],
    "monuseg_aji": [0.50, 0.62, 0.52, 0.50],
}


def test_three_picks_with_their_gain_over_the_final_checkpoint():
    picks = histopick.select(PEAKS).picks
    assert {name: pick.epoch for name, pick in picks.items()} == {
        "all_round": 20,
        "classification": 30,
        "segmentation": 20,
    }
    assert picks["all_round"].gain == pytest.approx({"crc_f1": -0.02, "monuseg_aji": 0.12})
    assert [c.pairs for c in picks["all_round"].candidates] == [
        [("monuseg_aji", "rankme")],
        [("crc_f1", "rankme")],
    ]


def test_a_gap_excludes_a_checkpoint_only_from_the_picks_that_need_the_value():
    selection = histopick.select(PEAKS | {"monuseg_aji": [0.5, 0.62, None, 0.5]})
    assert selection.picks["classification"].epoch == 30
    assert [e.model_dump() for e in selection.excluded] == [
        {"epoch": 30, "reason": "no monuseg_aji", "picks": ["all_round", "segmentation"]}
    ]


def test_an_empty_column_has_no_vote_and_says_so():
    selection = histopick.select(PEAKS | {"bach_f1": [None] * 4})
    assert selection.picks["all_round"].epoch == 20
    assert "bach_f1" in notices(selection)["empty_column"]


@pytest.mark.parametrize(
    "convert",
    [
        pd.DataFrame,
        lambda table: pd.DataFrame(table).set_index("epoch"),
        lambda table: pd.DataFrame(table).set_index(["epoch", "rankme"]),
        lambda table: pd.DataFrame(table).convert_dtypes(),
        lambda table: {name: np.array(values) for name, values in table.items()},
        lambda table: {name: torch.tensor(values) for name, values in table.items()},
    ],
)
def test_tables_of_other_types(convert):
    assert histopick.select(convert(PEAKS)).picks["classification"].epoch == 30


def test_without_a_benchmark_nothing_is_chosen():
    with pytest.raises(InputError, match=r"(?s)no benchmark score.*rankme \(rank\)"):
        histopick.select({name: PEAKS[name] for name in ("epoch", "rankme")})


def test_without_a_rank_metric_only_the_papers_picks_are_lacking():
    selection = histopick.select({name: PEAKS[name] for name in ("epoch", "crc_f1")})
    assert (selection.recommended.epoch, {*selection.picks.values()}) == (30, {None})
    assert "no_picks" in notices(selection)


@pytest.mark.parametrize(("name", "flags"), [("expr_mse", {}), ("mine", {"lower": "mine"})])
def test_the_papers_pick_has_the_lowest_error(name, flags):
    table = {"epoch": [1, 2, 3], "rankme": [1, 1, 1], name: [0.9, 0.2, 0.5]}
    pick = histopick.select(table, classification=name, **flags).picks["all_round"]
    assert (pick.epoch, pick.scores[name], pick.gain) == (2, 0.2, {name: pytest.approx(0.3)})


def test_flags_override_names():
    table = {"epoch": [1, 2, 3], "Alpha": [2, 1.1, 0.2], "mine": [5, 5, 5], "crc_f1": [0, 0, 1]}
    selection = histopick.select(table, rank="alpha", segmentation=["mine"], ignore="CRC F1")
    assert selection.columns == {"Alpha": "rank", "mine": "segmentation", "crc_f1": "ignored"}
    assert selection.picks["segmentation"].epoch == 2
    with pytest.raises(InputError, match="No column is named 'mien'"):
        histopick.select(table, rank="mien")
    with pytest.raises(InputError, match="cannot be both"):
        histopick.select(table, rank="mine", ignore="mine")


def test_the_gain_is_over_the_last_scored_checkpoint_even_if_that_was_left_out():
    selection = histopick.select({"epoch": [1, 2], "rankme": [1, None], "f1": [0.8, 0.9]})
    pick = selection.picks["all_round"]
    assert (pick.epoch, pick.final_epoch, pick.gain) == (1, 2, pytest.approx({"f1": -0.1}))
    assert "no_rival" in notices(selection)
