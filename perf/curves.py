"""What smoothing, a budget and the confidence do on real curves: a tiny encoder's, over 32 epochs.

Its argument is a folder of classes, such as the Kather tiles. There is no truth to hold them to.
"""

import sys

import numpy as np

import histopick
from histopick.wording import ranges
from perf.learning import trained
from perf.timing import scratch_home

if __name__ == "__main__":  # the loader's process imports this module
    with scratch_home(), histopick.Client() as client:
        run, _ = trained(client, tiles := sys.argv[1], epochs=32, save_every=1)
        run.set_suite(tiles, {"tiles": tiles}, rank_metrics=["rankme", "alpha_req"], budget=10)
        run.wait()
        selections = {"a budget of 10": run.select()}
        run.set_suite(budget=0)
        run.wait()
        selections |= {"all": run.select(), "smoothed": run.select(smooth=True)}
        selections["the bare table"] = histopick.select(table := run.metrics())
    print("F1 by epoch:", np.round(table["tiles_f1"], 3))
    for name, selection in selections.items():
        pick = selection.picks["all_round"]
        low, high = pick.confidence.gain["tiles_f1"]
        print(
            f"From {name}: epoch {pick.epoch}, F1 {pick.scores['tiles_f1']:.3f}, gain {low:+.3f} "
            f"to {high:+.3f}, chosen again {pick.confidence.chance:.0%}, "
            f"tied {ranges(pick.confidence.tied, table['epoch'], 20)}; {selection.advice.reason}."
        )
