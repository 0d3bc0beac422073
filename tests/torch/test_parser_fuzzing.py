"""Damaged input gives a result or an `InputError`. Set FUZZ_ROUNDS for a longer hunt."""

import json
import os
import random
import re
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from transformers import Dinov2Config, Dinov2Model

import histopick
from histopick.checkpoints.checkpoint import read_checkpoint
from histopick.datasets.layouts import read_dataset
from histopick.datasets.masks import rasterise, read_outlines
from histopick.encoders.embedding import Embedder
from histopick.slides.labelled import read_slide_set
from histopick.slides.regions import majority_labels, read_regions
from tools.fixtures.miniatures import (
    box,
    dino_checkpoint,
    timm_vit,
    write_aperio,
    write_geojson,
    write_tile,
)

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 60))
WORDS = [
    "",
    "0",
    "-1",
    "1e999",
    "1e-320",
    "9" * 5000,
    "nan",
    "²",
    "٣",
    "1,5",
    "1.2.3",
    "50%",
    "epoch",
    "step",
    "file",
    "value",
    "metric",
    "path",
    "label",
    "test",
    "..",
    "/",
    "\0",
    "\ud800",
    '"',
    "\n",
    ";",
    "{",
    "[" * 2000,
    "null",
    "a_f1 [rank]",
    "&x;",
]
VALUES = [
    None,
    True,
    0,
    -1,
    2**70,
    1e308,
    float("nan"),
    "",
    "x",
    "²",
    "\ud800",
    [],
    [[]],
    [0],
    {},
    {"a": {}},
]
TABLE = pd.DataFrame(
    {"epoch": [1, 2, 3], "file": ["a", "b", "c"], "rankme": [9.5, 12, 11], "a_f1": [0.5, 0.7, 0.6]}
)


def damaged_text(text, chance):
    parts = re.split(r'([,;\n"])', text)
    for _ in range(chance.randint(1, 4)):
        place = chance.randrange(len(parts))
        parts[place] = chance.choice([chance.choice(WORDS), chance.choice(parts), parts[place] * 2])
    return "".join(parts).encode(errors="surrogatepass")


def damaged_bytes(content, chance):
    content = bytearray(content)
    for _ in range(chance.randint(1, 4)):
        content[chance.randrange(len(content))] = chance.randrange(256)
    return content[: chance.choice([None, None, chance.randrange(len(content))])]


def damaged_tree(node, chance):
    if not (node and isinstance(node, dict | list)) or chance.random() < 0.1:
        return chance.choice(VALUES)
    copy, key = node.copy(), chance.choice([*node] if isinstance(node, dict) else range(len(node)))
    copy[key] = damaged_tree(node[key], chance)
    if chance.random() < 0.1:
        del copy[key]
    return copy


def fuzz(file, read):
    clean, outcomes = file.read_bytes(), set()
    read(file)
    for seed in range(ROUNDS):
        chance = random.Random(seed)
        if file.suffix == ".xlsx" or seed % 5 == 0:
            file.write_bytes(damaged_bytes(clean, chance))
        elif file.suffix.endswith("json") and seed % 2:
            file.write_text(json.dumps(damaged_tree(json.loads(clean), chance)))
        else:
            file.write_bytes(damaged_text(clean.decode(), chance))
        outcomes.add(is_read(read, file, seed))
    assert False in outcomes


def is_read(read, file, seed):
    try:
        read(file)
    except histopick.InputError:
        return False
    except BaseException as error:
        raise AssertionError(f"seed {seed} on {file}") from error
    return True


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("wide.csv", lambda file: TABLE.to_csv(file, index=False)),
        (
            "long.csv",
            lambda file: TABLE.drop(columns="file").melt("epoch", var_name="metric").to_csv(file),
        ),
        ("book.xlsx", TABLE.to_excel),
        ("columns.json", TABLE.to_json),
        ("rows.json", lambda file: TABLE.to_json(file, orient="records")),
        ("log.txt", lambda file: TABLE.to_json(file, orient="records", lines=True)),
    ],
)
def test_metric_tables(tmp_path, name, write):
    write(tmp_path / name)
    fuzz(tmp_path / name, lambda file: histopick.select(file).model_dump_json())


