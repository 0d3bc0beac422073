"""`train --init`"""

import json
import sys

import pytest
import torch
from transformers import Dinov2Config, Dinov2Model

from histopick import encoders
from tests.processes import finish, start
from tools.fixtures.miniatures import (
    SMALL_SAMPLES,
    TINY_TRAINING,
    assert_same,
    dino_checkpoint,
    saved,
    shaken,
    timm_vit,
    write_toml,
)
from tools.fixtures.models import features_of, miniature, save_with_config
from tools.servers import free_port

TRAINING = {name: value for name, value in TINY_TRAINING.items() if name != "model"}
TRAINING["crops"] = {"global_size": 64, "local_size": 32, "local_count": 2}
IMAGES = torch.randn(3, 3, 224, 224, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def flags(tmp_path, tiles):
    def flags(encoder=None, **changes):
        tables = SMALL_SAMPLES | {"train": TRAINING | changes, "encoder": encoder or {}}
        config = write_toml(tmp_path / "train.toml", **tables)
        return ["--tiles", tiles, "--rank-metrics", "lidar", "--json", "--config", config]

    return flags


def test_a_hub_model_is_epoch_0_and_is_frozen_while_the_head_begins(cli, tmp_path, flags):
    shape = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = shaken(Dinov2Model(Dinov2Config(**shape, patch_size=14, image_size=98)))
    folder = save_with_config(model, tmp_path / "model")
    pixels = {"image_mean": [0.7, 0.6, 0.7], "image_std": [0.2, 0.3, 0.1]}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))

    done = cli("train", "--run", "hub", "--init", folder, *flags(crops={"local_count": 1}))
    assert "patches of 14. It gets a new projection head, which trains alone for 1" in done.err
    assert done.json["table"]["epoch"] == [0, 1, 2, 3]
    assert done.json["table"]["loss"][0] is None
    assert None not in done.json["table"]["lidar"]
    for epoch, branch in ((0, "student"), (0, "teacher"), (1, "student"), (1, "teacher")):
        assert_same(encoders.load(f"hub@{epoch}", branch)(IMAGES), features_of(model, IMAGES))
    last = encoders.load("hub@3")
    assert (last(IMAGES) - features_of(model, IMAGES)).abs().max() > 1e-3
    assert (last.architecture.mean, last.architecture.std) == tuple(map(tuple, pixels.values()))


def test_the_branch_and_the_encoder_settings_are_those_that_are_scored(cli, tmp_path, flags):
    file, own = saved(tmp_path, dino_checkpoint(7)), {"pooling": "class_and_mean"}
    done = cli("train", "--run", "t", "--init", file, "--branch", "teacher", *flags(own))
    assert "Epoch 0 is the teacher of" in done.err
    tokens = timm_vit(1007).forward_features(IMAGES)
    expected = torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], dim=1)
    assert_same(encoders.load("t@0")(IMAGES), expected)
    resumed = cli("train", "--run", "t", "--init", file, *flags(own)).json
    [assumed] = [w for w in resumed["warnings"] if w.startswith("Training started from")]
    assert "heads = 1" in assumed
    assert "pooling" not in assumed


@pytest.mark.parametrize("epochs", [3, "3"])
def test_a_key_names_the_encoder_and_a_short_run_saves_every_epoch(cli, tmp_path, tiles, epochs):
    file = saved(tmp_path, {key: timm_vit(n).state_dict() for n, key in enumerate(["a", "b"])})
    short = {k: v for k, v in TRAINING.items() if k not in ("warm_up_epochs", "save_every")}
    config = write_toml(tmp_path / "short.toml", train=short | {"epochs": epochs}, **SMALL_SAMPLES)
    flags = ["--run", "keyed", "--tiles", tiles, "--config", config, "--key", "b", "--json"]
    assert "Give that too" in cli("train", *flags, status=2).err
    assert cli("train", *flags, "--init", file).json["table"]["epoch"] == [0, 1, 2, 3]
    assert_same(encoders.load("keyed@0")(IMAGES), timm_vit(1)(IMAGES))
    cli("evaluate", "keyed@final", "--run", "keyed")
    assert cli("run", "show", "keyed", "--json").json["epochs"][-1]["file"] is None


def test_a_worker_and_two_processes_continue_as_one_process_does(cli, tmp_path, flags):
    init = ["--init", saved(tmp_path, dino_checkpoint(7)), *flags()]
    one = cli("train", "--run", "one", *init).json["table"]
    assert cli("train", "--run", "queued", "--queue", *init).json["table"] == one
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--"]
    two = json.loads(finish(start("train", "--run", "two", *init, prefix=torchrun))[0])["table"]
    assert two["loss"][1:] == pytest.approx(one["loss"][1:], rel=1e-4)


def test_it_resumes_only_from_the_same_weights(cli, tmp_path, flags):
    file = saved(tmp_path, dino_checkpoint(7))
    first = cli("train", "--run", "same", *flags(init=str(file))).json["table"]
    moved = file.rename(tmp_path / "moved.pth")
    assert cli("train", "--run", "same", "--init", moved, *flags()).json["table"] == first
    other = saved(tmp_path, dino_checkpoint(8))
    for init in (["--init", other], []):
        refusal = cli("train", "--run", "same", *init, *flags(), status=2).err
        assert "it started from other weights" in refusal
    cli("train", "--run", "child", "--init", "same@final", *flags())
    assert_same(encoders.load("child@0")(IMAGES), encoders.load("same@3")(IMAGES))


def test_what_cannot_be_continued_makes_no_run(cli, client, tmp_path, flags):
    file = saved(tmp_path, dino_checkpoint(7))
    convolutional = save_with_config(miniature("resnet"), tmp_path / "resnet")
    for init, changes, cause in (
        (convolutional, {}, "trains only plain ViTs"),
        (file, {"registers": 4}, "Leave out registers"),
        (file, {"crops": {"global_size": 48}}, "global_size must be a multiple of 32"),
        (file, {"epochs": 1, "warm_up_epochs": 0}, "head_epochs (1) must be less than epochs"),
        (tmp_path / "absent.pth", {}, "absent.pth"),
        ("", {}, "must name a checkpoint"),
    ):
        assert cause in cli("train", "--run", "no", "--init", init, *flags(**changes), status=2).err
    assert "no" not in [run.name for run in client.runs()]
