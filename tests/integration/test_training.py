import json
import signal
import sys

import pytest
import torch

from histopick import encoders
from histopick_cli.commands import demo
from tests.processes import count, finish, start, until
from tools.fixtures.miniatures import (
    SMALL_SAMPLES,
    TINY_TRAINING,
    tissue_on_glass,
    write_slide,
    write_toml,
)
from tools.servers import free_port


def config(folder, **changes):
    return write_toml(folder / "train.toml", train=TINY_TRAINING | changes, **SMALL_SAMPLES)


def test_from_slides_to_picks(cli, client, tmp_path, tiles):
    slides, out = tmp_path / "slides", tmp_path / "out"
    for seed in range(4):
        write_slide(slides / f"{seed}.tif", tissue_on_glass(seed))
    write_slide(slides / "glass.tif", tissue_on_glass()[:, 896:])
    write_slide(slides / "unscaled.tif", tissue_on_glass(), mpp=None)
    (slides / "broken.svs").write_text("not a slide")
    command = [
        "tile",
        slides,
        "--dataset",
        "luad",
        "--mpp",
        0.5,
        "--mpp",
        0.25,
        "-o",
        out,
        "--json",
        "--seed",
        1,
    ]
    made = cli(*command, status=1).json
    assert sorted((s["part"], s["tiles"]) for s in made["slides"]) == [
        ("held out", 16),
        ("no tissue", 0),
        *[("training", 16)] * 3,
    ]
    assert [problem.split()[0] for problem in made["problems"]] == ["broken.svs", "unscaled.tif"]
    assert len(list(out.glob("*.thumbnail.jpg"))) == len(list(out.glob("*.tiles.csv"))) == 5
    manifest = made["dataset"]["manifest"]
    assert not {s["digest"] for s in manifest["shards"]} & {
        s["digest"] for s in manifest["training"]
    }
    assert cli(*command, status=1).json == made
    assert [job.attempt for job in client.api.jobs(state="done")] == [1] * 6  # one stands in
    private = write_toml(tmp_path / "tile.toml", tile={"shard_tiles": 5})
    assert "[tile] has no shard_tiles" in cli(*command, "--config", private, status=2).err

    flags = ["--tiles", "luad", "--benchmark", f"crc={tiles}", "--json", "--config"]
    named = ["--run", "direct", "--model", "vit_tiny"]
    direct = cli("train", *named, *flags, config(tmp_path, save_every=2)).json
    assert direct["table"]["epoch"] == [2, 3]
    assert (
        None not in direct["table"]["loss"] + direct["table"]["lidar"] + direct["table"]["crc_f1"]
    )
    assert not any("trained on" in warning for warning in direct["warnings"])
    assert cli("run", "show", "direct", "--json").json["suite"]["mpp"] == [0.5]
    queued = cli("train", "--run", "queued", "--queue", *flags, tmp_path / "train.toml").json
    assert queued["picks"] == direct["picks"]

    refusal = cli("train", "--run", "direct", *flags, config(tmp_path, clip=1), status=2).err
    assert "other settings (clip was 0.3)" in refusal
    assert (
        "less than a batch"
        in cli("train", "--run", "x", *flags, config(tmp_path, batch=99), status=2).err
    )
    assert "used by" in cli("dataset", "delete", "luad", status=2).err
    cli("embed", "--output", tmp_path / "f.npz", weights(cli, "direct", tmp_path), "luad")


def weights(cli, run, folder):
    return cli("run", "download", run, "--epoch", 3, "-o", folder / run, "--json").json[0]


@pytest.fixture
def flags(tiles):
    return ["--tiles", tiles, "--rank-metrics", "rankme", "--json", "--config"]


def test_after_sigterm_and_kill_9_a_run_ends_with_the_same_weights(cli, tmp_path, flags):
    home, file = tmp_path / "killed", config(tmp_path, epochs=12)
    unbroken = cli("train", "--run", "unbroken", *flags, file).json
    assert any("also trained on" in warning for warning in unbroken["warnings"])
    for ending, status, loaders in ((signal.SIGTERM, 143, 0), (signal.SIGKILL, -9, 1)):
        saved, file = count(home, "checkpoints"), config(tmp_path, epochs=12, loaders=loaders)
        process = start("train", "--run", "r", *flags, file, home=home)
        until(lambda saved=saved: count(home, "checkpoints") > saved)
        process.send_signal(ending)
        finish(process, status)
    out, err = finish(start("train", "--run", "r", *flags, config(tmp_path, epochs=12), home=home))
    assert "Resuming from step" in err
    assert json.loads(out)["table"] == unbroken["table"]
    shown = json.loads(finish(start("run", "show", "r", "--json", home=home))[0])
    assert shown["epochs"] == cli("run", "show", "unbroken", "--json").json["epochs"]


def test_two_gloo_processes_match_one(cli, tmp_path, flags):
    file = config(tmp_path, micro_batch=3)
    one = cli("train", "--run", "one", *flags, file).json
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--"]
    two = json.loads(finish(start("train", "--run", "two", *flags, file, prefix=torchrun))[0])
    assert two["table"]["loss"] == pytest.approx(one["table"]["loss"], rel=1e-5)
    images = torch.randn(4, 3, 32, 32)
    tokens = (encoders.load(weights(cli, run, tmp_path))(images) for run in ("one", "two"))
    torch.testing.assert_close(*tokens, atol=1e-4, rtol=0)


def test_the_demo_shortened(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(demo, "TRAINING", TINY_TRAINING | {"epochs": 2})
    monkeypatch.setattr(demo, "TILES_PER_CLASS", dict.fromkeys(demo.TILES_PER_CLASS, 5))
    monkeypatch.setitem(demo.EVALUATION, "nuclei", {"tiles": 5, "light": {"steps": 2, "width": 4}})
    out = cli("demo", "-o", tmp_path / "demo.html").out
    assert "The data is synthetic" in (tmp_path / "demo.html").read_text()
    assert "synthetic" in out
    assert "nuclei_aji" in out.partition("Use epoch")[0].rpartition("segmentation")[2]
