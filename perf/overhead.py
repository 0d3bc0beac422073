"""What a job costs beyond its arithmetic, and `select FILE` from start to exit."""

import subprocess
import sys

import numpy as np
import torch

import histopick
from perf.timing import seconds
from tools.fixtures.miniatures import timm_vit, write_class_folders
from tools.folders import scratch_home
from tools.targets import report

ROUNDS = 9

with scratch_home() as folder, histopick.Client() as client:
    run = client.run("overhead")
    run.set_suite(write_class_folders(folder / "tiles", {"a": 2}), rank_metrics=["rankme"])

    def add_checkpoint(epoch: int) -> float:
        torch.save(timm_vit(epoch).state_dict(), file := folder / f"{epoch}.pth")
        return seconds(lambda: (run.log_checkpoint(file), run.wait()))

    times = [add_checkpoint(epoch) for epoch in range(ROUNDS + 1)]
    assert None not in run.metrics()["rankme"]
    report("A two-tile job on a warm worker, from file to score", times[1:], " s", at_most=0.3)

    header = "epoch,rankme,lidar,alpha_req,crc_f1,mhist_f1,bach_f1,p20_aji,p40_aji,monuseg_aji"
    rows = np.column_stack([np.arange(1000), np.random.default_rng(0).random((1000, 9))])
    np.savetxt(folder / "table.csv", rows, delimiter=",", header=header, comments="")
    command = [sys.executable, "-m", "histopick_cli", "select", folder / "table.csv"]
    times = [
        seconds(lambda: subprocess.run(command, capture_output=True, check=True))
        for _ in range(ROUNDS)
    ]
    report("`select FILE` on 1,000 epochs, as a whole process", times, " s", at_most=2)
