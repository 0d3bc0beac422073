"""The L2 search beside cold fits, and the slide task's memory as the slides grow tenfold."""

import sys
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

from histopick.methods.logistic import path
from histopick.methods.slide import BagsOnDisk, slide_probe
from histopick.schemas.datasets import Index
from histopick.schemas.settings import LogisticSettings, SlideSettings
from perf.footprint import peak_megabytes
from perf.timing import ratios
from tools.folders import scratch_home
from tools.targets import report

CLASSES, WIDTH, BAG_TILES = 5, 384, 5000
random = np.random.default_rng(0)


def compare_searches() -> None:
    """The features' spectrum falls as a trained encoder's does, with an α of 1.5."""
    labels, settings = random.integers(CLASSES, size=60_000), LogisticSettings()
    white = (
        random.normal(size=(len(labels), WIDTH))
        + 0.12 * random.normal(size=(CLASSES, WIDTH))[labels]
    )
    mixing = np.arange(1, WIDTH + 1)[:, None] ** -0.75 * random.normal(size=(WIDTH, WIDTH))
    features = scale(white @ mixing).astype(np.float32)
    measured = ratios(
        lambda: [
            LogisticRegression(C=1 / strength, max_iter=settings.iterations).fit(features, labels)
            for strength in settings.strengths
        ],
        lambda: list(path(features, labels, CLASSES, settings)),
        rounds=1,  # the cold fits take minutes
    )
    report("The L2 search on 60,000 × 384, faster than cold fits", measured, at_least=3)


def learn_from(folder: Path, slides: int) -> None:
    bags = BagsOnDisk([(folder / f"{n}.npy").absolute for n in range(slides)])
    index = Index(paths=[""] * slides, labels=["a", "b"] * (slides // 2))
    slide_probe(bags, index, SlideSettings(splits=1, epochs=1, weight_decays=[0]), seed=0)


def compare_memory(folder: Path) -> None:
    for n in range(300):
        np.save(folder / f"{n}.npy", random.normal(size=(BAG_TILES, WIDTH)).astype(np.float16))
    few, many = (
        peak_megabytes([sys.executable, "-m", __spec__.name, folder, n]) for n in (30, 300)
    )
    print(f"    ({many:.0f} MB and {few:.0f} MB)")
    report(
        "The slide task's peak memory on 300 slides, over that on 30", [many / few], at_most=1.15
    )


if len(sys.argv) > 1:
    learn_from(Path(sys.argv[1]), int(sys.argv[2]))
else:
    compare_searches()
    with scratch_home() as scratch:
        compare_memory(scratch)
