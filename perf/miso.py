"""MISO's generator beside a literal one, its memory, and what scoring adds to the model's time."""

import sys
import time
from pathlib import Path

import numpy as np
from torch import nn

from histopick import miso
from histopick.miso import experiment
from histopick.miso.generator import Generator, Recipe
from histopick.miso.learning import Trainer
from histopick.miso.patches import Patches
from histopick.schemas.miso import miso_settings
from perf.footprint import peak_megabytes
from perf.timing import ratios
from tools.fixtures import literal
from tools.folders import scratch_home
from tools.targets import report


def compare_generators() -> None:
    settings, recipe = miso_settings("EVP", "paper", {}), Recipe("train", 0, 1, fuzzy=True)
    generator, random = Generator(settings, []), np.random.default_rng(0)
    mask = generator.foreground(recipe)
    measured = ratios(
        lambda: literal.miso_patches(literal.miso_image(mask, random), settings.patch),
        lambda: Patches.of(generator.image(recipe), settings.patch).without_background(settings),
        rounds=7,
    )
    report(f"Generating and patching {mask.shape}, faster than literally", measured, at_least=10)


def compare_memory() -> None:
    """With a model of two weights: the published one's own memory does not grow with the images."""
    command = [sys.executable, "-m", __spec__.name]
    report(
        "Peak memory of a full-size scenario", [peak_megabytes([*command, 24])], " MB", at_most=2000
    )
    # Of one size, since the largest image sets the peak.
    few, many = (peak_megabytes([*command, shapes, 3000]) for shapes in (2, 20))
    report("Peak memory with ten times the images", [many / few], at_most=1.3)


def measure_scoring(folder: Path) -> None:
    spent = {"model": 0.0, "scoring": 0.0}

    def timed(owner: object, name: str, account: str) -> None:
        def call(*arguments: object, **options: object) -> object:
            started = time.perf_counter()
            result = original(*arguments, **options)
            spent[account] += time.perf_counter() - started
            return result

        original = getattr(owner, name)
        setattr(owner, name, call)

    timed(Trainer, "train", "model")
    timed(experiment, "verdicts", "model")
    timed(experiment.Experiment, "maps", "scoring")
    timed(experiment.Tally, "add", "scoring")
    miso.run("EVP", profile="quick", config={"shapes": 4}, output=folder)
    share = 100 * spent["scoring"] / spent["model"]
    report("Stitching and scoring, of the quick model's time", [share], "%", at_most=10)


if len(sys.argv) > 1:
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, 2))
    sides = {"sides": [int(sys.argv[2])] * 2} if sys.argv[2:] else {}
    miso.run("EVP", model=model, config={"shapes": int(sys.argv[1]), "epochs": 1} | sides)
else:
    with scratch_home() as scratch:
        compare_generators()
        compare_memory()
        measure_scoring(scratch)
