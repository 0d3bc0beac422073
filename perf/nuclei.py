"""The light decoder beside the paper's, AJI and targets beside loops, and PanNuke's memory."""

import sys
from pathlib import Path

import numpy as np

from histopick.methods.nuclei import planning
from histopick.methods.nuclei.paper import PaperSegmenter
from histopick.methods.nuclei.samples import Samples, offset_targets
from histopick.schemas.settings import NucleiSettings
from histopick.scores import aji
from perf.footprint import peak_megabytes
from perf.timing import ratios, seconds
from tools.fixtures import literal, miniatures
from tools.fixtures.tasks import task_for
from tools.folders import scratch_home
from tools.targets import report

VIT_S = {"patch_size": 16, "embed_dim": 384, "depth": 12, "num_heads": 6}
FOLD_TILES = 2656


def compare_loops() -> None:
    true = miniatures.nuclei_image(0, (1000, 1000), count=750)[1]
    predicted = np.roll(true, (2, 3), axis=(0, 1))
    assert np.isclose(aji(true, predicted), literal.aji(true, predicted))
    measured = ratios(lambda: literal.aji(true, predicted), lambda: aji(true, predicted), 3)
    report("AJI of 750 nuclei, faster than a mask per nucleus", measured, at_least=100)
    for name, labels in (("a whole image", true), ("a tile of it", true[:224, :224].copy())):
        measured = ratios(
            lambda m=labels: literal.offset_targets(m), lambda m=labels: offset_targets(m), 5
        )
        report(f"Offset targets of {name}, faster than a loop", measured, at_least=20)


def compare_decoders(folder: Path) -> None:
    """The light one runs in full. The paper's time is one step's, times its number of steps."""
    data = miniatures.write_monuseg(folder / "monuseg", size=(1000, 1000))
    task = task_for(folder / "task", data, {"nuclei": {"decoder": "light"}}, **VIT_S)
    light = seconds(lambda: task.evaluate(task.protocol))

    settings = NucleiSettings(paper={"batch": 4})
    paper = PaperSegmenter(task, Samples(task.dataset, settings, 16), settings.paper, 0)
    training = paper.training(planning.splits(task.dataset.index, settings, 0)[0])
    paper.decoder.train()
    step = min(seconds(lambda n=n: training.loss(n).backward()) for n in range(3))
    print(f"    ({training.steps:,} steps of {step:.3g} s, and {light:.3g} s)")
    report(
        "The light decoder, faster than the paper's", [training.steps * step / light], at_least=20
    )


def measure_pannuke(folder: Path) -> None:
    for fold in (1, 2, 3):
        (folder / f"pannuke/Fold {fold}").mkdir(parents=True)
        for name, channels in (("images", 3), ("masks", 6)):
            shape, file = (
                (FOLD_TILES, 256, 256, channels),
                folder / f"pannuke/Fold {fold}/{name}.npy",
            )
            np.lib.format.open_memmap(file, "w+", np.float64, shape)  # a sparse file
    command = [sys.executable, "-m", "histopick_cli", "dataset", "add", "p", folder / "pannuke"]
    peak = peak_megabytes([*command, "--max-tiles", FOLD_TILES])
    report(f"Packing {FOLD_TILES:,} tiles of a full-size PanNuke", [peak], " MB", at_most=1000)


compare_loops()
with scratch_home() as scratch:
    compare_decoders(scratch)
    measure_pannuke(scratch)
