"""The recommendation on tables with a known truth. Nothing was tuned on these seeds."""

import sys
from collections import defaultdict
from itertools import product

import numpy as np

import histopick
from histopick.selection.selecting import make_selection
from perf.timing import seconds
from tools.targets import report
from validation import simulation
from validation.simulation import EPOCHS, against_the_truth, as_table, simulate
from validation.trials import in_parallel, print_means

RUNS, FLAT_RUNS, NOISE = 1200, 200, 0.01
FIRST_SEED = int(sys.argv[1]) if len(sys.argv) > 1 else 60_000  # tune on those below 10,000
KINDS = {"typical": "peaking", "early": "peaking", "late": "peaking", "collapse": "collapsing"}


def measure(seed: int) -> tuple[str, dict[str, float]]:
    run = simulate(seed)
    selection = make_selection(as_table(run.table), assess=False)
    row = against_the_truth(selection.recommended, EPOCHS, run.quality)
    paper = {"paper's": run.regret(selection.picks["all_round"].epoch)}
    return KINDS.get(run.family, run.family), paper | row


def measure_flat(case: tuple[int, int, int]) -> dict[str, float]:
    table = as_table(simulation.flat(*case, NOISE))
    recommended = make_selection(table).recommended
    return {"clear": recommended.verdict == "clear", "gain": recommended.gain / NOISE}


def mean(rows: list[dict[str, float]], key: str) -> float:
    return np.mean([row[key] for row in rows])


def report_coverage(rows: dict[str, list[dict[str, float]]]) -> None:
    for kind, key in product(("rising", "peaking", "collapsing"), ("interval", "tied")):
        title, share = f"On {kind} runs, `{key}` holds the truth", [100 * mean(rows[kind], key)]
        report(title, share, "%", at_least=85, at_most=98 if kind == "peaking" else None)


if __name__ == "__main__":
    runs = defaultdict(list)
    for kind, row in in_parallel(measure, range(FIRST_SEED, FIRST_SEED + RUNS)):
        runs[kind].append(row)
    print_means(runs)
    ratio = mean(runs["peaking"], "regret") / mean(runs["peaking"], "paper's")
    report("Regret on runs that peak, over the paper's", [ratio], at_most=0.5)
    report("`clear` there", [100 * mean(runs["peaking"], "clear")], "%", at_least=80)
    report_coverage(runs)

    seeds = range(FIRST_SEED, FIRST_SEED + FLAT_RUNS)
    flats = {
        f"flat, {tasks} × {length}": in_parallel(measure_flat, [(s, tasks, length) for s in seeds])
        for tasks, length in product((1, 2, 6), (6, 20, 56))
    }
    print_means(flats)
    clear, gain = (max(mean(rows, key) for rows in flats.values()) for key in ("clear", "gain"))
    report("`clear` on flat runs, at the worst size", [100 * clear], "%", at_most=5)
    report("Their mean gain over one score's noise, at the worst size", [gain], at_most=0.25)

    table = simulate(FIRST_SEED).table
    times = [seconds(lambda: histopick.select(table)) for _ in range(5)]
    report("A selection on 56 checkpoints", times, " s", at_most=1)
