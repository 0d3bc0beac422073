"""Tables, figures and methods text that can go into a paper as they are."""

import html
import json
import re

import huggingface_hub
import numpy as np
import pandas
import pytest
import torch
from scipy import stats

import histopick
from histopick.evaluation.methods import installed, resolve, section_of
from histopick.render import methods
from histopick.render.methods import HEADS
from histopick.schemas.datasets import Index
from histopick.workflows import watching
from tools.fixtures.miniatures import timm_vit, write_class_folders, write_dino_run, write_toml


@pytest.fixture(scope="module")
def runs(client, tmp_path_factory):
    """Two seeds and a third run, with a benchmark that names sites, and a held-out task."""
    folder = tmp_path_factory.mktemp("paper")
    files = sorted(write_class_folders(folder / "tiles", {"a": 20, "b": 20}).rglob("*.png"))
    labels = np.random.default_rng(0).permutation([file.parent.name for file in files])
    rows = {"path": files, "label": labels, "site": ["north"] * 30 + ["south"] * 10}
    pandas.DataFrame(rows).to_csv(folder / "sites.csv", index=False)
    other = write_class_folders(folder / "other", seed=1, patient="donor")
    for number, name in enumerate(["s0", "s1", "lr=3"]):
        run = client.run(name)
        run.set_suite(
            None,
            {"crc": folder / "sites.csv"},
            held_out={"far": other},
            config={"repeats": 2, "floor": False},
        )
        for epoch in (1, 2, 3):
            run.log_checkpoint(timm_vit(10 * number + epoch), epoch=epoch)
        run.wait()
    return folder


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page)).split())


