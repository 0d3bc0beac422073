"""Runs of computed scores with a known truth, made from one encoder's features of real tiles.

A checkpoint is those features plus noise, whose strength falls and rises as the run gets better
and worse. The tiles stand for a whole population. The benchmark gets a sample of them, drawn with
replacement, and a checkpoint's true score is that of many heads on a far larger sample.
"""

import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from sklearn.decomposition import PCA

from histopick.datasets.splits import Partition
from histopick.methods.linear import linear_probe, predict
from histopick.schemas.datasets import Index
from histopick.schemas.settings import DEFAULT_REPEATS, LinearSettings
from histopick.scores.classification import weighted_f1
from histopick.tables.companions import noise_columns
from histopick.tables.table import ScoreTable, Stated, make_columns
from tools.folders import KATHER, kept_folder, real_data

CHECKPOINTS, SAMPLE, WIDTH = 12, 800, 24
MEMORY = 0.8  # the correlation of a tile's noise from one checkpoint to the next
TRUTH_HEADS, TRUTH_TILES = 40, 4000
# One decay and a short training, since thousands of heads are fitted.
SETTINGS = LinearSettings(
    repeats=DEFAULT_REPEATS, weight_decays=[1e-4], epochs=4, learning_rate=1e-2
)

_TIME = np.linspace(0, 1, CHECKPOINTS)
_RISE = 0.45 + 0.5 * (1 - _TIME) ** 2
# The noise's strength at each checkpoint, given where in the run a peak would lie.
NOISE = {
    "rising": lambda _: _RISE,
    "peaking": lambda peak: 0.45 + 1.0 * (_TIME - peak) ** 2,
    "faint": lambda peak: 0.45 + 0.2 * (_TIME - peak) ** 2,  # about twice a score's noise
    "collapsing": lambda peak: np.where(peak + 0.25 < _TIME, 3, _RISE),
    "flat": lambda _: np.full(CHECKPOINTS, 0.6),
}
STRENGTHS = (0.45, 0.5, 0.6, 0.7, 0.8, 0.95, 3)  # between which true scores are interpolated


def strengths_of(family: str, seed: int) -> np.ndarray:
    return NOISE[family](np.random.default_rng([seed, 1]).uniform(0.3, 0.55))


@dataclass
class Population:
    features: np.ndarray
    labels: np.ndarray

    @cached_property
    def components(self) -> np.ndarray:
        reduced = PCA(WIDTH, random_state=0).fit_transform(self.features)
        return reduced / reduced.std()

    def measured(self, strengths: np.ndarray, seed: int) -> ScoreTable:
        """Each checkpoint's score on one sample. Odd seeds have an official test split."""
        random = np.random.default_rng(seed)
        tiles = random.integers(len(self.labels), size=SAMPLE)
        splits = ["test" if n % 5 == 0 else "train" for n in range(SAMPLE)] if seed % 2 else None
        index = Index(paths=[""] * SAMPLE, labels=self.labels[tiles].tolist(), splits=splits)
        noise, outcomes = random.normal(size=(SAMPLE, WIDTH)), []
        for strength in strengths:
            noise = MEMORY * noise + (1 - MEMORY**2) ** 0.5 * random.normal(size=noise.shape)
            features = (self.components[tiles] + 2 * strength * noise).astype(np.float32)
            outcomes.append(linear_probe(features, index, SETTINGS, seed))
        scores = np.array([outcome.scores["f1"] for outcome in outcomes])
        resampled = np.transpose([outcome.resampled for outcome in outcomes])
        repeated = np.transpose([outcome.repeated for outcome in outcomes])
        values = {"probe_f1": scores} | noise_columns("probe_f1", scores, resampled, repeated)
        return ScoreTable(list(range(1, CHECKPOINTS + 1)), make_columns(values, Stated()))

    def true_score(self, strength: float) -> float:
        random = np.random.default_rng(0)  # the same for all, so that differences are precise
        classes, labels = np.unique(self.labels, return_inverse=True)
        ends = [round(0.64 * SAMPLE), round(0.8 * SAMPLE)]
        repeats = []
        for head in range(TRUTH_HEADS):
            tiles = random.integers(len(labels), size=ends[1] + TRUTH_TILES)
            noise = random.normal(size=(len(tiles), WIDTH))
            features = (self.components[tiles] + 2 * strength * noise).astype(np.float32)
            parts = np.split(np.arange(len(tiles)), ends)
            split = Partition(classes.tolist(), labels[tiles], *parts, [], head)
            repeats.append(predict(features, split, SETTINGS))
        return np.mean([weighted_f1(r.values)(np.ones(TRUTH_TILES)) for r in repeats])


def kather_population() -> Population:
    if not (file := kept_folder() / "kather-dinov2.npz").exists():
        embed = ["embed", "hf:facebook/dinov2-small", real_data() / KATHER, "-o", file]
        subprocess.run([sys.executable, "-m", "histopick_cli", *embed], check=True)
    stored = np.load(file)
    return Population(stored["features"], np.char.partition(stored["paths"], "/")[:, 0])
