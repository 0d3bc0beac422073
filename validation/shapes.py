"""Simulated runs of 100 checkpoints and three benchmarks, and a search on them."""

from collections.abc import Callable

import numpy as np

from histopick.schemas.selections import Recommendation
from histopick.selection.budget import Search
from histopick.selection.curves import Curves
from histopick.selection.posterior import posterior_of
from histopick.selection.recommendation import recommend
from validation.simulation import as_table

EPOCHS, HEIGHT, NOISE = np.arange(1, 101), 0.03, 0.004
KINDS = ("peak", "collapse", "flat")  # words of the shapes' names


def bump(at: float, width: float) -> np.ndarray:
    return np.exp(-(((EPOCHS - at) / width) ** 2))


def collapse(at: float) -> np.ndarray:
    return np.where(at > EPOCHS, EPOCHS / at, -10)


# Each is given a generator, and rises by about 1.
SHAPES: dict[str, Callable[[np.random.Generator], np.ndarray]] = {
    "falls": lambda _: 1 - EPOCHS / 100,
    "narrow peak at 8": lambda _: bump(8, 3),
    "peak at 17": lambda _: bump(17, 10),
    "broad peak at 40": lambda _: bump(40, 30),
    "collapse at 70": lambda _: collapse(70),
    "rises": lambda _: EPOCHS / 100,
    "flat": lambda _: 0 * EPOCHS,
    "peak anywhere": lambda random: bump(random.uniform(15, 90), random.uniform(20, 40)),
    "collapse anywhere": lambda random: collapse(random.uniform(30, 95)),
    "climbs and sags": lambda random: (
        -8 * np.exp(-EPOCHS / random.uniform(3, 12)) - (EPOCHS / 100) ** 2
    ),
    "levels off": lambda random: -8 * np.exp(-EPOCHS / random.uniform(5, 30)),
    "two peaks": lambda random: 0.6 * bump(12, 10) + bump(random.uniform(45, 75), 22),
}


def simulate(shape: str, seed: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return a run's whole table, and its true mean score."""
    random = np.random.default_rng(seed)
    truth = 0.8 + HEIGHT * SHAPES[shape](random)
    scores = {f"{name}_f1": random.normal(truth, NOISE) for name in ("crc", "bach", "mhist")}
    return {"epoch": EPOCHS} | scores, truth


def searched(table: dict[str, np.ndarray]) -> tuple[Recommendation, float]:
    """Measure as `--budget auto` does. Return the answer, and the share that was measured."""
    epochs, is_measured = table["epoch"], np.zeros(len(table["epoch"]), bool)
    while True:
        known = {name: np.where(is_measured, own, np.nan) for name, own in table.items()}
        so_far = as_table(known | {"epoch": epochs})
        if not (chosen := Search(so_far, epochs).next_round("auto")):
            return recommend(posterior_of(Curves(so_far))), is_measured.mean()
        is_measured |= np.isin(epochs, chosen)
