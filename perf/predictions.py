"""What `--dry-run` predicts beside what the sweep then takes, and what bfloat16 changes."""

import json
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from tools.folders import scratch_home
from tools.targets import report


def evaluate(*arguments: object) -> dict:
    command = [sys.executable, "-m", "histopick_cli", "evaluate", "--profile=quick", "--json"]
    return json.loads(
        subprocess.check_output([*command, *map(str, arguments)], stderr=subprocess.DEVNULL)
    )


def predicted_and_run(title: str, *arguments: object) -> dict:
    with scratch_home() as folder:
        plan, sizes, done = evaluate(*arguments, "--dry-run"), [], threading.Event()

        def watch_disk() -> None:
            while not done.wait(1):
                with suppress(FileNotFoundError):
                    sizes.append(sum(path.stat().st_size for path in folder.rglob("*")))

        threading.Thread(target=watch_disk, daemon=True).start()
        started = time.monotonic()
        selection = evaluate(*arguments)
        taken = time.monotonic() - started
        done.set()
    for name, guess, truth in (
        ("time", plan["seconds"], taken),
        ("disk", plan["disk_bytes"] / 1e6, max(sizes) / 1e6),
    ):
        print(f"    ({guess:.0f} predicted, {truth:.0f} measured)")
        report(f"{title}: {name} is off by", [max(guess / truth, truth / guess)], at_most=2)
    return selection


def main(data: Path) -> None:
    kather, nuclei = data / "Kather_texture_2016_image_tiles_5000", data / "MoNuSeg"
    sweep = [data / "checkpoints/dino-run", "--tiles", kather, f"--benchmark=kather={kather}"]
    exact = predicted_and_run("Six tiny checkpoints on Kather", *sweep)
    predicted_and_run(
        "dinov2-small on MoNuSeg", "hf:facebook/dinov2-small", f"--benchmark=m={nuclei}"
    )
    with scratch_home() as folder:
        (folder / "config.toml").write_text('precision = "bfloat16"')
        reduced = evaluate(*sweep, "--config", folder / "config.toml")
    for metric in ("rankme", "lidar", "alpha_req", "kather_f1"):
        moves = np.divide(reduced["table"][metric], exact["table"][metric]) - 1
        print(f"bfloat16 moves {metric} by at most {abs(moves).max():.2%}")
    picks = [
        {name: pick and pick["epoch"] for name, pick in s["picks"].items()}
        for s in (exact, reduced)
    ]
    print(f"    ({picks[0]})")
    report("Picks that it moves", [len(picks[0].items() - picks[1].items())], "", at_most=0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
