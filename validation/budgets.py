"""`--budget auto` on simulated runs, and on the long real ones. Nothing was tuned on these."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from histopick.selection.selecting import make_selection
from tools.folders import real_data
from tools.targets import report
from validation.shapes import EPOCHS, KINDS, SHAPES, searched, simulate
from validation.simulated_runs import mean
from validation.simulation import against_the_truth, as_table
from validation.trials import in_parallel, print_means

RUNS, FIRST_SEED = 100, 70_000  # tune on seeds below 10,000


def measure(case: tuple[str, int]) -> dict[str, float]:
    table, truth = simulate(*case)
    recommended, share = searched(table)
    row = against_the_truth(recommended, EPOCHS, truth)
    return {
        "measured": 100 * share,
        "regret": 100 * row["regret"],
        "interval": 100 * row["interval"],
    }


def measure_real(file: Path) -> dict[str, float]:
    rows = np.genfromtxt(file, delimiter=",", names=True)
    epoch, *tasks = (name for name in rows.dtype.names if not name.endswith("_stderr"))
    scores = {f"task{number}_acc": rows[name] for number, name in enumerate(tasks)}
    is_whole = np.isfinite(means := np.mean([*scores.values()], axis=0))
    table = {
        name: own[is_whole] for name, own in ({"epoch": rows[epoch].astype(int)} | scores).items()
    }
    full, (auto, share) = make_selection(as_table(table), assess=False).recommended, searched(table)
    by_epoch = dict(zip(table["epoch"], 100 * means[is_whole], strict=True))
    return {"measured": 100 * share, "lost": by_epoch[full.epoch] - by_epoch[auto.epoch]}


if __name__ == "__main__":
    seeds, kinds = range(FIRST_SEED, FIRST_SEED + RUNS), defaultdict(list)
    runs = {shape: in_parallel(measure, [(shape, seed) for seed in seeds]) for shape in SHAPES}
    print_means(runs)
    for shape, rows in runs.items():
        kinds[next((kind for kind in KINDS if kind in shape), "other")] += rows
        most = 0.5 if "narrow" in shape else 0.1
        report(f"Regret on `{shape}`", [mean(rows, "regret")], " points", at_most=most)
    most = max(mean(rows, "measured") for rows in runs.values())
    report("Checkpoints measured, on the costliest shape", [most], "%", at_most=12)
    for kind, rows in kinds.items():
        report(f"Intervals that hold, on {kind} runs", [mean(rows, "interval")], "%", at_least=85)

    for family in ("olmo", "bigscience"):
        rows = in_parallel(measure_real, sorted((real_data() / "curves" / family).glob("*.csv")))
        print_means({family: rows})
        report(f"Lost against the full run on {family}", [mean(rows, "lost")], " points", at_most=0)
