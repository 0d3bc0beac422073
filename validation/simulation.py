"""Simulated runs of 56 checkpoints. The spreads are estimates from the paper's results table."""

from dataclasses import dataclass

import numpy as np

from histopick.schemas.selections import Recommendation
from histopick.tables.table import ScoreTable, Stated, make_columns

EPOCHS = np.arange(1, 57) * 5
# The peak, what is lost by the end, the noise, and where the peak lies as a share of the run.
BENCHMARKS = {
    "mhist_f1": (0.85, 0.03, 0.008, (0.2, 0.7)),
    "crc_f1": (0.99, 0.002, 0.002, (0.6, 0.95)),
    "bach_f1": (0.68, 0.05, 0.025, (0.5, 0.95)),
    "pannuke_20x_aji": (0.47, 0.03, 0.004, (0.2, 0.6)),
    "pannuke_40x_aji": (0.53, 0.01, 0.004, (0.2, 0.6)),
    "monuseg_aji": (0.59, 0.03, 0.008, (0.2, 0.6)),
}
RANKS = {"rankme": (60, 300), "lidar": (20, 110), "alpha_req": (2.2, 1.2)}  # at first, and at last
FAMILIES = ("typical", "early", "late", "plateau", "rising", "collapse")
PEAKING = ("typical", "early", "late", "collapse")


@dataclass(frozen=True)
class Run:
    family: str
    table: dict[str, np.ndarray]
    quality: np.ndarray  # the mean noiseless benchmark score

    def regret(self, epoch: int) -> float:
        return float(self.quality.max() - self.quality[epoch == EPOCHS][0])

    def until(self, count: int) -> dict[str, np.ndarray]:
        return {name: column[:count] for name, column in self.table.items()}


def simulate(seed: int) -> Run:
    random, family = np.random.default_rng(seed), FAMILIES[seed % len(FAMILIES)]
    time, together = EPOCHS / EPOCHS[-1], random.random()
    has_collapsed = time > (random.uniform(0.5, 0.9) if family == "collapse" else 1)
    table, truths = {"epoch": EPOCHS}, []
    for name, (peak, lost, noise, (first, last)) in BENCHMARKS.items():
        at = first + (last - first) * (together if "aji" in name else random.random())
        at = {"early": at / 2, "late": (1 + at) / 2, "rising": 1.3 + at}.get(family, at)
        climb = 0.25 * (1 - peak) * random.uniform(0.6, 1.4) + 0.02
        truth = peak - climb * (1 - time / at).clip(min=0) ** 2
        if family not in ("plateau", "rising"):
            truth -= lost * random.uniform(0.5, 1.5) * ((time - at) / (1 - at)).clip(min=0) ** 1.5
        truths.append(np.where(has_collapsed, 0.5 * peak, truth))
        table[name] = (truths[-1] + random.normal(0, noise, len(time))).clip(0, 1)
    for name, (start, end) in RANKS.items():
        level = 1 - np.exp(-time / random.uniform(0.08, 0.3)) + random.normal(0, 0.01, len(time))
        table[name] = start + (end - start) * np.where(has_collapsed, -0.2, level)
    return Run(family, table, np.mean(truths, axis=0))


def flat(seed: int, tasks: int, checkpoints: int, noise: float) -> dict[str, np.ndarray]:
    scores = np.random.default_rng(seed).normal(0.8, noise, (tasks, checkpoints))
    return {"epoch": EPOCHS[:checkpoints]} | {f"task{n}_f1": row for n, row in enumerate(scores)}


def as_table(columns: dict[str, np.ndarray]) -> ScoreTable:
    """Without the time that reading takes."""
    metrics = {name: column for name, column in columns.items() if name != "epoch"}
    return ScoreTable(columns["epoch"].tolist(), make_columns(metrics, Stated()))


def against_the_truth(
    recommended: Recommendation, epochs: np.ndarray, quality: np.ndarray
) -> dict[str, float]:
    own, (low, high) = quality[epochs == recommended.epoch][0], recommended.interval
    return {
        "regret": quality.max() - own,
        "gain": recommended.gain,
        "true gain": own - quality[-1],
        "clear": recommended.verdict == "clear",
        "interval": low - 1e-12 <= own - quality[-1] <= high + 1e-12,
        "tied": quality[np.isin(epochs, recommended.tied)].max() >= quality.max() - 1e-12,
        "ties": len(recommended.tied),
    }
