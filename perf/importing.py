"""`metrics import` of a large table, beside `select` on it."""

import itertools

import numpy as np
import pandas

from perf.commands import timed
from perf.timing import ratios
from tools.folders import scratch_home
from tools.targets import report

ROWS = 10_000

with scratch_home() as folder:
    random, runs = np.random.default_rng(0), itertools.count()
    names = ["rankme", "crc_f1", "bach_f1", "monuseg_aji", *(f"logged{n}" for n in range(48))]
    table = pandas.DataFrame(random.random((ROWS, len(names))).round(5), columns=names)
    table.rename_axis("epoch").to_csv(file := folder / "table.csv")
    times = ratios(
        lambda: timed(folder / "home", "metrics", "import", f"run{next(runs)}", file),
        lambda: timed(folder / "home", "select", file),
        rounds=3,
    )
    report(f"Importing {ROWS:,} rows of 53 columns, over selecting from them", times, at_most=3)
