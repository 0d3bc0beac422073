"""Two workers beside one, and four shards beside none."""

import os
import subprocess
import time

from perf.commands import command, timed
from perf.sweep import new_checkpoint
from tools.fixtures.miniatures import SMALL_SAMPLES, write_class_folders, write_dino_run, write_toml
from tools.folders import scratch_home
from tools.targets import report

CHECKPOINTS, TILES, SHARDS = 3, 400, 4  # with the floor, each worker has two models

with scratch_home() as folder:
    os.environ["OMP_NUM_THREADS"] = "1"
    tiles = write_class_folders(folder / "tiles", dict.fromkeys("abcd", TILES // 4))
    config = write_toml(folder / "small.toml", **SMALL_SAMPLES)
    suite = ["--tiles", tiles, "--benchmark", f"b={tiles}", "--config", config, "--in-place"]

    (run := folder / "run").mkdir()
    for _ in range(CHECKPOINTS):
        new_checkpoint(run)
    (one, alone), (two, together) = (
        timed(folder / devices, "evaluate", run, *suite, "--devices", devices)
        for devices in ("cpu", "cpu,cpu")
    )
    assert alone["table"] == together["table"]
    print(f"    ({one:.0f} s and {two:.0f} s, as whole commands, with the same scores)")
    report("Two workers on a thread each, over one", [one / two], at_least=1.8)

    sweep = ["evaluate", write_dino_run(folder / "tiny", range(1, 13)), *suite]
    gather = [*sweep, "--results", results := folder / "results"]
    killed = subprocess.Popen(command(folder / "none", *gather, "--shard", f"1/{SHARDS}"))
    while not any(results.glob("*/*.zip")):
        time.sleep(0.01)
    killed.kill()
    print(f"    (shard 1 was killed with {len([*results.glob('*/*.zip')])} of its 12 results)")
    for number in range(SHARDS):
        timed(folder / "none", *gather, "--shard", f"{number}/{SHARDS}")
    gathered, whole = (timed(folder / n, *a)[1]["table"] for n, a in (("a", gather), ("b", sweep)))
    differing = sum(
        a != b for name in whole for a, b in zip(whole[name], gathered[name], strict=True)
    )
    report("Scores of four shards that differ from an unsharded run's", [differing], "", at_most=0)
