"""Writes a home for later releases to open: scores, packed tiles and an unfinished training."""

import json
import sys
import tarfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import numpy as np

import histopick
from histopick.client.datasets import training_tiles
from histopick.dino.learner import Learner
from histopick.encoders.architecture import PRESETS
from histopick.schemas.training import TrainingRequest
from histopick_cli.direct_training import train_here
from perf.timing import scratch_home
from tests.miniatures import TINY_TRAINING, save_image

FOLDER = Path(__file__).parents[1] / "tests/promises"
# Narrower than any real model, to keep the repository small.
narrow_model = mock.patch.dict(PRESETS, {"vit_tiny": (8, 1, 1)})
COLOURS = {"red": (200, 40, 40), "blue": (40, 40, 200)}
# OpenCV rounds colour changes differently with AVX-512, and any CPU must resume to the same loss.
TRAINING = TINY_TRAINING | {"crops": TINY_TRAINING["crops"] | {"jitter": 0, "greyscale": 0}}


class _StoppedError(Exception):
    pass


def write_home(folder: Path) -> dict[str, object]:
    for label, colour in COLOURS.items():
        for number in range(10):
            save_image(
                folder / "tiles" / label / f"{number}.png",
                np.full((8, 8, 3), np.add(colour, 5 * number), np.uint8),
            )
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
        return {"metrics": run.metrics(), "selection": run.select().model_dump(mode="json")}


if __name__ == "__main__":
    if (archive := FOLDER / f"home-{version('histopick')}.tar.xz").exists():
        sys.exit(f"{archive} stays as it is. Raise the version first.")
    with scratch_home() as folder, tarfile.open(archive, "w:xz") as packed:
        (folder / "expected.json").write_text(json.dumps(write_home(folder)))
        for name in ("expected.json", "home/histopick.db", "home/blobs"):
            packed.add(folder / name, name)
