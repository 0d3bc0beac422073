"""Choosing among runs, from tables."""

import os
import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas
import pytest
from scipy import stats

import histopick
from histopick import InputError
from histopick._utils.markup import latex_table
from histopick.selection.comparing import compare
from tests.notices import notices
from validation.simulation import as_table
from validation.verdicts import winner

LEVELS = {"lr_1": 0.70, "lr - 2": 0.80, "lr3": 0.69}


@pytest.fixture
def rows():
    random, epochs = np.random.default_rng(0), np.arange(1, 11)
    frames = [
        pandas.DataFrame(
            {
                "run": run,
                "epoch": epochs,
                "crc_f1": level - (epochs - 6) ** 2 / 200 + random.normal(0, 0.002, 10),
            }
        )
        for run, level in LEVELS.items()
    ]
    return pandas.concat(frames, ignore_index=True).round(5)


def test_rows_columns_files_and_mappings_give_one_verdict(rows, tmp_path):
    expected = histopick.select(rows)
    best = expected.recommended
    assert (best.run, best.epoch, best.verdict) == ("lr - 2", 6, "clear")
    assert best.interval[0] < 0.1 < best.interval[1] < 0.11
    assert [(s.run, s.epoch) for s in expected.runs] == [("lr - 2", 6), ("lr_1", 6), ("lr3", 6)]
    assert str(expected).startswith(
        "Use epoch 6 of lr - 2.\nIt is clearly the best of 3 runs. It is ahead of lr_1"
    )

    tables = {run: own.drop(columns="run") for run, own in rows.groupby("run")}
    wide = rows.pivot(index="epoch", columns="run", values="crc_f1")
    twins = pandas.concat(
        [wide.add_suffix(f" - crc_f1{end}") for end in ("", "__MIN", "__MAX")], axis=1
    )
    for run, table in tables.items():
        (tmp_path / run).mkdir()
        table.rename(columns={"crc_f1": "CRC F1"} if run == "lr3" else {}).to_csv(
            tmp_path / run / "metrics.csv", index=False
        )
    long = rows.melt(["run", "epoch"], var_name="metric")
    for source in (
        tables,
        twins,
        wide.add_suffix(" - crc_f1"),
        long,
        sorted(tmp_path.glob("*/*.csv")),
    ):
        assert histopick.select(source).recommended == best


def test_alike_runs_are_not_told_apart_and_a_run_that_was_resumed_is_one(rows):
    own = rows.query("run == 'lr3'").drop(columns="run")
    selection = histopick.select(
        {"a": own, "b": own.assign(crc_f1=own.crc_f1 + 0.0003), "none": {"epoch": [1], "loss": [2]}}
    )
    assert (selection.recommended.run, selection.recommended.verdict) == ("b", "likely")
    assert "b and a cannot be told apart" in str(selection)
    assert "none" in notices(selection)["unscored_run"]
    resumed = histopick.select(own.assign(run_id=["x"] * 4 + ["y"] * 6))
    assert (resumed.runs, len(resumed.table["epoch"])) == ([], 10)
    assert "resumed_run" in notices(resumed)


def test_runs_with_one_score_each_need_no_time():
    table = {"model": ["a", "b"], "crc_f1": [0.9, 0.895]}
    assert "1%" in notices(histopick.select(table))["assumed_noise"]
    verdicts = [
        histopick.select(table | {"crc_f1_stderr": [error] * 2}).recommended.verdict
        for error in (0.01, 0.0005)
    ]
    assert verdicts == ["likely", "clear"]


def test_seeds_are_averaged_and_give_the_standard_error():
    scores = np.random.default_rng(0).normal(0.8, 0.02, (3, 4))
    table = {"Seed": np.repeat([0, 1, 2], 4), "epoch": [1, 2, 3, 4] * 3, "crc_f1": scores.ravel()}
    selection = histopick.select(table)
    assert selection.table["crc_f1"] == pytest.approx(scores.mean(axis=0))
    assert (
        selection.table["crc_f1_stderr"]
        == pytest.approx(stats.sem(scores))
        == selection.stderr["crc_f1"]
    )
    short = histopick.select(pandas.DataFrame(table)[:-1])
    assert short.table["crc_f1"][-1] is None
    assert "epoch 4" in notices(short)["replicate_gaps"]


