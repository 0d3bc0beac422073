"""How the start of `--watch` grows with the files that are scored already."""

import time

import histopick
from histopick.workflows.watching import Watcher
from tools.fixtures.miniatures import saved, timm_vit
from tools.folders import scratch_home
from tools.targets import report

FEW, MANY = 50, 500


def seconds_to_start(count: int) -> list[float]:
    with scratch_home() as folder, histopick.Client() as client:
        for epoch in range(1, count + 1):
            saved(folder, timm_vit(epoch).state_dict(), f"run/epoch{epoch}.pt")
        run, times = client.run("run").id, []
        for _ in range(4):  # the first records them
            started, watcher = (
                time.monotonic(),
                Watcher(client.api, run, [f"{folder}/run"], in_place=True),
            )
            watcher.poll(), watcher.poll()
            times.append(time.monotonic() - started)
        assert len(client.api.checkpoints(run)) == count
    print(f"    {count} files: {times[0]:.1f} s to record, and {min(times):.2f} s to start again")
    return times[1:]


if __name__ == "__main__":
    ratios = [b / a for a, b in zip(seconds_to_start(FEW), seconds_to_start(MANY), strict=True)]
    report(f"Starting on {MANY} files, over {FEW}", ratios, at_most=MANY / FEW)
