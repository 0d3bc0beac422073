"""Time contenders in turn, and print a figure beside its target."""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from threadpoolctl import threadpool_limits

KATHER = "Kather_texture_2016_image_tiles_5000"


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def ratios(first: Callable[[], object], second: Callable[[], object], rounds: int) -> list[float]:
    """The first's time over the second's, for each round."""
    times = [(seconds(first), seconds(second)) for _ in range(rounds)]
    medians = [statistics.median(column) for column in zip(*times, strict=True)]
    print(f"    ({medians[0]:.3g} s and {medians[1]:.3g} s)")
    return [a / b for a, b in times]


def report(
    title: str,
    values: Sequence[float],
    unit: str = "×",
    at_least: float | None = None,
    at_most: float | None = None,
) -> None:
    median = statistics.median(values)
    spread = f" ({min(values):.3g} to {max(values):.3g})" if len(values) > 1 else ""
    met = median >= at_least if at_least is not None else median <= at_most
    target = f"at least {at_least}" if at_least is not None else f"at most {at_most}"
    verdict = "met" if met else "MISSED"
    print(f"{title}: {median:.3g}{unit}{spread}; target {target}{unit}: {verdict}", flush=True)


def print_means(rows: Mapping[str, list[dict[str, float]]]) -> None:
    """A line for each group of runs."""
    keys = list(next(iter(rows.values()))[0])
    print(f"    {'':24}{'runs':>6}", *(f"{key:>10}" for key in keys))
    for name, group in rows.items():
        means = (statistics.fmean(row[key] for row in group) for key in keys)
        print(f"    {name:24}{len(group):6}", *(f"{mean:10.4f}" for mean in means), flush=True)


def in_parallel(work: Callable, items: Iterable) -> list:
    """On every core, with one thread each."""
    with multiprocessing.get_context("fork").Pool(None, threadpool_limits, (1,)) as pool:
        return pool.map(work, items, chunksize=1)


def kept_folder() -> Path:
    """For what takes long to compute, and is the same every time. Delete it to start afresh."""
    (folder := Path(".bench")).mkdir(exist_ok=True)
    return folder.absolute()


def real_data() -> Path:
    return Path(os.environ.get("HISTOPICK_TEST_DATA") or "../shared/data")


@contextmanager
def scratch_home() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.pop("HISTOPICK_URL", None)
        os.environ |= {"HISTOPICK_HOME": f"{folder}/home", "HISTOPICK_DEFAULT_POOL": "cpu"}
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        yield Path(folder)