def test_folds_are_paired_as_in_a_paired_t_test():
    folds = np.array([0.6, 0.7, 0.9, 0.8, 0.65, 0.75])
    ahead = folds + np.array([0.012, 0.009, 0.011, 0.007, 0.013, 0.01])
    table = {"run": ["a"] * 6 + ["b"] * 6, "fold": [*range(6)] * 2, "crc_f1": [*folds, *ahead]}
    best, expected = (
        histopick.select(table).recommended,
        stats.ttest_rel(ahead, folds).confidence_interval(),
    )
    assert (best.run, best.verdict) == ("b", "clear")
    assert best.interval == pytest.approx(expected, abs=2e-5)
    assert histopick.select(table | {"fold": range(12)}).recommended.verdict == "likely"


def computed(value, resampled, **protocol):
    table = as_table({"epoch": np.array([1]), "crc_f1": np.array([value])})
    table.columns["crc_f1"] = replace(
        table.columns["crc_f1"], resampled=resampled[:, None], protocol={"seed": 0} | protocol
    )
    return table


def test_one_test_sets_luck_cancels_and_protocols_are_never_pooled():
    luck, own = np.random.default_rng(0).normal(0, [[0.05], [0.002]], (2, 200))
    tables = {"a": computed(0.8, luck), "b": computed(0.81, luck + own)}
    ranking, reach = compare(tables), 1.96 * own.std(ddof=1)
    for behind in (ranking.runs[1].difference, *ranking.runs[1].differences.values()):
        assert [*dict(behind).values()] == pytest.approx(
            [-0.01, -0.01 - reach, -0.01 + reach], abs=1e-5
        )
    assert "clearly the best" in ranking.verdict
    unlike = compare(tables | {"b": computed(0.9, luck, seed=1)})
    assert (unlike.verdict, "in a and b differ in seed" in unlike.warnings[-1]) == (None, True)


def test_the_best_of_eight_alike_runs_is_seldom_a_winner_and_a_leader_mostly_is():
    alike, leading = (
        [winner(seed, kind="one checkpoint", lead=lead) for seed in range(40)] for lead in (0, 5)
    )
    assert alike.count(None) >= 38
    assert leading.count("run0") >= 36


def test_what_is_no_set_of_runs(rows):
    with pytest.raises(
        InputError, match=r"no benchmark was measured alike.*crc_f1 has no vote in b"
    ):
        histopick.select({"a": {"epoch": [1], "crc_f1": [0.5]}, "b": {"epoch": [1], "x_f1": [0.5]}})
    with pytest.raises(InputError, match="as a mapping, by name"):
        histopick.select([rows, rows])
    with pytest.raises(InputError, match=r"several runs \(lr_1, lr - 2, lr3\)"):
        histopick.suggest(rows)


def test_a_plot_has_each_run_and_its_bands(rows, tmp_path):
    selection = histopick.select(rows.assign(crc_f1_stderr=0.01))
    [panel] = selection.plot(tmp_path / "a.svg").spec["concat"]
    assert [p["high"] - p["value"] for p in panel["layer"][0]["data"]["values"]] == pytest.approx(
        [0.0196] * 30, rel=1e-4
    )
    assert {*LEVELS, "crc_f1"} < {*ElementTree.parse(tmp_path / "a.svg").getroot().itertext()}
    for name, start in (("a.PDF", b"%PDF"), ("a.png", b"\x89PNG")):
        histopick.select(rows.query("run == 'lr3'")).plot(tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(start)
    with pytest.raises(InputError, match="must end in"):
        selection.plot(tmp_path / "a.jpg")


@pytest.mark.skipif(not (shutil.which("pdflatex") or os.environ.get("CI")), reason="no pdflatex")
def test_a_latex_table_compiles_with_any_name(tmp_path):
    names = ["a_b%c&d", "[1]", "*x", r"\input{nothing} $#^~<|>", "α λ=0.1 é"]
    table = latex_table(["run", "crc_f1 50%"], [[name, "-0.1 [-0.2, +0.1]"] for name in names])
    (tmp_path / "t.tex").write_text(
        rf"\documentclass{{article}}\begin{{document}}{table}\end{{document}}"
    )
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "t.tex"],
        cwd=tmp_path,
        capture_output=True,
        stdin=subprocess.DEVNULL,
    )
    assert done.returncode == 0, done.stdout
    assert r"a\_b\%c\&d & $-$0.1" in table


