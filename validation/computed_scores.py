"""The recommendation on scores that histopick computes, with a known truth.

The features are DINOv2's, of the Kather tiles. Nothing was tuned on these seeds.
"""

import numpy as np
import torch

from histopick.selection.selecting import make_selection
from tools.targets import report
from validation.drifting_features import CHECKPOINTS, STRENGTHS, kather_population, strengths_of
from validation.simulated_runs import FIRST_SEED, mean, report_coverage
from validation.simulation import against_the_truth
from validation.trials import in_parallel, print_means

RUNS = {"rising": 30, "peaking": 80, "faint": 30, "collapsing": 60, "flat": 40}


def true_score(strength: float) -> float:
    return tiles.true_score(strength)


def measure(case: tuple[str, int]) -> dict[str, float]:
    strengths = strengths_of(*case)
    recommended = make_selection(tiles.measured(strengths, case[1])).recommended
    truth = np.interp(strengths, STRENGTHS, truths)
    return against_the_truth(recommended, np.arange(1, CHECKPOINTS + 1), truth)


torch.set_num_threads(1)
tiles = kather_population()
truths = in_parallel(true_score, STRENGTHS)
runs = {
    family: in_parallel(measure, [(family, FIRST_SEED + n) for n in range(count)])
    for family, count in RUNS.items()
}
print_means(runs)
report_coverage(runs)
report("`clear` on flat runs", [100 * mean(runs["flat"], "clear")], "%", at_most=5)
