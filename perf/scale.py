"""Time and peak memory as tiles, checkpoints, runs and a table's rows each grow tenfold."""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

import histopick
from perf.footprint import peak_megabytes
from perf.timing import seconds
from tools.folders import scratch_home
from tools.targets import report

Work = Callable[[], object]


def sweep(folder: Path, tiles: int, checkpoints: int) -> Work:
    """From files to picks, with a warm worker."""
    from tools.fixtures.miniatures import write_class_folders, write_dino_run

    client = histopick.Client()

    def prepared(name: str, tiles: int, epochs: range) -> Work:
        data = write_class_folders(folder / name, dict.fromkeys("abcd", tiles // 4), seed=len(name))
        files = sorted(write_dino_run(folder / f"{name} run", epochs).iterdir())

        def work() -> None:
            (run := client.run(name)).set_suite(data, {"b": data}, config={"lidar": {"views": 2}})
            for file in files:
                run.log_checkpoint(file)
            run.wait()
            assert len(run.select().table["b_f1"]) == len(epochs)

        return work

    prepared("warm-up", 40, range(9000, 9001))()
    return prepared("timed", tiles, range(1, checkpoints + 1))


def runs(folder: Path, count: int) -> Work:
    client = histopick.Client()

    def work() -> None:
        for number in range(count):
            run = client.run(f"run {number}")
            run.log_checkpoint(epoch=1, metrics={"rankme": 1, "a_f1": 1})
            run.wait()  # or its picks are put off, which only the longer timing would include
        assert len(client.api.runs()) == count

    return work


def rows(folder: Path, count: int) -> Work:
    header = "epoch,rankme,lidar,alpha_req,crc_f1,mhist_f1,bach_f1,p20_aji,p40_aji,monuseg_aji"
    table = np.column_stack([np.arange(count), np.random.default_rng(0).random((count, 9))])
    np.savetxt(folder / "table.csv", table, "%g", ",", header=header, comments="")
    select = histopick.select
    return lambda: select(folder / "table.csv")


# The smaller size, and the bytes that the results need for each one more: a tile's features, or
# a row as Python's floats in the selection's table.
CASES: dict[str, tuple[Callable[[Path, int], Work], int, int]] = {
    "tiles": (lambda folder, count: sweep(folder, count, 1), 2_000, 64 * 4),
    "checkpoints": (lambda folder, count: sweep(folder, 40, count), 10, 0),
    "runs": (runs, 100, 0),
    "rows, with confidence": (rows, 500, 10 * 32),
    "rows": (rows, 10_000, 10 * 32),
}


def measure(case: str, size: int) -> tuple[float, float]:
    with scratch_home() as folder:
        peak = peak_megabytes([sys.executable, "-m", "perf.scale", case, size, folder])
        return float((folder / "seconds").read_text()), peak


def main() -> None:
    for case, (_, size, result_bytes) in CASES.items():
        (short, low), (long, high) = measure(case, size), measure(case, 10 * size)
        print(f"    ({long:.3g} s and {short:.3g} s; {high:.0f} MB and {low:.0f} MB)")
        report(f"Time for {10 * size:,} {case}, over {size:,}", [long / short], at_most=12)
        needed = low + 9 * size * result_bytes / 1e6
        report(
            "Its peak memory, over the smaller's plus the results", [high / needed], at_most=1.15
        )


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        work = CASES[sys.argv[1]][0](Path(sys.argv[3]), int(sys.argv[2]))
        Path(sys.argv[3], "seconds").write_text(str(seconds(work)))
