"""The files that trainers really write, by the libraries that write them."""

import os
import pathlib
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

from histopick import InputError
from histopick.checkpoints.checkpoint import read_checkpoint
from histopick.checkpoints.containers import read_container
from histopick.checkpoints.containers.safetensors import DTYPES, serialised
from histopick.checkpoints.discovery import find_checkpoints
from histopick.encoders import load
from tools.fixtures.miniatures import IMAGES, assert_same, dino_checkpoint, saved, timm_vit
from tools.fixtures.models import features_of, miniature

TRAINERS = pathlib.Path(__file__).parents[1] / "trainers"


class Payload:
    def __init__(self, place):
        self.place = str(place)

    def __reduce__(self):
        return os.mkdir, (self.place,)


def train(script, folder, *arguments):
    command = [sys.executable, "-m", f"tests.trainers.{script}", *map(str, arguments)]
    done = subprocess.run(command, cwd=TRAINERS.parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return torch.load(folder / "expected.pt")


@pytest.mark.parametrize("is_an_archive", [True, False])
def test_other_objects_in_a_pickle_are_skipped_and_never_run(tmp_path, is_an_archive):
    others = {
        "args": Payload(tmp_path / "ran"),
        "data": pathlib.Path("tiles"),
        "random": [random.getstate(), np.random.get_state(), np.random.default_rng(0)],
        "classes": {"a", "b"},
        "dtype": torch.float16,
    }
    path = tmp_path / "checkpoint.pth"
    torch.save(dino_checkpoint(1) | others, path, _use_new_zipfile_serialization=is_an_archive)
    assert_same(load(path)(IMAGES), timm_vit(1)(IMAGES))
    assert {"posix.mkdir", "pathlib.PosixPath"} <= {*read_checkpoint(path).skipped}
    assert not (tmp_path / "ran").exists()


def test_tensors_are_as_torch_loads_them(tmp_path):
    whole = torch.randn(6, 8)
    content = {name: (whole * 9).to(dtype) for name, dtype in DTYPES.items()}
    content |= {"view": whole[2:, 1::3].T, "one": whole[3, 4], "none": whole[:0]}
    content["parameter"] = torch.nn.Parameter(whole)
    tensors = read_container(saved(tmp_path, content)).tensors
    for key, expected in torch.load(tmp_path / "checkpoint.pth").items():
        assert_same(tensors[key].load(), expected, 0)

    content = {name: content[name] for name in DTYPES}
    assert b"".join(serialised(content, content.__getitem__, {})[1]) == safetensors.torch.save(
        content, {"histopick": "{}"}
    )


def test_a_whole_pickled_module(tmp_path):
    assert_same(load(saved(tmp_path, timm_vit()))(IMAGES), timm_vit()(IMAGES))


def test_lightning_with_hydra(tmp_path):
    pytest.importorskip("lightning", "2.6", reason="the trainer uses WeightAveraging")
    expected = train("lightning_hydra", tmp_path, f"hydra.run.dir={tmp_path}", "+net.num_heads=4")
    files = find_checkpoints([tmp_path / "checkpoints"])
    assert [file.label for file in files] == ["epoch=0-step=2.ckpt", "epoch=0-step=4.ckpt"]
    for remove_its_config in (False, True):
        if remove_its_config:  # then the OmegaConf in the file has to say it
            (tmp_path / ".hydra/config.yaml").unlink()
        checkpoint = read_checkpoint(files[1].path)
        assert (checkpoint.epoch, checkpoint.step) == (0, 4)
        assert "heads" not in checkpoint.reading.assumed
        for branch in ("student", "teacher"):
            assert_same(checkpoint.branch(branch).encoder()(IMAGES), expected[branch])


def test_a_distributed_checkpoint_of_two_processes(tmp_path):
    expected = train("distributed", tmp_path, tmp_path)
    (file,) = find_checkpoints([tmp_path / "ckpt"])
    shards = sorted(file.path.parent.glob("*.distcp"))
    assert (file.label, len(shards), read_checkpoint(file.path).step) == ("500", 2, 500)
    assert_same(load(tmp_path / "ckpt/500")(IMAGES), expected)

    os.truncate(shards[1], shards[1].stat().st_size // 2)
    with pytest.raises(InputError, match=f"{shards[1].name}: it is truncated"):
        load(tmp_path / "ckpt/500")
    shards[1].unlink()
    with pytest.raises(InputError, match=f"its shard {shards[1].name} is missing"):
        load(tmp_path / "ckpt/500")
    file.path.write_bytes(pickle.dumps(Payload(tmp_path / "ran")))
    with pytest.raises(InputError, match="damaged"):
        load(tmp_path / "ckpt/500")
    assert not (tmp_path / "ran").exists()


def test_sharded_safetensors(tmp_path):
    model = miniature("hf dinov3")
    model.save_pretrained(folder := tmp_path / "checkpoint-700", max_shard_size="200KB")
    (file,) = find_checkpoints([tmp_path])
    assert file.step_in_name() == 700
    assert_same(load(folder)(IMAGES), features_of(model, IMAGES))
    shard = next(folder.glob("model-00002*"))
    with pytest.raises(InputError, match="is one shard"):
        load(shard)
    shard.unlink()
    with pytest.raises(InputError, match=f"its shard {shard.name} is missing"):
        load(folder)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\x89HDF\r\n\x1a\n" + bytes(99), "its format is not read"),
        (pickle.dumps({"params": [1.0]}), "its format is not read"),
    ],
)
def test_a_whole_file_of_another_format_is_not_called_damaged(tmp_path, content, message):
    (tmp_path / "model.pth").write_bytes(content)
    with pytest.raises(InputError, match=f"model.pth: [^/]*{message}"):
        load(tmp_path / "model.pth")


def test_a_file_that_changes_between_its_outline_and_its_weights(tmp_path):
    checkpoint = read_checkpoint(saved(tmp_path, dino_checkpoint(1)))
    os.utime(saved(tmp_path, dino_checkpoint(2)), (0, 0))
    with pytest.raises(InputError, match="changed while it was read"):
        checkpoint.branch("student")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.ones((2, 3))}, "must hold `features`.*arrays are: x"),
        ({"features": np.ones((2, 3)), "paths": np.array(["a", "b"], object)}, "dtype=str"),
        ({"features": np.ones((2, 3)), "paths": ["a", "a"]}, "names a tile twice"),
        ({"features": np.full((2, 3), np.nan), "paths": ["a", "b"]}, "NaN"),
    ],
)
def test_unusable_features(tmp_path, arrays, message):
    np.savez(tmp_path / "features.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read_checkpoint(tmp_path / "features.npz")
