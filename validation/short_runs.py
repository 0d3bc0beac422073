"""Real fine-tuning runs of six checkpoints: one seed chooses, and its recipe's others judge.

The runs that have a single seed served for tuning, and are left out.
"""

from collections import defaultdict

import numpy as np

from histopick.selection.selecting import make_selection
from tools.folders import real_data
from tools.targets import report
from validation.simulation import as_table

recipes, gains = defaultdict(list), []
for file in sorted((real_data() / "curves/fine_tuning").glob("*.csv")):
    recipes[file.stem.rpartition("-")[0]].append(np.loadtxt(file, delimiter=",", skiprows=1))
for seeds in (seeds for seeds in recipes.values() if len(seeds) > 1):
    for own in seeds:
        table = {"epoch": own[:, 0].astype(int), "sites_ri": own[:, 1], "centres_acc": own[:, 2]}
        best = make_selection(as_table(table), assess=False).recommended
        judges = [
            dict(zip(o[:, 0], o[:, 1:].mean(axis=1), strict=True)) for o in seeds if o is not own
        ]
        changes = [j[best.epoch] - j[best.final_epoch] for j in judges if best.final_epoch in j]
        gains.append(100 * np.mean(changes))
report(f"Gain on {len(gains)} short runs", [np.mean(gains)], " points", at_least=0.35)