def test_a_report_of_several_runs_has_its_methods(cli, runs, tmp_path):
    cli("report", "s0", "s1", "-o", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    text = text_of(re.search(r'id="methods">(.*?)</section>', page, re.S)[1])
    for fact in (
        "3 checkpoints of s0",
        "3 checkpoints of s1",
        "40 tiles of 2 classes, from 5 patients or slides at 2 sites",
        "each repeat tested one fold, and the score is the mean of 2 repeats",
        "Adam (learning rate 0.001)",
        "held-out task far used logistic regression",
        "Gaussian process",
        f"Cite histopick {histopick.__version__}",
    ):
        assert fact in text
    assert re.search(r"<h1>s\d and s\d</h1>", page)


def test_every_built_in_benchmark_has_its_head_described():
    settings = resolve("paper", {})
    for name, method in installed().items():
        own = section_of(settings, name).model_dump() if method.role != "rank" else None
        for key in (
            ([f"{name} paper", f"{name} light"] if name == "nuclei" else [name]) if own else ()
        ):
            assert "{" not in HEADS[key][0].format_map(own)


def test_a_figures_band_is_the_tables_interval_and_a_lead_is_stated_once(cli, runs):
    comparison = histopick.compare("s0", "s1")
    spec = histopick.select(["s0", "s1"]).plot(metrics="crc_f1").spec
    [panel] = spec["concat"]
    rings = {p["run"]: p for p in panel["layer"][0]["data"]["values"] if p["mark"] == "ring"}
    for row in comparison.runs:
        score, ring = row.scores["crc_f1"], rings[row.run]
        assert (ring["low"], ring["high"]) == pytest.approx((score.low, score.high))
        assert score.low < score.value
    assert not re.search(r"\d\.\d", comparison.verdict)
    assert "On the smoothed curves, its lead" in cli("select", "s0", "s1").out


def test_rows_and_columns_are_named_and_each_task_has_its_difference(cli, runs, tmp_path):
    named = ["Ours=s0", "Ours=s1", "Fast=lr=3", "--metric=Far=held_out_far_auc", "--metric=crc_f1"]
    comparison, alone = cli("compare", *named, "--json").json, histopick.compare("s0", "s1")
    assert [column["title"] for column in comparison["columns"]] == ["Far", "crc_f1"]
    rows = {row["name"]: row for row in comparison["runs"]}
    assert (rows["Ours"]["seeds"], rows["Fast"]["run"]) == (["s0", "s1"], "lr=3")
    first, second = comparison["runs"]
    for name in ("crc_f1", "held_out_far_auc"):
        seeds = [row.scores[name].value for row in alone.runs]
        assert rows["Ours"]["scores"][name]["value"] == pytest.approx(np.mean(seeds))
        values = [row["scores"][name]["value"] for row in (first, second)]
        assert second["differences"][name]["value"] == pytest.approx(values[1] - values[0])
    assert "run & Far & crc\\_f1" in cli("compare", *named, "--format=latex").out
    cli("plot", *named, "-o", tmp_path / "p.svg")
    labels = re.findall(r">([^<>]+)</t(?:ext|span)>", (tmp_path / "p.svg").read_text())
    assert [labels.count(label) for label in ("Ours", "Fast", "Far", "s0")] == [1, 1, 1, 0]
    assert "crc_f1" in cli("compare", "s0", "--metric=f2", status=2).err
    assert "two names" in cli("compare", "A=s0", "B=s0", status=2).err
    assert "only with tables" in cli("compare", "s0", runs / "sites.csv", status=2).err
    assert second["differences"]["crc_f1"] == second["difference"], "it is the only benchmark"
    assert "crc_f1 (lower is better)" in cli("compare", "s0", "s1", "--lower=crc_f1").out


def test_seeds_that_are_copies_are_no_surer_than_one(cli, client, runs):
    cli(
        "evaluate",
        *(f"s1@{n}" for n in (1, 2, 3)),
        "--run=copy",
        f"--benchmark=crc={runs}/sites.csv",
        "--config",
        write_toml(runs / "c.toml", repeats=2, floor=False),
    )
    [alone], [both] = (histopick.compare(each).runs for each in ("s1", {"two": ["s1", "copy"]}))
    assert dict(both.scores["crc_f1"]) == pytest.approx(dict(alone.scores["crc_f1"]))


@pytest.mark.parametrize(
    ("method", "splits", "said"),
    [
        (
            "eva",
            ["train", "val", "test"],
            "own validation split was scored, and the score is the mean of 5",
        ),
        ("logistic", ["train", "val", "test"], "own test split was scored."),
        (
            "slide",
            None,
            "and the score is of the predictions of 5 splits together",
        ),
    ],
)
def test_the_methods_say_which_split_was_scored(method, splits, said):
    index = Index(paths=[*"abc"], splits=splits)
    assert said in " ".join(methods._split(method, index, {"repeats": 5, "test_share": 0.2}))


def test_the_interval_of_seeds_is_students(tmp_path):
    scores = [0.70, 0.72, 0.71, 0.75, 0.69]
    for seed, score in enumerate(scores):
        (tmp_path / f"{seed}.csv").write_text(f"epoch,f1\n1,0.2\n2,{score}")
    [row] = histopick.compare({"all": sorted(tmp_path.glob("*.csv"))}).runs
    expected = stats.t.interval(0.95, 4, np.mean(scores), stats.sem(scores))
    [score] = row.scores.values()
    assert (score.low, score.high) == pytest.approx(expected, abs=3e-4)


def test_models_are_named_as_models_and_drawn_beside_their_run(
    cli, client, runs, visit, tmp_path, monkeypatch
):
    torch.save(timm_vit(99).state_dict(), (hub := tmp_path) / "pytorch_model.bin")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: str(hub))
    cli("evaluate", "s0@3", "--run=s0", "--average=3")
    cli("plot", "s0", "hf:lab/model", "-o", tmp_path / "p.svg")
    assert "A level line is a single model" in (tmp_path / "p.svg").read_text()
    browser, run = visit(), client.run("s0")
    page = browser.get(f"/runs/{run.id}").text
    chart = json.loads(re.search(r"id=\"models\".*?data-chart='(.*?)'", page, re.S)[1])
    [levels] = [layer for layer in chart["concat"][0]["layer"] if "color" in layer["encoding"]]
    assert ([v["model"] for v in levels["data"]["values"]], levels["mark"]["type"]) == (
        ["avg:s0@1..3", "hf:lab/model"],
        "rule",
    )
    [model] = [each for each in client.api.runs() if each.model == "hf:lab/model"]
    paths = [
        "/",
        "/jobs",
        f"/runs/{model.id}",
        f"/runs/{model.id}/checkpoints/0",
        f"/compare?run={run.id}&run={model.id}",
    ]
    printed = [
        cli(*command).out
        for command in (["select", model.name], ["run", "list"], ["compare", "s0", "hf:lab/model"])
    ]
    for text in [*(text_of(browser.get(path).text) for path in paths), *printed]:
        assert ("hf:lab/model" in text, re.search(r"(?i)epoch 0", text)) == (True, None)
    assert "stop training" not in printed[0] + browser.get(paths[2]).text

    cli("run", "share", "s0")
    stored = f"/v1/selections/{run.select().id}"
    assert ["hf:lab" in each.get(stored).text for each in (browser, visit(team="other"))] == [
        True,
        False,
    ]

    more = {
        "crc": runs / "sites.csv",
        "new": write_class_folders(tmp_path / "new", seed=2, patient="case"),
    }
    run.set_suite(benchmarks=more)
    run.wait()
    assert (
        "leaves out new_f1, which it lacks. To score it again: histopick compare s0 avg:s0@1..3"
        in cli("select", "s0").out
    )
    cli("compare", "s0", "avg:s0@1..3")
    assert [average.lacking for average in run.select().averages] == [[]]


def test_watching_prints_each_checkpoints_scores_once(cli, tiles, tmp_path, monkeypatch):
    monkeypatch.setattr(watching, "POLL_SECONDS", 0.05)
    config = write_toml(tmp_path / "c.toml", repeats=1, floor=False)
    command = [
        "evaluate",
        write_dino_run(tmp_path / "run", [1, 2]),
        "--run=live",
        "--config",
        config,
    ]
    output = cli(*command, f"--benchmark=crc={tiles}", "--watch", "--idle=0", "--json")
    told = re.findall(r"^Epoch (\d): crc_f1 ([\d.]+)\.$", output.err, re.M)
    table = output.json["table"]
    assert sorted(told) == [
        (str(e), f"{s:#.4g}") for e, s in zip(table["epoch"], table["crc_f1"], strict=True)
    ]
