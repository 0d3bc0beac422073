import re

import numpy as np
import pytest

import histopick
from tests.notices import notices
from validation import real_curves

TIME = np.linspace(0, 1, 21)
PEAK = 0.8 - 0.2 * (TIME - 0.4) ** 2  # best at epoch 8, and 0.072 lower by epoch 20


def select(noise=0.002, flags=(), **columns):
    random = np.random.default_rng(0)
    noisy = {name: values + random.normal(0, noise, 21) for name, values in columns.items()}
    return histopick.select({"epoch": range(21), **noisy}, **dict(flags))


def test_a_peak_gives_a_clear_gain_and_what_is_traded():
    best = select(monuseg_aji=PEAK, crc_f1=0.9 + 0.01 * TIME, bach_f1=0.7).recommended
    assert (best.verdict, best.final_epoch) == ("clear", 20)
    assert {8, best.epoch} <= {*best.tied} <= {*range(6, 12)}
    expected = {"monuseg_aji": 0.072, "crc_f1": -0.006, "bach_f1": 0}
    assert best.trades == pytest.approx(expected, abs=0.004)
    assert best.gain == pytest.approx(np.mean([*best.trades.values()]))
    assert best.interval[0] < 0.066 / 3 < best.interval[1]
    assert "monuseg_aji has got worse; crc_f1 has improved; bach_f1 has not" in best.reason


@pytest.mark.parametrize(
    ("columns", "reason"),
    [
        ({"f1": 0.6 + 0.2 * TIME}, "No earlier checkpoint is expected"),
        ({"f1": 0.8 - 0.001 * TIME, "noise": 1e-5}, "too little to matter"),
        ({"f1": PEAK, "f1_stderr": 0.2, "noise": 0}, "by no more than the noise"),
        ({"f1": 0.8, "noise": 0}, "No benchmark tells"),
        ({"f1": 0.6 + 0.1 * TIME, "aji": 0.6 - 0.12 * TIME}, "give up later training"),
    ],
)
def test_the_last_checkpoint_is_kept_without_a_case_against_it(columns, reason):
    best = select(**columns).recommended
    assert (best.epoch, best.verdict, best.gain, best.interval) == (20, "keep_final", 0, (0, 0))
    assert reason in best.reason
    assert ("leads" in best.reason) == best.reason.startswith("On the fitted curves, epoch ")


@pytest.mark.parametrize("scores", [[0.9, 0.5], [0.5, 0.9, 0.6], [0.6, 0.7, 0.9, 0.7, 0.6]])
def test_a_few_checkpoints_show_a_peak_too_high_to_be_noise(scores):
    best = histopick.select({"epoch": range(len(scores)), "f1": scores}).recommended
    assert scores[best.epoch] == 0.9


def test_a_gain_that_is_expected_but_not_shown_is_likely():
    tables = (
        {"epoch": range(21), "f1": PEAK, "f1_stderr": [e] * 21} for e in np.arange(1, 9) / 100
    )
    chosen = [histopick.select(table).recommended for table in tables]
    assert [*dict.fromkeys(best.verdict for best in chosen)] == ["clear", "likely", "keep_final"]
    assert all((best.verdict == "clear") == (best.interval[0] > 0) for best in chosen)
    assert all(best.gain < 0.072 for best in chosen)


def test_a_benchmark_that_is_all_noise_moves_the_papers_pick_but_not_the_recommendation():
    table = {"epoch": [1, 5, 9, 13, 17, 21], "rankme": [7] * 6}
    table |= {"kather_f1": [0.70, 0.752, 0.765, 0.775, 0.785, 0.801]}
    selection = histopick.select(table | {"aji": [0.455, 0.472, 0.450, 0.457, 0.448, 0.452]})
    assert (selection.picks["all_round"].epoch, selection.recommended.epoch) == (5, 21)
    assert re.fullmatch(
        "The paper's rule picks epoch 5, .* lead on aji outweighs a larger loss on kather_f1.",
        selection.recommended.versus_paper,
    )


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        (
            {"f1": PEAK, "rankme": np.where(TIME > 0.8, 200, 100)},
            "kept epoch 8 from being nominated",
        ),
        ({"f1": PEAK, "rankme": np.where(TIME > 0.8, 200, np.nan)}, "epoch 8, which has no rankme"),
        ({"f1": 0.8 - TIME / 1000, "rankme": 1, "pearson": PEAK}, "gives no vote to pearson"),
        ({"f1": 0.8, "rankme": 1}, "gives a tie to the earlier"),
        ({"f1": 0.8 + 0.01 * (TIME == 0.5), "rankme": 1}, "could be noise"),
    ],
)
def test_why_the_paper_differs(columns, cause):
    assert cause in select(0, **columns).recommended.versus_paper


def test_nothing_is_said_of_the_paper_where_it_agrees():
    assert select(0, f1=PEAK, rankme=1).recommended.versus_paper is None


@pytest.mark.parametrize(
    ("name", "flags"),
    [("expr_mse", {}), ("val_loss", {"other": "val_loss"}), ("x", {"lower": "x"})],
)
def test_an_error_is_the_mirror_of_a_score(name, flags):
    selection = select(0, flags, rankme=1, **{name: 1 - PEAK})
    assert (selection.columns[name], selection.directions[name]) == ("other", "lower")
    assert (selection.recommended.epoch, selection.picks["all_round"]) == (8, None)
    assert selection.recommended.trades[name] == pytest.approx(0.072, abs=1e-3)