def test_a_seeds_luck_counts_once_however_many_folds_and_benchmarks_show_it():
    random, clear = np.random.default_rng(0), 0
    run, seed, fold = np.indices((2, 3, 4)).reshape(3, -1)
    for _ in range(30):
        luck = 0.8 + random.normal(0, 0.01, (2, 3))[run, seed]
        scores = {f"task{n}_f1": luck + random.normal(0, 0.002, 24) for n in range(4)}
        best = histopick.select({"run": run, "seed": seed, "fold": fold} | scores).recommended
        clear += best.verdict == "clear"
    assert clear <= 4


def test_what_is_no_seed_or_no_restart_is_not_taken_for_one(rows, tmp_path):
    by_rate = rows.assign(
        run=rows.run.map(dict(zip(LEVELS, (1e-3, 1e-4, 1e-5), strict=True)))
    ).rename(columns={"run": "lr"})
    seeds = pandas.concat(
        [by_rate.assign(seed=n, crc_f1=by_rate.crc_f1 + n / 1000) for n in range(3)]
    )
    crashed = seeds.query("not (lr == 1e-4 and seed == 2 and epoch > 2)")
    for table in (
        by_rate,
        seeds,
        crashed,
        pandas.concat([seeds, by_rate.assign(seed="std", crc_f1=0.01)]),
    ):
        best = histopick.select(table).recommended
        assert (best.run, best.epoch, best.gain) == ("lr=0.0001", 6, pytest.approx(0.1, abs=0.005))
    each_at_its_best = {"run": ["a", "b"], "epoch": [40, 60], "crc_f1": [0.8, 0.9]}
    assert "resumed_run" in notices(histopick.select(each_at_its_best))
    with pytest.raises(InputError, match="in percent in a, and not in b"):
        histopick.select(
            {"a": {"epoch": [1], "knn": [70]}, "b": {"epoch": [1], "knn": [0.8]}},
            classification="knn",
        )
    rows.to_csv(tmp_path / "sweep.csv", index=False)
    assert [row.run for row in histopick.compare(tmp_path / "sweep.csv").runs] == [
        "lr - 2",
        "lr_1",
        "lr3",
    ]


def test_a_total_is_no_run_and_an_empty_column_is_not_blamed_on_the_seeds():
    table = {
        "run": [*"aabb", "Total"],
        "seed": [0, 1, 0, 1, 2],
        "crc_f1": [0.1, 0.1, 0.2, 0.2, 0.6],
    }
    verdict = histopick.select(table)
    assert verdict.recommended.run == "b"
    assert "total_row" in notices(verdict)
    with pytest.raises(InputError, match="crc_f1 has no values"):
        histopick.select({"seed": [0, 1], "epoch": [1, 1], "crc_f1": [None, None]})


def test_a_few_checkpoints_that_zigzag_are_not_taken_as_precise():
    def verdict(scores):
        runs = {"a": scores, "b": np.add(scores, 0.04)}
        tables = {run: {"epoch": [1, 2, 3], "crc_f1": own} for run, own in runs.items()}
        return histopick.select(tables).recommended.verdict

    assert (verdict([0.75, 0.755, 0.76]), verdict([0.75, 0.70, 0.76])) == ("clear", "likely")
