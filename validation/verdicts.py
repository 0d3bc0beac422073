"""Simulated sweeps of eight runs: how often a winner is declared, and how the time grows."""

from functools import partial
from typing import Any

import numpy as np

import histopick
from perf.timing import ratios
from tools.targets import report
from validation.trials import in_parallel

NOISE, SWEEPS = 0.01, 400
# Checkpoints of a run, seeds, and whether the scores state their standard error.
KINDS = {
    "one checkpoint": (1, 1, True),
    "20 checkpoints": (20, 1, True),
    "20 checkpoints and no stated error": (20, 1, False),
    "5 seeds, whose luck lasts": (10, 5, False),
}


def sweep(seed: int, kind: str, lead: float, runs: int = 8, alike: int = 8) -> dict[str, dict]:
    """Run 0 leads by `lead` standard errors of the difference of two runs' scores."""
    (checkpoints, seeds, is_stated), random = KINDS[kind], np.random.default_rng(seed)
    epochs, tables = np.arange(1, checkpoints + 1), {}
    curve = 0.8 - 0.3 * (epochs / checkpoints - random.uniform(0.5, 1.1)) ** 2
    for run in range(runs):
        noise = random.normal(0, NOISE, (seeds, checkpoints))
        if seeds > 1:
            noise = np.sqrt(seeds) * (0.6 * noise + 0.8 * random.normal(0, NOISE, (seeds, 1)))
        level = lead * np.sqrt(2) * NOISE * (run == 0) - 0.1 * (run >= alike)
        table = {"epoch": np.tile(epochs, seeds), "crc_f1": (curve + level + noise).ravel()}
        table |= {"seed": np.arange(seeds).repeat(checkpoints)} if seeds > 1 else {}
        table |= {"crc_f1_stderr": [NOISE] * checkpoints} if is_stated else {}
        tables[f"run{run}"] = table
    return tables


def winner(seed: int, **design: Any) -> str | None:
    best = histopick.select(sweep(seed, **design)).recommended
    return best.run if best.verdict == "clear" else None


def declared(**design: Any) -> list[str | None]:
    return in_parallel(partial(winner, **design), range(SWEEPS))


def main() -> None:
    for kind in KINDS:
        false = np.mean([run is not None for run in declared(kind=kind, lead=0)])
        report(f"{kind}: a winner among alike runs", [100 * false], "%", at_most=5)
        right = declared(kind=kind, lead=3).count("run0") / SWEEPS
        report(f"{kind}: the right one", [100 * right], "%", at_least=80)
        weaker = declared(kind=kind, lead=3 / np.sqrt(2)).count("run0") / SWEEPS
        pair = np.mean([run is not None for run in declared(kind=kind, lead=0, alike=2)])
        print(f"    {weaker:.0%} with a lead of three errors of one score; {pair:.0%} of two alike")

    random, epochs = np.random.default_rng(0), np.arange(100)
    tables = {
        f"run{run}": {"epoch": epochs}
        | {f"task{n}_f1": 0.7 + epochs / 1000 + random.normal(0, NOISE, 100) for n in range(3)}
        for run in range(50)
    }
    few = dict([*tables.items()][:5])
    times = ratios(lambda: histopick.select(tables), lambda: histopick.select(few), 3)
    report("A verdict on 50 runs of 100 checkpoints, over one on 5", times, at_most=12)


if __name__ == "__main__":
    main()
