"""A folder of runs, their verdict, their table for a paper, and averages."""

import csv
import io

import pytest
import timm
import torch

import histopick
from tools.fixtures import miniatures as small


def write_run(folder, seed, epochs=(1, 2, 3), *, is_blind=False):
    for epoch in epochs:
        state = small.timm_vit(seed).state_dict()
        state["norm.bias"] += epoch / 10
        state["patch_embed.proj.weight"] *= not is_blind
        small.saved(folder, {"model": state, "epoch": epoch}, f"checkpoint{epoch}.pth")


def test_a_folder_of_runs_gets_one_verdict(cli, client, tiles, tmp_path):
    write_run(tmp_path / "sweep/a_1%&/checkpoints", 0, is_blind=True)
    write_run(tmp_path / "sweep/b/seed0", 1)
    write_run(tmp_path / "sweep/b/seed1", 2, is_blind=True)
    names = ["s-a_1%&", "s-b-seed0", "s-b-seed1"]
    command = ["evaluate", tmp_path / "sweep", "--run", "s", f"--benchmark=crc={tiles}"]
    assert len(cli(*command, "--dry-run", "--json").json["jobs"]) == 9 + 1, "one floor"
    found = cli(*command, "--json").json
    assert (found["recommended"]["run"], found["recommended"]["verdict"]) == ("s-b-seed0", "clear")
    assert sorted(standing["run"] for standing in found["runs"]) == names
    assert cli("select", *names, "--json").json["recommended"] == found["recommended"]
    assert "cannot be told apart" in cli("select", *names[::2]).out
    assert "is one run" in cli(*command, "--log-to", "mlflow:1", status=2).err

    comparison = cli("compare", *names, "--json").json
    best, second, _ = comparison["runs"]
    assert best["run"] == "s-b-seed0"
    behind = second["scores"]["crc_f1"]["value"] - best["scores"]["crc_f1"]["value"]
    assert second["difference"]["low"] < second["difference"]["value"] == pytest.approx(behind)
    text = cli("compare", *names).out
    assert [line.split()[0] for line in text.splitlines()[4:7]] == [
        r["run"] for r in comparison["runs"]
    ]
    assert ("final" in text, "final" in cli("compare", *names, "--picks").out) == (False, True)
    assert r"s-a\_1\%\& & 3 &" in cli("compare", *names, "--format", "latex").out
    rows = csv.DictReader(io.StringIO(cli("compare", *names, "--format", "csv").out))
    assert sum(bool(row["difference"]) for row in rows) == 3
    cli("plot", *names, "-o", tmp_path / "sweep.svg")
    assert "s-b-seed1" in (tmp_path / "sweep.svg").read_text()

    client.run(names[0]).set_suite(config={"seed": 1})
    client.run(names[0]).wait()
    assert "differ in seed" in cli("select", *names, status=2).err
    (tmp_path / "own.csv").write_text("epoch,crc_f1\n1,0.99\n")
    assert (
        "computed by histopick for only one"
        in cli("select", names[1], tmp_path / "own.csv", status=2).err
    )
    cli("metrics", "import", "reported", tmp_path / "own.csv")
    (tmp_path / "own.csv").write_text("epoch,crc_f1\n1,0.5\n")
    assert "Use epoch 1 of reported." in cli("select", "reported", tmp_path / "own.csv").out


@pytest.mark.parametrize(("folders", "is_told"), [("1e-3 3e-4", True), ("ep_7 ep_12", False)])
def test_folders_of_one_checkpoint_each_are_merged_aloud(cli, tiles, tmp_path, folders, is_told):
    for folder, epoch in zip(folders.split(), (7, 12), strict=True):
        write_run(tmp_path / "run" / folder, epoch, [epoch])
    done = cli("evaluate", tmp_path / "run", f"--benchmark=crc={tiles}", "--dry-run")
    assert ("are taken as one run" in done.err) == is_told


def test_a_resumed_run_and_a_copy_of_its_best_stay_one_run(cli, tiles, tmp_path):
    for folder, epochs in {"version_0": [1, 2], "version_1": [3], "best": [2]}.items():
        write_run(tmp_path / "run" / folder, 0, epochs)
    found = (done := cli("evaluate", tmp_path / "run", f"--benchmark=crc={tiles}", "--json")).json
    assert "one run, since no two folders have different weights for the same epoch" in done.err
    assert (found["runs"], found["table"]["epoch"]) == ([], [1, 2, 3])


@pytest.mark.parametrize("how", ["--copy", "--in-place"])
def test_averages_are_scored_beside_the_recommendation_and_exported(cli, tiles, tmp_path, how):
    for epoch in range(1, 6):  # the teacher goes blind after epoch 2
        state = small.dino_checkpoint(epoch, seed=len(how))
        state["teacher"]["backbone.norm.bias"] += epoch
        state["teacher"]["backbone.patch_embed.proj.weight"] *= epoch < 3
        small.saved(tmp_path / "run", state, f"{epoch}.pth")
    flags = [f"--benchmark=crc={tiles}", "--branch", "teacher", "--run", (run := how[2:]), how]
    found = cli("evaluate", tmp_path / "run", *flags, "--average", 3, "--json").json
    last, around = found["averages"]
    assert (last["source"], around["epochs"], around["of"]) == (
        f"avg:{run}@3..5",
        [1, 2, 3],
        ["around"],
    )
    assert found["table"]["epoch"] == [1, 2, 3, 4, 5]
    own = found["table"]["crc_f1"][found["recommended"]["epoch"] - 1]
    assert last["gain"]["value"] == pytest.approx(last["scores"]["crc_f1"] - own)
    assert last["gain"]["high"] < 0
    assert (
        "(3 checkpoints, the last) is worse"
        in cli("evaluate", tmp_path / "run", *flags, "--average", 3).out
    )
    measured = histopick.measure(around["source"], benchmarks={"crc": tiles})
    assert measured["crc_f1"] == pytest.approx(around["scores"]["crc_f1"])

    cli("export", f"avg:{run}@2..9", "-o", tmp_path / "out")
    exported = timm.create_model(
        f"local-dir:{tmp_path / 'out'}", checkpoint_path=str(tmp_path / "out/model.safetensors")
    )
    torch.testing.assert_close(exported.norm.bias, state["teacher"]["backbone.norm.bias"] - 1.5)
    assert "teacher's weights in 4 checkpoints" in (tmp_path / "out/README.md").read_text()
    assert (
        "has 1 from 5 to 9" in cli("export", f"avg:{run}@5..9", "-o", tmp_path / "x", status=2).err
    )
    cli("run", "rewind", run, "--to", 4, "--yes")
    assert [average["source"] for average in cli("select", run, "--json").json["averages"]] == [
        around["source"]
    ]
