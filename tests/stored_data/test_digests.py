"""Stored scores are found by the digests of weights, tiles and protocols, so these never change.

The values in digests.json were computed by the release that first stored such a thing.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from histopick._utils.files import Memo, digest_of_file
from histopick._utils.reporting import Reporter
from histopick.checkpoints.checkpoint import read_checkpoint
from histopick.client.datasets import dataset_name
from histopick.datasets.layouts import read_dataset
from histopick.datasets.packing import Packer
from histopick.encoders.architecture import Architecture
from histopick.evaluation.planning import plan
from histopick.schemas.datasets import About, Manifest
from histopick.schemas.suites import Suite
from tools.fixtures.miniatures import dino_checkpoint, save_image, timm_vit
from tools.fixtures.tasks import FolderUploads

GOLDEN = json.loads(Path(__file__).with_name("digests.json").read_text())


def counting(content):
    """The same tensors with values that no random generator or CPU can change."""
    if isinstance(content, torch.Tensor):
        return (torch.arange(content.numel()) % 251 / 256).reshape(content.shape)
    if isinstance(content, dict):
        return {key: counting(value) for key, value in content.items()}
    return content


def weights_digest(file, folder):
    read_checkpoint(file).save(folder / "canonical")
    return digest_of_file(folder / "canonical")


CHECKPOINTS = {
    "dino": lambda: dino_checkpoint(3),
    "timm": lambda: timm_vit().state_dict(),
    "registers": lambda: timm_vit(reg_tokens=4, init_values=1.0, no_embed_class=True).state_dict(),
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_weights(name, tmp_path):
    torch.save(counting(CHECKPOINTS[name]()), tmp_path / "model.pth")
    assert weights_digest(tmp_path / "model.pth", tmp_path) == GOLDEN["weights"][name]


@pytest.mark.parametrize("name", GOLDEN["real weights"])
def test_real_weights(name, real_data, tmp_path):
    digest = weights_digest(real_data / "checkpoints" / name, tmp_path)
    assert digest == GOLDEN["real weights"][name]


def test_a_new_field_of_the_architecture_is_stored_only_when_it_is_set():
    class Later(Architecture):
        rope: bool = False

    shape = {"width": 8, "depth": 1, "heads": 1, "patch": 16, "grid": 14, "mlp_width": 32}
    assert Later(**shape).stored() == Architecture(**shape).stored()
    assert Later(**shape, rope=True).stored() == Architecture(**shape).stored() | {"rope": True}


def pattern(number, height=224, width=224):
    return ((np.arange(height * width * 3) * (number + 1)) % 251).reshape(height, width, 3)


def packed(kind, folder):
    data = folder / "data"
    for number in range(6):
        size = {"bags": (300, 500), "resized": (150, 160)}.get(kind, (224, 224))
        pixels, name = pattern(number, *size).astype(np.uint8), f"patient{number // 2}_{number}.png"
        if kind == "nuclei":
            save_image(data / "images" / name, pixels)
            save_image(data / "masks" / name, np.indices(size, np.uint8)[0] // 50)
        else:
            split = ["train", "train", "test"][number // 2] if kind == "split" else ""
            save_image(data / split / "ab"[number % 2] / name, pixels)
    listing = read_dataset(data, labelled=kind != "tiles").as_kind([kind])
    sample = listing.sample(None)
    sample = sample.grouped_by(r"patient\d") if kind == "split" else replace(sample, no_groups=True)
    return Packer(FolderUploads(folder), Memo(folder / "memo"), Reporter()).pack(sample)


@pytest.mark.parametrize("kind", ["tiles", "classes", "resized", "split", "bags", "nuclei"])
def test_datasets(kind, tmp_path):
    manifest = packed(kind, tmp_path)
    manifest.about = About()  # which no score depends on
    found = [dataset_name(tmp_path / "data", manifest), *manifest.blobs()]
    assert found == GOLDEN["datasets"][kind]


def manifest_of(kind, **fields):
    shards = [{"digest": "a" * 64, "count": 500, "masks": "b" * 64 if kind == "nuclei" else None}]
    return Manifest(kind=kind, shards=shards, index="c" * 64, mpp=0.25, **fields)


SLIDE = {"name": "a", "tiles": 500, "thumbnail": "d" * 64, "scale": 1, "coordinates": "e" * 64}
MANIFESTS = {
    "classes": manifest_of("classes"),
    "bags": manifest_of("bags"),
    "nuclei": manifest_of("nuclei"),
    "pannuke": manifest_of("nuclei", layout="pannuke"),
    "slides": manifest_of("slides", slides=[SLIDE]),
}
SUITES = {
    "paper": {},
    "quick": {"profile": "quick"},
    "configured": {
        "branch": "teacher",
        "config": {"seed": 3, "encoder": {"heads": 2}, "linear": {"epochs": 7}},
    },
}


def protocol_digests(name, repeats):
    benchmarks, held_out = {kind: kind for kind in MANIFESTS}, {"subtype": "classes"}
    suite = Suite(tiles="classes", benchmarks=benchmarks, held_out=held_out, **SUITES[name])
    suite = suite.with_defaults(repeats=repeats)
    return {each.name: each.protocol.digest for each in plan(suite, MANIFESTS, "float32")}


@pytest.mark.parametrize("name", SUITES)
@pytest.mark.parametrize(("repeats", "key"), [(1, "protocols"), (5, "repeated protocols")])
def test_protocols(name, repeats, key):
    assert protocol_digests(name, repeats) == GOLDEN[key][name]
