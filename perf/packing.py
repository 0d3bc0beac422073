"""Packing from each container beside a folder of the same images, and at ten times the size."""

import shutil
import sys
import tempfile
from pathlib import Path

from perf.footprint import peak_megabytes
from perf.timing import seconds
from tools.folders import scratch_home
from tools.targets import report

TILES, ROUNDS = 1500, 3


def pack(data: Path, timing: Path) -> None:
    """As `dataset add` does, into a new home. Writes the seconds that it took."""
    import pandas  # noqa: F401 (which pyarrow would import while it is timed)
    import pyarrow.parquet  # noqa: F401

    import histopick
    from histopick.datasets.layouts import read_dataset
    from histopick.datasets.packing import Packer

    with scratch_home(), histopick.Client() as client:
        packer = Packer(client.api.transfers, client.api.memo, client.api.reporter)
        timing.write_text(str(seconds(lambda: packer.pack(read_dataset(data).sample(None)))))


def measured(data: Path) -> tuple[float, float]:
    """Seconds and megabytes, in a process of its own."""
    with tempfile.NamedTemporaryFile() as timing:
        peak = peak_megabytes([sys.executable, "-m", "perf.packing", "--pack", data, timing.name])
        return float(Path(timing.name).read_text()), peak


def main(containers: list[str]) -> None:
    from tools.fixtures.containers import WRITERS
    from tools.fixtures.miniatures import write_class_folders

    with scratch_home() as scratch:
        few, many = (
            # Uncompressed TIFFs of 150 pixels, as Kather's are.
            write_class_folders(
                scratch / str(count), dict.fromkeys("abcde", count // 5), 0, ".tif", (150, 150)
            )
            for count in (TILES, 10 * TILES)
        )
        for name in containers:
            (place := scratch / "few").mkdir()
            data = WRITERS[name](few, place)
            rounds = [(measured(data), measured(few)) for _ in range(ROUNDS)]
            report(f"{name} over a folder", [a[0] / b[0] for a, b in rounds], at_most=1.2)
            (larger := scratch / "many").mkdir()
            time, memory = measured(WRITERS[name](many, larger))
            report("    ten times the items, time", [time / a[0] for a, _ in rounds], at_most=12)
            report("    and memory", [memory / a[1] for a, _ in rounds], at_most=1.15)
            shutil.rmtree(place), shutil.rmtree(larger)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--pack"]:
        pack(*map(Path, sys.argv[2:]))
    else:
        main(sys.argv[1:] or ["zip", "tar", "parquet", "hdf5", "webdataset"])
