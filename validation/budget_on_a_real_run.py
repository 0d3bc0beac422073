"""`--budget auto` beside the full evaluation, on a tiny DINO that is trained on Kather's tiles.

Forward passes are counted in the features that an evaluation leaves in an empty home.
"""

import math
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import histopick
from histopick.schemas.selections import Recommendation
from histopick.schemas.suites import Budget
from tools.folders import KATHER, kept_folder, real_data, scratch_home
from tools.targets import report
from validation.learning import trained

EPOCHS, SEEDS = 60, (2, 3, 4)  # 0 and 1 were looked at while the search was made


class Outcome(NamedTuple):
    best: Recommendation
    passes: int
    seconds: float


def checkpoints(tiles: Path) -> Path:
    if not (folder := kept_folder() / "kather-run").exists():
        with scratch_home(), histopick.Client() as client:
            run, _ = trained(client, str(tiles), epochs=EPOCHS, save_every=1)
            for epoch in range(1, EPOCHS + 1):
                place = folder.with_suffix(".partial") / f"epoch{epoch}"
                histopick.export(run.name, place, epoch=epoch, client=client)
        folder.with_suffix(".partial").rename(folder)
    return folder


def evaluated(home: Path, seed: int, budget: Budget, tiles: Path | None) -> Outcome:
    """Evaluate the run, and count all the passes that this home has made."""
    run, benchmarks = kept_folder() / "kather-run", {"crc": real_data() / KATHER}
    started, options = time.monotonic(), {"profile": "quick", "config": {"seed": seed}}
    best = histopick.evaluate(
        run, f"{seed}", tiles, benchmarks, budget=budget, **options
    ).recommended
    seconds, features = time.monotonic() - started, home.glob("home/cache/embeddings/**/*.npy")
    passes = sum(math.prod(np.load(file, mmap_mode="r").shape[:-1]) for file in features)
    print(f"    {seed=} {budget=}: epoch {best.epoch}, {passes:,} passes, {seconds:.0f} s")
    print(f"        {len(best.tied)} tied", flush=True)
    return Outcome(best, passes, seconds)


if __name__ == "__main__":  # the loader's process imports this module
    checkpoints(tiles := real_data() / KATHER)
    autos = []
    for seed in SEEDS:
        with scratch_home() as home:
            autos.append(evaluated(home, seed, "auto", tiles))
    with scratch_home() as home:
        # A full evaluation's cost is the same for every seed, and rank metrics move no tie.
        fulls = [evaluated(home, seed, 0, tiles if seed == SEEDS[0] else None) for seed in SEEDS]
    passes, seconds = fulls[0].passes, fulls[0].seconds
    report(
        "Its forward passes, over the full one's", [a.passes / passes for a in autos], at_most=0.1
    )
    report("Its wall time, over the full one's", [a.seconds / seconds for a in autos], at_most=1)
    agreeing = sum(a.best.epoch in full.best.tied for a, full in zip(autos, fulls, strict=True))
    report("Seeds on which its choice is among the full one's ties", [agreeing], "", at_least=3)
