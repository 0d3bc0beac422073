"""The disk, time and memory of sweeps, in place and with copies."""

import subprocess
import time
from pathlib import Path

import timm
import torch

from perf.commands import bytes_in, command, timed
from perf.footprint import peak_megabytes
from tools.fixtures.miniatures import write_class_folders
from tools.folders import scratch_home
from tools.targets import report

TILES = 32


def write_run(folder: Path, name: str, count: int) -> Path:
    state = timm.create_model(name, num_classes=0).state_dict()
    folder.mkdir()
    for epoch in range(count):
        state["cls_token"] += 0.01
        torch.save(state, folder / f"epoch{epoch}.pth")
    return folder


def one_copy(folder: Path, tiles: Path) -> None:
    run, home = write_run(folder / "large", "vit_large_patch16_224", 1), folder / "copied"
    sweep = ["evaluate", run, "--tiles", tiles, "--rank-metrics", "rankme"]
    said, peak = timed(home, *sweep, "--dry-run")[1]["disk_bytes"], 0
    with subprocess.Popen(command(home, *sweep), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, bytes_in(home))
            time.sleep(0.02)
    assert process.returncode == 0
    print(f"    (peak {peak / 1e9:.3f} GB, kept {bytes_in(home) / 1e9:.3f}, said {said / 1e9:.3f})")
    report("A copied ViT-L's peak disk, over what is kept", [peak / bytes_in(home)], at_most=1.1)
    report("The same, over what --dry-run said", [peak / said], at_most=1.1)


def many_in_place(folder: Path, tiles: Path) -> None:
    times, memory = [], []
    for count in (10, 100):
        run, home = (
            write_run(folder / f"run{count}", "vit_small_patch16_224", count),
            folder / f"{count}",
        )
        sweep = ["evaluate", run, "--tiles", tiles, "--benchmark", f"b={tiles}", "--in-place"]
        sweep += ["--rank-metrics", "rankme,alpha_req"]
        started = time.perf_counter()
        memory.append(peak_megabytes(command(home, *sweep)))
        times.append(time.perf_counter() - started)
    print(f"    ({times[0]:.0f} s and {times[1]:.0f} s; {memory[0]:.0f} MB and {memory[1]:.0f} MB)")
    report("100 checkpoints in place, over 10: time", [times[1] / times[0]], at_most=11)
    report("The same: peak memory", [memory[1] / memory[0]], at_most=1.1)
    used = bytes_in(home) - bytes_in(home / "cache/embeddings") - TILES * 224 * 224 * 3
    report(
        "Its disk beside tiles and features, of the checkpoints'",
        [100 * used / bytes_in(run)],
        "%",
        at_most=1,
    )
    again = [timed(home, *sweep)[0] for _ in range(3)]
    print(f"    ({min(again):.1f} to {max(again):.1f} s)")
    report(
        "Running it again, of the first run's time",
        [100 * a / times[1] for a in again],
        "%",
        at_most=1,
    )


with scratch_home() as scratch:
    data = write_class_folders(scratch / "tiles", dict.fromkeys("ab", TILES // 2))
    one_copy(scratch, data)
    many_in_place(scratch, data)
