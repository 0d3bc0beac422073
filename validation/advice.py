"""The paper's pick with smoothing, a budget or advice to stop, on simulated runs.

Nothing was tuned on these seeds.
"""

import sys
from collections import defaultdict

import numpy as np

import histopick
from histopick.selection.advice import LEAST_CHECKPOINTS, advise
from histopick.selection.curves import Curves
from histopick.selection.posterior import posterior_of
from histopick.selection.selecting import make_selection
from tools.targets import report
from validation.simulation import BENCHMARKS, EPOCHS, FAMILIES, PEAKING, Run, as_table, simulate
from validation.trials import in_parallel, print_means

RUNS, BUDGET = 200, 10
FIRST_SEED = int(sys.argv[1]) if len(sys.argv) > 1 else 60_000  # tune on those below 10,000


def plain_pick(columns: dict[str, np.ndarray]) -> int:
    return make_selection(as_table(columns), assess=False).picks["all_round"].epoch


def pick_on_a_budget(run: Run) -> int:
    table = run.table | {name: np.full(len(EPOCHS), np.nan) for name in BENCHMARKS}
    while epochs := histopick.suggest(table, BUDGET):
        for name in BENCHMARKS:
            table[name] = np.where(np.isin(EPOCHS, epochs), run.table[name], table[name])
    return plain_pick(table)


def checkpoints_until_told_to_stop(run: Run) -> int:
    counts = range(LEAST_CHECKPOINTS, len(EPOCHS))
    advice = ((n, advise(posterior_of(Curves(as_table(run.until(n)))))) for n in counts)
    return next((n for n, each in advice if each.stop), len(EPOCHS))


def measure(run: Run) -> dict[str, float]:
    pick, stop = histopick.select(run.table).picks["all_round"], checkpoints_until_told_to_stop(run)
    return {
        "final": run.regret(EPOCHS[-1]),
        "plain": run.regret(pick.epoch),
        "smooth": run.regret(histopick.select(run.table, smooth=True).picks["all_round"].epoch),
        "budget": run.regret(pick_on_a_budget(run)),
        "stopped": run.regret(plain_pick(run.until(stop))),
        "saved": 1 - stop / len(EPOCHS),
        "told": stop < len(EPOCHS),
        "held": min(map(run.regret, pick.confidence.tied)) < 1e-12,
        "tied": len(pick.confidence.tied),
    }


def mean(key: str, families: tuple[str, ...] = FAMILIES) -> float:
    return np.mean([row[key] for family in families for row in rows[family]])


rows, runs = defaultdict(list), [*map(simulate, range(FIRST_SEED, FIRST_SEED + RUNS))]
for simulated, row in zip(runs, in_parallel(measure, runs), strict=True):
    rows[simulated.family].append(row)
print_means(rows)

report("Regret with --smooth, over the paper's", [mean("smooth") / mean("plain")], at_most=0.5)
report("Regret that a budget of 10 adds", [mean("budget") - mean("plain")], "", at_most=0.0005)
report(
    "Epochs that advice saves, on runs that peak", [100 * mean("saved", PEAKING)], "%", at_least=20
)
extra = mean("stopped", PEAKING) - mean("plain", PEAKING)
report("Regret that it adds there", [extra], "", at_most=0.003)
report("Rising runs that are told to stop", [100 * mean("told", ("rising",))], "%", at_most=10)
for bound in ({"at_least": 85}, {"at_most": 97}):
    report(
        f"Sets of {mean('tied'):.1f} ties that hold the best", [100 * mean("held")], "%", **bound
    )
