"""Simulated benchmarks whose signal is 0, or twice their noise."""

from statistics import NormalDist

import numpy as np

from histopick.selection.curves import Curves
from histopick.selection.signal import quality_of
from validation.simulation import as_table

FIRST_SEED = 100_000
# Each takes the time from 0 to 1, and a place in it. The first two are level after a quarter.
SHAPES = {
    "level": lambda time, at: 0 * time,
    "early rise": lambda time, at: -((1 - time / 0.2).clip(min=0) ** 2),
    "rising": lambda time, at: 1 - np.exp(-time / at),
    "peaking": lambda time, at: -((time - at) ** 2),
    "falling late": lambda time, at: -(time - at).clip(min=0),
}
FLAT = ("level", "early rise")


def judged(shape: str, count: int, is_known: bool, seed: int) -> dict[str, float]:
    """Judge one benchmark. `found` is the chance that a test at 5% finds its `detectable` gap."""
    random = np.random.default_rng([seed, count])
    noise = np.exp(random.uniform(np.log(0.002), np.log(0.02)))
    truth = SHAPES[shape](np.linspace(0, 1, count), random.uniform(0.35, 0.75))
    is_flat, late = shape in FLAT, truth[count // 4 :]
    truth = truth * noise * (4 * 10 ** random.random() if is_flat else 2 / late.std())
    scores = random.uniform(0.5, 0.85) + truth - truth[-1] + random.normal(0, noise, count)
    errors = {"task_f1_stderr": np.full(count, noise)} if is_known else {}
    table = as_table({"epoch": np.arange(count), "task_f1": scores} | errors)
    quality = quality_of(Curves(table), table.columns["task_f1"])
    return {
        "informative": quality.verdict == "informative",
        "signal": quality.signal / noise,
        "noise": quality.noise / noise,
        "found": NormalDist().cdf(quality.detectable / (2**0.5 * noise) - 1.96),
    }
