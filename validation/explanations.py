"""`explain` on runs whose truth is known: its verdicts, its gaps, its advice and its losses.

Its constants were set on seeds below 10,000. The last two parts fit real heads, on DINOv2's
features of the Kather tiles.
"""

from dataclasses import replace
from itertools import product

import numpy as np
import torch

from histopick.methods.linear import linear_probe
from histopick.schemas.common import Position
from histopick.schemas.datasets import Index
from histopick.schemas.explanations import BenchmarkQuality
from histopick.scores.outcome import Outcome
from histopick.selection.curves import Curves
from histopick.selection.losses import Paired, losses_in, merit_of
from histopick.selection.signal import quality_of
from histopick.tables.companions import noise_columns
from tools.targets import report
from validation.drifting_features import MEMORY, SETTINGS, WIDTH, kather_population
from validation.signals import FIRST_SEED, FLAT, SHAPES, judged
from validation.simulation import as_table
from validation.trials import in_parallel, print_means

TRIALS, LENGTHS = 100, (12, 20, 56)
TRAINING_TILES, PATIENTS, TILES_EACH, CHECKPOINTS, RUNS = 600, 20, 10, 8, 30
STRENGTH, PLANTED = 0.9, 0.6  # of the features' noise; the share of one class's features that goes


def verdicts(case: tuple[str, int, bool]) -> list[dict[str, float]]:
    return [judged(*case, FIRST_SEED + trial) for trial in range(TRIALS)]


def outcomes(
    seed: int, patients: int, count: int, planted: float = 0
) -> tuple[Index, list[Outcome]]:
    """Score equally good checkpoints. Each patient has a stain of their own, and a site."""
    random = np.random.default_rng([seed, patients])
    groups = np.arange(TRAINING_TILES + patients * TILES_EACH) // TILES_EACH
    tiles = random.integers(len(population.labels), size=len(groups))
    index = Index(
        paths=[""] * len(groups),
        labels=(labels := population.labels[tiles]).tolist(),
        splits=["train" if n < TRAINING_TILES else "test" for n in range(len(groups))],
        groups=[f"patient {group}" for group in groups],
        sites=[f"site {group % 4}" for group in groups],
    )

    def draw() -> np.ndarray:
        stains = random.normal(size=(groups[-1] + 1, WIDTH))[groups]
        return 0.4 * stains + 0.9 * random.normal(size=stains.shape)

    noise, found = draw(), []
    for place in range(count):
        noise = MEMORY * noise + (1 - MEMORY**2) ** 0.5 * draw()
        signal = population.components[tiles]
        if place == count - 1 and planted:  # those tiles come to look like any other
            hit = (labels == victim(seed)) & (random.random(len(tiles)) < planted)
            signal[hit] = random.permutation(signal)[hit]
        features = (signal + STRENGTH * noise).astype(np.float32)
        found.append(linear_probe(features, index, SETTINGS, seed))
    return index, found


def victim(seed: int) -> str:
    return str((classes := np.unique(population.labels))[seed % len(classes)])


def flat_run(case: tuple[int, int]) -> tuple[BenchmarkQuality, np.ndarray]:
    found = outcomes(*case, CHECKPOINTS)[1]
    scores = np.array([outcome.scores["f1"] for outcome in found])
    resampled, repeated = (
        np.transpose([getattr(o, k) for o in found]) for k in ("resampled", "repeated")
    )
    columns = {"probe_f1": scores} | noise_columns("probe_f1", scores, resampled, repeated)
    table = as_table({"epoch": np.arange(CHECKPOINTS)} | columns)
    column = table.columns["probe_f1"] = replace(
        table.columns["probe_f1"], resampled=resampled, repeated=repeated
    )
    return quality_of(Curves(table), column), scores


def named(case: tuple[int, float]) -> dict[str, float]:
    index, (before, after) = outcomes(case[0], 4 * PATIENTS, 2, case[1])
    merits = merit_of(before.samples, "f1", 1), merit_of(after.samples, "f1", 1)
    paired = Paired(
        "probe", 1, index, before.details["classes"], before.samples, after.samples, merits
    )
    names = [loss.name for loss in losses_in([paired], Position("epoch", 0)).parts]
    return {"any": bool(names), "planted": victim(case[0]) in names}


def percent(rows: list[dict[str, float]], key: str) -> float:
    return 100 * float(np.mean([row[key] for row in rows]))


cases = [*product(SHAPES, LENGTHS, (False, True))]
results = dict(zip(cases, in_parallel(verdicts, cases), strict=True))
print_means({f"{s}, {n}{', stderr' * known}": rows for (s, n, known), rows in results.items()})
for count in LENGTHS:
    flat, moving = (
        [
            row
            for (s, n, _), rows in results.items()
            if n == count and (s in FLAT) == is_flat
            for row in rows
        ]
        for is_flat in (True, False)
    )
    report(
        f"All noise, called informative, of {count}", [percent(flat, "informative")], "%", at_most=5
    )
    report(
        f"Signal of twice the noise, of {count}", [percent(moving, "informative")], "%", at_least=90
    )
    report(
        f"A `detectable` gap is found, of {count}", [percent(flat + moving, "found")], "%", 70, 90
    )

torch.set_num_threads(1)
population = kather_population()
seeds = range(FIRST_SEED, FIRST_SEED + RUNS)
few = in_parallel(flat_run, [(seed, PATIENTS) for seed in seeds])
advised = [q.remedy for q, _ in few if q.remedy and q.remedy.more == "patients"]
times = int(np.median([remedy.times for remedy in advised]))
many = in_parallel(flat_run, [(seed, times * PATIENTS) for seed in seeds])
real = [np.sqrt(np.mean([scores.var(ddof=1) for _, scores in runs])) for runs in (few, many)]
predicted = np.sqrt(np.mean([r.noise**2 for r in advised if r.times == times]))
print(f"    ({len(advised)} of {RUNS} runs ask for patients; {times} times as many take the noise")
print(f"    from {real[0]:.4f} to {real[1]:.4f}, where {predicted:.4f} was predicted)")
report("The noise with more patients, over the prediction", [real[1] / predicted], "×", 0.7, 1.3)

trials = range(FIRST_SEED, FIRST_SEED + TRIALS)
with_a_loss, without = (in_parallel(named, [(n, p) for n in trials]) for p in (PLANTED, 0))
report("A planted loss is named", [percent(with_a_loss, "planted")], "%", at_least=90)
report("With none planted, one is named", [percent(without, "any")], "%", at_most=10)