def test_an_error_in_large_units_does_not_drown_the_shares():
    selection = select(0, f1=PEAK, days_mae=300 - 5 * TIME)
    assert selection.recommended.epoch in (8, 9, 10)
    assert selection.recommended.trades["days_mae"] == pytest.approx(
        -5 + selection.recommended.epoch / 4, abs=0.3
    )
    assert "days_mae by 1.49e+03" in notices(selection)["unlike_units"]


@pytest.mark.parametrize(
    ("rank", "warns"),
    [
        ({"rankme": np.where(TIME < 0.3, 200, 20)}, True),
        ({"alpha_req": np.where(TIME < 0.3, 1.2, 3)}, True),
        ({"rankme": np.where(TIME < 0.7, 200, 20)}, False),
        ({"rankme": 10 + 200 * TIME, "alpha_req": 4 - 3 * TIME}, False),
    ],
)
def test_a_collapse_at_the_recommendation_gets_a_warning(rank, warns):
    assert ("collapse" in notices(select(f1=PEAK, **rank))) == warns


@pytest.mark.parametrize("scored", [TIME == 0, TIME < 0.2])
def test_a_benchmark_that_stopped_early_does_not_hold_the_recommendation_there(scored):
    selection = select(f1=0.6 + 0.2 * TIME, aji=np.where(scored, 0.5, np.nan))
    assert (selection.recommended.epoch, [*selection.recommended.trades]) == (20, ["f1"])
    assert "aji" in notices(selection)["benchmark_left_out"]


def test_a_last_checkpoint_with_a_gap_is_not_taken_for_the_last():
    selection = select(f1=0.6 + 0.2 * TIME, aji=np.where(TIME < 1, 0.5, np.nan))
    assert (selection.recommended.epoch, selection.recommended.verdict) == (19, "keep_final")
    assert "epoch 20" in notices(selection)["last_unscored"]


@pytest.mark.parametrize("rows", [200, 3000])
def test_a_long_run_that_collapses(rows):
    time = np.linspace(0, 1, rows)
    scores = np.where(time > 0.7, 0.3, 0.6 + 0.3 * time)
    noise = np.random.default_rng(0).normal(0, 0.003, rows)
    best = histopick.select({"step": range(rows), "f1": scores + noise}).recommended
    assert scores.argmax() - rows // 100 <= best.epoch <= scores.argmax()
    assert best.gain == pytest.approx(0.51, abs=0.01)


def test_steps_are_never_called_epochs():
    table = {"step": range(21), "rankme": np.where(TIME < 0.3, 200, 20), "f1": PEAK}
    selection = histopick.select(table | {"aji": np.where(TIME < 1, PEAK[::-1], np.nan)})
    best = selection.recommended
    texts = [best.reason, best.versus_paper, selection.advice.reason, *selection.warnings]
    assert selection.axis == "step"
    assert all("step" in text for text in texts[:2])
    assert "epoch" not in " ".join(texts + selection.notes)


@pytest.mark.parametrize(
    ("run", "least"),
    [
        ("pythia/pythia-70m", 0.5),
        ("pathology/sinai-dino-vits", 0.1),
        ("vision/dino_resnet50_imagenet", -0.1),
    ],
)
def test_real_curves_judged_by_tasks_that_had_no_vote(real_data, run, least):
    assert real_curves.judged(real_data / f"curves/{run}.csv")["gain"] >= least


def select_exactly(flags=(), **columns):
    rows = len(next(iter(columns.values())))
    return histopick.select({"epoch": range(rows), **columns}, **dict(flags))


def test_the_last_checkpoint_before_an_early_collapse_is_no_spike():
    assert select_exactly(f1=[0.6, 0.85, *[0.3, 0.31] * 5]).recommended.epoch == 1


def test_a_spike_that_is_set_aside_is_named_and_stays_tied():
    selection = select(f1=0.7 + 0.05 * TIME + 0.15 * (TIME == 0.25))
    assert (selection.recommended.epoch, selection.recommended.tied[0]) == (20, 5)
    assert "epoch 5" in notices(selection)["lone_spike"]


def test_a_steep_start_and_a_saturated_score_do_not_hide_a_fall():
    best = select_exactly(acc=[0.5, 0.98, *[1] * 8, 0.95, 0.9]).recommended
    assert (best.verdict, best.gain) == ("clear", pytest.approx(0.09, abs=0.02))


def test_an_error_rate_weighs_as_its_accuracy_does():
    aji, rate = [0.5, 0.54, 0.57, 0.59, 0.62, 0.65], np.array([24, 21, 18, 16, 17, 19]) / 1000
    selection = select_exactly({"lower": "crc_error"}, aji=aji, crc_error=rate)
    assert (
        selection.recommended.epoch == select_exactly(aji=aji, acc=1 - rate).recommended.epoch == 5
    )


def test_a_tiny_error_alone_still_chooses_and_its_vote_is_pointed_out():
    selection = select(0, expr_mse=(1 - PEAK) / 1000)
    assert (selection.recommended.epoch, selection.recommended.verdict) == (8, "clear")
    assert selection.recommended.gain == pytest.approx(7.2e-5, rel=0.02)
    assert "expr_mse" in notices(selection)["guessed_error"]


@pytest.mark.parametrize("count", [3, 4, 6, 12])
def test_a_fall_from_a_perfect_score_is_not_kept(count):
    table = {"epoch": range(count), "f1": [1.0] * (count - 1) + [0.8]}
    assert histopick.select(table).recommended.epoch < count - 1
