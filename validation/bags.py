"""Whether the slide task finds 5% of tumour in bags of real tiles, and nothing in shuffled labels.

Its argument is the folder of the Kather tiles. A tile recurs in several bags, so this shows that
the pooling works, and not how well an encoder generalises.
"""

import subprocess
import sys

import numpy as np

from histopick.evaluation.methods import resolve
from histopick.methods.slide import slide_probe
from histopick.schemas.datasets import Index
from tools.folders import scratch_home
from tools.targets import report

SLIDES, TILES, TUMOUR = 120, 100, 5

with scratch_home() as folder:
    command = [sys.executable, "-m", "histopick_cli", "embed", "hf:facebook/dinov2-small"]
    subprocess.run([*command, sys.argv[1], "-o", folder / "tiles.npz"], check=True)
    embedded = dict(np.load(folder / "tiles.npz"))
is_tumour = np.char.find(embedded["paths"], "TUMOR") >= 0
tumour, others = (embedded["features"][part].astype(np.float16) for part in (is_tumour, ~is_tumour))
random, labels = np.random.default_rng(0), np.arange(SLIDES) % 2
bags = [
    np.vstack([random.permutation(tumour)[:count], random.permutation(others)[: TILES - count]])
    for count in TUMOUR * labels
]


def probe(labels: np.ndarray) -> tuple:
    index = Index(paths=[""] * SLIDES, labels=labels.astype(str).tolist())
    return slide_probe(bags, index, resolve("quick", {}).slide, seed=0)


outcome, attention = probe(labels)
report("AUC", [outcome.scores["auc"]], "", at_least=0.95)
shares = [100 * weights[:TUMOUR].sum() for item, weights in attention.items() if labels[item]]
print(f"    (The tumour tiles get {np.mean(shares):.0f}% of the attention)")
hits = [(w.argsort()[-TUMOUR:] < TUMOUR).sum() for item, w in attention.items() if labels[item]]
report("Tumour tiles among the five with the most attention", hits, "", at_least=4)
chance = probe(random.permutation(labels))[0].scores["auc"]
report(f"AUC with shuffled labels ({chance:.3f}), off 0.5", [abs(chance - 0.5)], "", at_most=0.1)