def test_manifests_and_slide_tables(tmp_path):
    rows = [f"{write_tile(tmp_path / f'{n}.tif').name},{'ab'[n % 2]},train,p{n}" for n in range(4)]
    for read in (
        lambda file: read_dataset(file, labelled=True),
        lambda file: read_slide_set(file, "slide"),
    ):
        (tmp_path / "table.csv").write_text("\n".join(["path,label,split,patient", *rows]))
        fuzz(tmp_path / "table.csv", read)


def test_what_longer_hunts_found(tmp_path):
    (tmp_path / "t.json").write_text(r'{"epoch": [1], "rankme": [1], "\ud800_f1": [1]}')
    assert "?_f1" in histopick.select(tmp_path / "t.json").model_dump_json()
    (tmp_path / "t.csv").write_text(f"path,label\n{'a' * 300},b")
    for read, cause in (
        (read_dataset, "no file"),
        (partial(read_slide_set, method="slide"), "no slide"),
    ):
        with pytest.raises(histopick.InputError, match=cause):
            read(tmp_path / "t.csv")


def test_outlines(tmp_path):
    def label(file):
        regions, _ = read_regions(file)
        majority_labels(regions, (40, 40), 2, np.array([[0, 0]]), 16)
        regions.model_dump_json()

    square, layer = box(2, 2, 30, 30), '<Annotation Name="tumour">'
    fuzz(
        write_aperio(tmp_path / "a.xml", [square]),
        lambda file: rasterise(read_outlines(file), (40, 40)),
    )
    (file := write_aperio(tmp_path / "b.xml", [square])).write_text(
        file.read_text().replace("<Annotation>", layer)
    )
    fuzz(file, label)
    fuzz(write_geojson(tmp_path / "c.geojson", [("tumour", [square, box(5, 5, 9, 9)])]), label)


def embed(file):
    """What loads must also run."""
    branch = read_checkpoint(file).branch("student")
    with suppress(histopick.HistopickError):  # features that are not finite
        Embedder(branch.encoder()).class_tokens(
            np.zeros((1, 224, 224, 3), np.uint8), head=branch.head()
        )


def hugging_face_model():
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return Dinov2Model(Dinov2Config(image_size=64, patch_size=32, **shape))


def damaged_tensors(tensors, chance):
    tensors, key = dict(tensors), chance.choice([*tensors])
    tensor = tensors.pop(key)
    changes = [
        tensor[:0],
        tensor[None],
        tensor.sum(),
        tensor.flatten(),
        tensor[..., :-1],
        tensor[1:],
        tensor.long(),
        tensor.double(),
        tensor.cfloat(),
        tensor.to_sparse(),
        tensor.to("meta"),
        7,
    ]
    names = [key, key, key, re.sub(r"\d+", "9" * 12, key), f"module.{key}", key.upper(), 3]
    return tensors | {chance.choice(names): chance.choice([tensor, *changes])}


@pytest.mark.parametrize("layout", ["dino", "timm", "transformers"])
def test_checkpoint_layouts(tmp_path, layout):
    small, file = {"depth": 1, "patch_size": 16, "img_size": 32}, tmp_path / "model.pth"
    tensors = {
        "dino": lambda: dino_checkpoint(1, **small)["student"],
        "timm": lambda: timm_vit(reg_tokens=2, init_values=1, **small).state_dict(),
        "transformers": lambda: hugging_face_model().state_dict(),
    }[layout]()
    if layout == "transformers":
        hugging_face_model().config.save_pretrained(tmp_path)
    outcomes = set()
    for seed in range(ROUNDS):
        chance = random.Random(seed)
        fields = {name: chance.choice([1, *VALUES]) for name in ("epoch", "step", "loss")}
        torch.save({"student": damaged_tensors(tensors, chance), **fields}, file)
        outcomes.add(is_read(embed, file, seed))
    assert outcomes == {False, True}


def test_configs_beside_checkpoints(tmp_path):
    hugging_face_model().save_pretrained(tmp_path / "a")
    (tmp_path / "b").mkdir()
    save_file(timm_vit(depth=1).state_dict(), tmp_path / "b/model.safetensors")
    timm_config = {
        "architecture": "vit_tiny_patch16_224",
        "global_pool": "token",
        "model_args": {"num_heads": 2, "act_layer": "gelu"},
        "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3},
    }
    (tmp_path / "b/config.json").write_text(json.dumps(timm_config))
    for name in "ab":
        fuzz(
            tmp_path / name / "config.json", lambda file: embed(file.with_name("model.safetensors"))
        )
