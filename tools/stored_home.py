"""Writes a home for later releases to open, with something in every stored format."""

import json
import sys
import tarfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import histopick
from histopick.client import Client
from histopick.client.datasets import training_tiles
from histopick.encoders.architecture import PRESETS
from histopick.schemas.suites import Suite
from histopick.schemas.training import TrainingRequest
from histopick.training.learner import Learner
from histopick.workflows.continuing import continuing
from histopick_cli.direct_training import begin_with, train_here
from tools.fixtures.miniatures import TINY_TRAINING, save_image
from tools.fixtures.models import miniature, save_with_config
from tools.folders import scratch_home

FOLDER = Path(__file__).parents[1] / "tests/stored_data"
# Narrower than any real model, to keep the repository small.
narrow_model = mock.patch.dict(PRESETS, {"vit_tiny": (8, 1, 1)})
COLOURS = {"red": (200, 40, 40), "blue": (40, 40, 200)}
# OpenCV rounds colour changes differently with AVX-512, and any CPU must resume to the same loss.
TRAINING = TINY_TRAINING | {"crops": TINY_TRAINING["crops"] | {"jitter": 0, "greyscale": 0}}
IMAGE = torch.linspace(-1, 1, 3 * 224 * 224).reshape(1, 3, 224, 224)
SITES = {"linear": "sites.csv", "few:few_shot": "sites.csv"}


class _StoppedError(Exception):
    pass


def _write_tiles(folder: Path, numbers: range) -> Path:
    for label, colour in COLOURS.items():
        for number in numbers:
            pixels = np.full((8, 8, 3), np.add(colour, 5 * number) % 256, np.uint8)
            save_image(folder / label / f"{number}.png", pixels)
    return folder


def write_home(folder: Path) -> dict[str, object]:
    _write_tiles(folder / "tiles", range(10))
    with histopick.Client() as client, narrow_model:
        tiles = training_tiles(client.api, folder / "tiles", skip_corrupt=False)
        request = TrainingRequest(tiles=tiles.name, settings=TRAINING, queue=False)
        save = Learner.save

        def stopped_in_the_third_epoch(learner: Learner, path: Path) -> None:
            if len(learner.losses) == 3:
                raise _StoppedError
            save(learner, path)

        run = client.run("unfinished")
        client.api.start_training(run.id, request)
        with (
            mock.patch.object(Learner, "save", stopped_in_the_third_epoch),
            suppress(_StoppedError),
        ):
            train_here(client.api, run.name)
        run.set_suite(
            folder / "tiles", {"colour": folder / "tiles"}, config={"lidar": {"views": 3}}
        )
        run.log_checkpoint(epoch=1, metrics={"own_aji": 0.6})
        run.log_checkpoint(epoch=2, metrics={"own_aji": 0.5})
        run.wait()
        client.api.start_training((whole := client.run("finished")).id, request)
        train_here(client.api, whole.name)
        expected = {"metrics": run.metrics(), "selection": run.select().model_dump(mode="json")}
        expected |= _continued(client, tiles.name) | _other_model(client, folder)
        return expected | _on_a_budget(client, folder)


def _continued(client: Client, tiles: str) -> dict[str, object]:
    """One run that has only its epoch 0, and the same trained to its end."""
    table = {k: v for k, v in TRAINING.items() if k != "model"} | {"init": "finished@final"}
    start = continuing(client.api, table, None, Suite())
    request = TrainingRequest(tiles=tiles, settings=start.settings, queue=False)
    for run in map(client.run, ("begun", "continued")):
        begin_with(client.api, run.id, client.api.start_training(run.id, request), start)
    train_here(client.api, "continued")
    return {"continued_loss": client.run("continued").metrics()["loss"]}


def _other_model(client: Client, folder: Path) -> dict[str, object]:
    """A convolutional one on tiles with sites, scored by a shard, and as a copy and in place."""
    rows = (
        f"tiles/{label}/{n}.png,{label},{'ab'[n % 2]}\n" for label in COLOURS for n in range(10)
    )
    (folder / "sites.csv").write_text("path,label,site\n" + "".join(rows))
    for seed, name in enumerate(("copied", "in-place")):
        save_with_config(miniature("convnext", seed, dims=[4] * 4), folder / name / "epoch1")
    benchmarks = {name: folder / table for name, table in SITES.items()}
    results = folder / "results"
    histopick.evaluate(folder / "copied", benchmarks=benchmarks, results=results, shard="0/1")
    tables = {
        name: histopick.evaluate(
            folder / name, name, None, benchmarks, in_place=name == "in-place", client=client
        ).table
        for name in ("copied", "in-place")
    }
    return {"others": tables, "features": histopick.encoders.load("copied@1")(IMAGE).tolist()}


def _on_a_budget(client: Client, folder: Path) -> dict[str, object]:
    """Score a run that goes by step on a budget, with a held-out task, a floor and an average."""
    for step in range(1, 8):
        save_with_config(miniature("convnext", step, dims=[4] * 4), folder / f"steps/step{step}00")
    selection = histopick.evaluate(
        folder / "steps",
        "steps",
        benchmarks={"colour": folder / "tiles"},
        held_out={"other": _write_tiles(folder / "other", range(10, 20))},
        budget="auto",
        average=2,
        client=client,
    )
    return {"steps": selection.model_dump(mode="json")}


if __name__ == "__main__":
    if (archive := FOLDER / f"home-{version('histopick')}.tar.xz").exists():
        sys.exit(f"{archive} stays as it is. Raise the version first.")
    with scratch_home() as folder:
        (folder / "expected.json").write_text(json.dumps(write_home(folder)))
        inputs = ("tiles", "sites.csv", "copied", "results")
        with tarfile.open(archive, "w:xz") as packed:
            for name in ("expected.json", "home/histopick.db", "home/blobs", *inputs):
                packed.add(folder / name, name)
