"""Multi-crop beside torchvision, how long training waits for data, and tiling's memory."""

import sys
import time
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from torchvision import transforms

from histopick._utils.files import Memo
from histopick._utils.reporting import Reporter
from histopick.datasets import synthetic
from histopick.datasets.augment import multi_crop
from histopick.datasets.layouts import read_dataset
from histopick.datasets.packing import Packer
from histopick.schemas.training import CropSettings, TrainSettings
from histopick.training.batches import Draws, batches
from histopick.training.learner import Learner
from perf.footprint import peak_megabytes
from perf.timing import ratios
from tools.fixtures.miniatures import tissue_on_glass, write_slide
from tools.fixtures.tasks import FolderUploads
from tools.folders import scratch_home
from tools.targets import report


def their_crop(size: int, scale: tuple[float, float], solarise: float = 0) -> transforms.Compose:
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(size, scale, interpolation=Image.BICUBIC),
            transforms.RandomHorizontalFlip(),
            transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
            transforms.RandomGrayscale(0.01),
            transforms.GaussianBlur(3, (0.1, 0.15)),
            transforms.RandomSolarize(64, solarise),
            transforms.PILToTensor(),
        ]
    )


def compare_crops() -> None:
    random, ours = np.random.default_rng(0), multi_crop(CropSettings())
    tiles = [synthetic.picture(tissue, random)[0] for tissue in synthetic.TISSUES.values()] * 10
    theirs = [their_crop(224, (0.4, 1), p) for p in (0, 0.5)] + [their_crop(96, (0.05, 0.4))] * 4
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    measured = ratios(
        lambda: [crop(image) for image in map(Image.fromarray, tiles) for crop in theirs],
        lambda: [crop(tile, random) for tile in tiles for crop in ours],
        rounds=5,
    )
    report("Multi-crop on one core, faster than torchvision", measured, at_least=5)
    torch.set_num_threads(threads)


def measure_waiting(folder: Path) -> None:
    sample = read_dataset(synthetic.write_class_folders(folder / "tiles", 40, 0)).sample(None)
    packer = Packer(FolderUploads(folder), Memo(folder / "memo"), Reporter(), for_training=True)
    shards = packer.pack(sample).training
    for model, steps in (("vit_tiny", 30), ("vit_small", 5)):
        settings = TrainSettings(model=model, batch=8)
        learner, loader = (
            Learner(settings, 30),
            batches(Draws(settings, shards, folder.joinpath, 0), 1),
        )
        learner.learn(next(loader))  # the loader's start is paid once
        started, learning = time.perf_counter(), 0.0
        for crops in islice(loader, steps):
            before = time.perf_counter()
            learner.learn(crops)
            learning += time.perf_counter() - before
        waiting = 100 * (1 - learning / (time.perf_counter() - started))
        report(f"Training {model} waits for data", [waiting], "%", at_most=5)


def compare_slides(folder: Path) -> None:
    peaks = []
    for side in (4480, 14168):
        slide = write_slide(folder / f"{side}.tif", tissue_on_glass(size=(side, side)), levels=1)
        flags = ["--dataset", side, "--mpp", 0.5, "--per-slide", 10**6]
        peaks.append(peak_megabytes([sys.executable, "-m", "histopick_cli", "tile", slide, *flags]))
    print(f"    ({peaks[1]:.0f} MB and {peaks[0]:.0f} MB)")
    report("Peak memory on a slide of ten times the area", [peaks[1] / peaks[0]], at_most=1.15)


if __name__ == "__main__":  # the loader's process imports this module
    compare_crops()
    with scratch_home() as scratch:
        measure_waiting(scratch)
        compare_slides(scratch)
