"""How much of a sweep a fast device is busy for."""

import os
import time
from pathlib import Path

import numpy as np

import histopick
from histopick._utils.devices import Device
from perf.sweep import new_checkpoint
from perf.timing import seconds
from tools.fixtures.miniatures import write_class_folders
from tools.folders import scratch_home
from tools.targets import report

CHECKPOINTS, TILES = 5, 20_000

with scratch_home() as folder, histopick.Client() as client:
    here = Path(__file__).parent
    os.environ["PYTHONPATH"] = f"{here / 'stand_in/startup'}{os.pathsep}{here.parent}"
    os.environ["STAND_IN_LOG"] = str(log := folder / "device.log")
    tiles = write_class_folders(folder / "tiles", dict.fromkeys("abcdefgh", TILES // 8))
    (run := folder / "run").mkdir()
    for _ in range(CHECKPOINTS):
        new_checkpoint(run)
    suite = {"tiles": tiles, "benchmarks": {"b": tiles}, "config": {"precision": "float32"}}
    with client.api.http.embedded.working([Device("stand-in", gpu="0")], "gpu", None):
        packing = seconds(lambda: client.run("run").set_suite(**suite))
        started = time.time()
        selection = histopick.evaluate(run, "run", client=client)
        whole = time.time() - started
    assert not selection.problems, selection.problems
    starts, spans = np.loadtxt(log).T
    lead, tail = starts[0] - started, started + whole - starts[-1]
    print(f"    ({spans.sum():.0f} of {whole:.0f} s; {lead:.0f} s before and {tail:.0f} s after)")
    print(
        f"    ({spans.sum() / (whole + packing):.1%} with the tiles' packing, of {packing:.0f} s)"
    )
    report("The device is busy for", [100 * spans.sum() / whole], "%", at_least=85)
