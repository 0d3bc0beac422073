"""In real loops of Lightning and of transformers' Trainer."""

import subprocess
import sys
import threading

import pytest
import torch
from torchvision.transforms import Normalize

import histopick
from histopick.integrations import recorder
from tests.notices import notices
from tools.fixtures import miniatures as small
from tools.servers import free_port


@pytest.fixture
def held_up(monkeypatch):
    """Nothing is logged until training has ended, which so cannot have waited for it."""
    has_ended, log, close = threading.Event(), recorder.Recorder._log, recorder.Recorder.close
    monkeypatch.setattr(recorder.Recorder, "_log", lambda *a: has_ended.wait(60) and log(*a))
    monkeypatch.setattr(
        recorder.Recorder, "close", lambda *a, **k: (has_ended.set(), close(*a, **k))
    )


def test_lightning_logs_files_that_it_has_since_deleted(client, tiles, tmp_path, held_up):
    from lightning.pytorch.loggers import CSVLogger

    from tests.trainers.with_callbacks import fit_lightning

    callback = histopick.integrations.lightning.HistopickCallback("lit", benchmarks={"crc": tiles})
    features = fit_lightning(tmp_path, callback, steps=6, logger=(logger := CSVLogger(tmp_path)))
    checkpoints = client.api.checkpoints(client.run("lit").id)
    assert [(c.epoch, c.file, "crc" in c.results) for c in checkpoints] == [
        (0, None, True),
        (2, None, True),
        (4, None, True),
        (6, "epoch=0-step=6.ckpt", True),
    ]
    logged = histopick.select(f"{logger.log_dir}/metrics.csv").to_dataframe()
    assert logged.filter(like="crc_f1").values.ravel().tolist() == pytest.approx(
        [c.results["crc"].scores["f1"] for c in checkpoints]
    )
    assert all(c.loss > 0 for c in checkpoints[1:])
    for step in (0, 2, 6):
        small.assert_same(histopick.encoders.load(f"lit@{step}")(small.IMAGES), features[step])


def test_lightning_takes_what_its_files_lack_from_the_live_trainer(client, tiles, tmp_path):
    from tests.trainers.with_callbacks import fit_lightning

    (run := client.run("live")).set_suite(benchmarks={"crc": tiles, "later:few_shot": tiles})
    callback = histopick.integrations.lightning.HistopickCallback("live", benchmarks={"crc": tiles})
    shape, normalize = {"num_heads": 4, "act_layer": "quick_gelu"}, Normalize([0.7] * 3, [0.2] * 3)
    features = fit_lightning(
        tmp_path, callback, 2, shape, lambda batch: normalize(torch.stack(batch))
    )
    selection = run.select()
    assert {*selection.recommended.trades} == {"crc_f1", "later_f1"}
    assert "assumed_settings" not in notices(selection)
    histopick.export("live", tmp_path / "model", epoch=2)
    exported = histopick.encoders.load(tmp_path / "model")
    small.assert_same(exported(small.IMAGES), features[2])
    assert (exported.architecture.mean, exported.architecture.std) == ((0.7,) * 3, (0.2,) * 3)


def test_the_trainer_logs_folders_that_it_has_since_deleted(client, tiles, tmp_path, held_up):
    from tests.trainers.with_callbacks import train_transformers

    callback = histopick.integrations.transformers.HistopickCallback(
        "hf", benchmarks={"crc": tiles}
    )
    trainer = train_transformers(tmp_path, callback, steps=4, report_to="tensorboard")
    selection = client.run("hf").select()
    assert (selection.axis, selection.table["epoch"], None in selection.table["crc_f1"]) == (
        "step",
        [0, 2, 4],
        False,
    )
    logged = histopick.select(f"tensorboard:{tmp_path}").table
    assert logged["eval/histopick/crc_f1"] == pytest.approx(selection.table["crc_f1"])
    losses = {row["step"]: row["loss"] for row in trainer.state.log_history if "loss" in row}
    assert selection.table["loss"][1:] == [losses[2], losses[4]]
    expected = trainer.model.eval().vit(small.IMAGES).last_hidden_state[:, 0]
    small.assert_same(histopick.encoders.load("hf@4")(small.IMAGES), expected)
    assert not torch.allclose(histopick.encoders.load("hf@2")(small.IMAGES), expected)


def test_two_ranks_log_once_and_both_stop_on_advice(client, tiles, tmp_path):
    for name in ("lightning", "transformers"):
        for step in range(1, 21):  # long past its peak
            client.run(name).log_checkpoint(
                step=step, metrics={"crc_f1": 0.9 - (step - 5) ** 2 / 999}
            )
        assert client.run(name).select().advice.stop
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    done = subprocess.run(
        [*launch, "-m", "tests.trainers.with_callbacks", tmp_path, tiles],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("histopick stops training") == 2
    assert sorted(file.read_text() for file in tmp_path.glob("rank*")) == ["2 2"] * 2
    assert [c.epoch for c in client.api.checkpoints(client.run("lightning").id) if c.weights] == [
        0,
        2,
    ]
    # A sharded save is a folder, with Lightning's meta.pt beside the shards.
    [folder] = {part.parent for part in tmp_path.glob("sharded/epoch*/*.distcp")}
    for place in (folder, "sharded@2"):
        found = histopick.encoders.load(place)(small.IMAGES)
        small.assert_same(found, torch.load(tmp_path / "features0")[2])
    assert None not in client.run("sharded").metrics()["crc_f1"]
