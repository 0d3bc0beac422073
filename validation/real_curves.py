"""Real runs, scored on several tasks: half of the tasks choose a checkpoint, and the rest judge it.

The rule's constants were set on every other run of each family, so the rest are shown apart.
"""

import math
from itertools import combinations
from pathlib import Path

import numpy as np

from histopick.schemas.selections import TableOptions
from histopick.selection.curves import Curves
from histopick.selection.dual_metric import first_best, min_max
from histopick.selection.posterior import Posterior
from histopick.selection.recommendation import recommend
from histopick.tables.reading import read_table
from histopick.tables.table import complete_rows
from tools.folders import real_data
from tools.targets import report
from validation.trials import in_parallel, print_means

SPLITS = 100
LEAST_GAIN = {"pathology": 0.1, "vision": -0.1, "pythia": 0.25, "bigscience": -0.1, "olmo": -0.1}


def choosers(tasks: int) -> list[list[int]]:
    """Every way to take half of the tasks, and at least three; or a sample, if there are many."""
    size, random = max(3, tasks // 2), np.random.default_rng(1)
    if math.comb(tasks, size) <= SPLITS:
        return [list(each) for each in combinations(range(tasks), size)]
    return [random.permutation(tasks)[:size].tolist() for _ in range(SPLITS)]


def judged(file: Path) -> dict[str, float]:
    """In points, over the last checkpoint. With no rank metric, the paper's is its last step."""
    header = file.read_text().partition("\n")[0].split(",")[1:]
    table = read_table(file, TableOptions(other=[c for c in header if not c.endswith("_stderr")]))
    tasks, curves = table.benchmarks(), Curves(table)
    rows = complete_rows(tasks)
    scores = np.array([task.values for task in tasks])
    gains = []
    for choose in choosers(len(tasks)):
        ours = recommend(Posterior(curves, [tasks[n] for n in choose], rows)).epoch
        papers = rows[first_best(min_max(scores[choose][:, rows].T).sum(axis=1))]
        judges = 100 * np.delete(scores, choose, axis=0).mean(axis=0)
        gains.append(judges[[table.epochs.index(ours), papers]] - judges[rows[-1]])
    ours, papers = np.transpose(gains)
    return {
        "gain": ours.mean(),
        "lose 1": (ours <= -1).mean(),
        "paper gain": papers.mean(),
        "lose 1 ": (papers <= -1).mean(),
    }


if __name__ == "__main__":
    for family, least in LEAST_GAIN.items():
        runs = in_parallel(judged, sorted((real_data() / "curves" / family).glob("*.csv")))
        assert runs, f"HISTOPICK_TEST_DATA has no curves/{family}"
        halves = {family: runs, "  tuned on": runs[::2], "  not tuned on": runs[1::2]}
        print_means({name: half for name, half in halves.items() if half})
        gain, losses = (np.mean([run[key] for run in runs]) for key in ("gain", "lose 1"))
        report(f"Gain on {family}", [gain], " points", at_least=least)
        report("Choices that lose a point or more", [100 * losses], "%", at_most=5)
