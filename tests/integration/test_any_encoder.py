"""Other models, other containers and steps, from the commands."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest

import histopick
from tools.fixtures.miniatures import (
    IMAGES,
    assert_same,
    prefixed,
    saved,
    shaken,
    timm_vit,
    trained_vit,
    write_class_folders,
    write_images_and_masks,
)
from tools.fixtures.models import miniature, own_network, save_with_config

OWN = "py:tools.fixtures.models:own_network"


@pytest.fixture
def quick(tiles):
    return ["--tiles", tiles, "--benchmark", f"crc={tiles}", "--rank-metrics", "rankme"]


def lightning_file(folder, epoch, step):
    content = {"epoch": epoch, "global_step": step, "state_dict": timm_vit(step).state_dict()}
    return saved(folder, content, f"epoch={epoch}-step={step}.ckpt")


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("moco_v3_heads", "checkpoint_0009.pth.tar"),
        ("ibot", "checkpoint0040.pth"),
        ("path_in_settings", "epoch=3.ckpt"),
        ("lightly_shared_heads", "epoch=3.ckpt"),
        ("hf_shards", "model"),
        ("openmmlab", "epoch_3.pth"),
    ],
)
def test_reported_cases(cli, case, name, file):
    folder = case(name)
    cli("embed", folder / file, folder / "tiles", "-o", folder / "got.npz")
    expected = np.load(folder / "expected.npy")
    np.testing.assert_allclose(np.load(folder / "got.npz")["features"], expected, atol=1e-4)


def test_what_is_assumed_is_said_once_and_kept_until_it_is_set(cli, checkpoints, quick, tmp_path):
    first = cli("evaluate", checkpoints, "--run", "assuming", *quick)
    assert (first.out + first.err).count("assumed: heads = 1,") == 1
    assert "The scores are of its student." in first.out
    selection = cli("select", "assuming", "--json").json
    assert (selection["branch"], str(selection["warnings"]).count("heads = 1")) == ("student", 1)
    (tmp_path / "set.toml").write_text("[encoder]\nheads = 1\n")
    flags = ["--run", "assuming", "--config", tmp_path / "set.toml", "--json"]
    assert "heads" not in str(cli("evaluate", checkpoints, *flags).json["warnings"])

    found = cli("inspect", checkpoints / "checkpoint0004.pth", "--json").json
    assert (found["epoch"], found["branch"], found["assumed"]["heads"]) == (5, "student", 1)
    teacher = found["branches"]["teacher"]
    assert (teacher["key"], teacher["has_head"]) == ("teacher.backbone", True)
    assert "1 (assumed)" in cli("inspect", checkpoints / "checkpoint0004.pth").out


def test_a_function_of_ones_own_serves_every_benchmark(cli, client, suite, tiles, tmp_path):
    models = {epoch: shaken(own_network()) for epoch in (1, 2)}
    for epoch, model in models.items():
        content = {"online": model.state_dict(), "target": shaken(own_network()).state_dict()}
        saved(tmp_path, content, f"own/epoch{epoch}.pt")
    with (tmp_path / "small.toml").open("a") as config:
        config.write(
            '[nuclei]\ndecoder = "light"\n[nuclei.light]\nsteps = 3\nwidth = 8\nzoom = 1\n'
        )
    nuclei = write_images_and_masks(tmp_path / "nuclei")
    flags = ["--run", "own", *suite, "--benchmark", f"n={nuclei}"]
    assert "--model" in cli("evaluate", tmp_path / "own", *flags, status=2).err
    flags += ["--model", OWN, "--key", "online"]
    selection = cli("evaluate", tmp_path / "own", *flags, "--json").json
    assert selection["branch"] == "online"
    assert all(None not in selection["table"][c] for c in ("lidar", "crc_f1", "n_aji"))
    measured = histopick.measure(models[2], tiles, rank_metrics=["rankme"])
    assert selection["table"]["rankme"][1] == pytest.approx(measured["rankme"], rel=1e-4)

    cli("export", "own", "--epoch", 2, "-o", tmp_path / "export")
    assert_same(histopick.encoders.load(tmp_path / "export")(IMAGES), models[2](IMAGES))
    reference = save_with_config(miniature("convnext"), tmp_path / "reference")
    compared = cli("compare", "own", reference, "random:own@2", "--json").json
    assert len({row["run"] for row in compared["rows"]}) == 3


def test_a_live_model_of_another_kind_is_logged(client, tiles):
    run, model = client.run("live resnet"), miniature("hf resnet")
    run.set_suite(tiles, rank_metrics=["rankme"])
    run.log_checkpoint(model, step=10)
    run.wait()
    measured = histopick.measure(model, tiles, rank_metrics=["rankme"])
    assert run.metrics()["rankme"] == [pytest.approx(measured["rankme"], rel=1e-4)]


def test_features_score_as_the_model_that_gave_them(cli, checkpoints, tiles, quick, tmp_path):
    for epoch in (1, 5, 9):
        file = checkpoints / f"checkpoint{epoch - 1:04}.pth"
        cli("embed", file, tiles, "-o", tmp_path / f"features/epoch{epoch}.npz")
    expected = cli("evaluate", checkpoints, *quick, "--json").json["table"]
    flags = ["evaluate", tmp_path / "features", *quick[:4], "--run", "features"]
    result = cli(*flags, "--json")
    assert "LiDAR is left out" in result.err
    for column in ("epoch", "rankme", "crc_f1"):
        assert result.json["table"][column] == pytest.approx(expected[column], rel=1e-4)
    assert "holds only features" in cli(*flags, "--rank-metrics", "lidar", status=2).err
    assert "holds features" in cli("export", "features", "-o", tmp_path / "out", status=2).err

    other = write_class_folders(tmp_path / "other", seed=1)  # under the same names
    assert "features for only one" in cli(*flags, "--tiles", other, status=2).err

    with np.load(tmp_path / "features/epoch9.npz") as whole:
        np.savez(tmp_path / "features/epoch10.npz", **{k: v[1:] for k, v in whole.items()})
    assert "has no features for fat/" in cli(*flags, status=1).err


def test_a_run_goes_by_step_once_its_epochs_collide(cli, client, quick, tmp_path):
    flags = ["evaluate", folder := tmp_path / "steps", "--run", "steps", *quick]
    lightning_file(folder, 0, 100), lightning_file(folder, 1, 300)
    assert cli(*flags, "--json").json["axis"] == "epoch"
    asked = cli(*flags, "--run", "asked", "--axis", "step", "--json").json
    assert (asked["axis"], asked["table"]["epoch"]) == ("step", [100, 300])
    client.run("steps").log_checkpoint(epoch=1, metrics={"own_f1": 0.5})

    lightning_file(folder, 1, 400)
    result = cli(*flags, "--json")
    assert "now goes by step" in result.err
    assert (result.json["axis"], result.json["table"]["epoch"]) == ("step", [100, 300, 400])
    assert result.json["table"]["own_f1"] == [None, 0.5, None]
    assert cli(*flags, "--run", "at once", "--json").json["table"]["epoch"] == [100, 300, 400]
    assert "goes by step" in cli(*flags, "--axis", "epoch", status=2).err

    run = client.run("logged steps")
    for file in sorted(folder.iterdir()):
        run.log_checkpoint(file)
    assert run.metrics()["epoch"] == [100, 300, 400]

    run = client.run("scores between")
    run.log_checkpoint(timm_vit(1), epoch=1, step=100)
    run.log_checkpoint(epoch=1, step=150, loss=1)
    run.log_checkpoint(timm_vit(2), epoch=1, step=200)
    assert run.metrics()["epoch"] == [100, 200]


def test_a_config_that_appears_changes_the_reading_aloud(cli, client, quick, tmp_path):
    folder, model = tmp_path / "late", timm_vit(num_heads=4)
    saved(folder, model.state_dict(), "epoch1.pth")
    before = cli("evaluate", folder, "--run", "late", *quick, "--json").json
    client.run("late").log_checkpoint(epoch=1, metrics={"own_f1": 0.5})
    (folder / "hparams.yaml").write_text("num_heads: 4\nsize: !!python/tuple [1, 2]\n")
    after = cli("evaluate", folder, "--run", "late", "--json").json
    assert "now read differently" in str(after["warnings"])
    assert after["table"]["own_f1"] == [0.5]
    assert after["table"]["rankme"] != before["table"]["rankme"]
    assert_same(histopick.encoders.load("late@1")(IMAGES), model(IMAGES))


def test_an_older_run_keeps_its_digests_and_is_scored_as_its_files_now_read(
    cli, client, quick, tmp_path
):
    state = prefixed("backbone.", timm_vit(num_heads=4))
    saved(tmp_path, {"state_dict": state, "epoch": 1}, "plain/1.ckpt")
    saved(tmp_path, {"state_dict": state, "epoch": 1, "args": {"num_heads": 4}}, "older/1.ckpt")
    guessed = cli("evaluate", tmp_path / "plain", *quick, "--json").json
    run = client.run("older")
    with closing(sqlite3.connect(client.api.home / "histopick.db")) as database, database:
        database.execute("UPDATE runs SET reader_version = 1 WHERE id = ?", [run.id])
    older = cli("evaluate", tmp_path / "older", "--run", "older", *quick, "--json").json
    assert older["recommended"]["weights"] == guessed["recommended"]["weights"]
    newer = cli("evaluate", tmp_path / "older", *quick, "--json").json
    assert newer["recommended"]["weights"] != guessed["recommended"]["weights"]
    assert older["table"] == newer["table"] != guessed["table"]


@pytest.mark.parametrize("branch", ["student", "teacher"])
def test_an_uploaded_file_is_exported_as_the_worker_reads_it(client, tmp_path, branch):
    model, run = trained_vit(4), client.run(f"uploaded-{branch}")
    run.set_suite(branch=branch)
    content = saved(tmp_path, model.state_dict()).read_bytes()
    client.api.http.send("PUT", f"/runs/{run.id}/checkpoints/1/weights", content=content)
    histopick.export(run.name, tmp_path / "model", epoch=1, client=client)
    assert histopick.encoders.load(tmp_path / "model").architecture.heads == 4
