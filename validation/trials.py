"""Run many trials, and print their means."""

import multiprocessing
import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from threadpoolctl import threadpool_limits

Case = TypeVar("Case")
Result = TypeVar("Result")


def in_parallel(work: Callable[[Case], Result], cases: Iterable[Case]) -> list[Result]:
    """Do the work for each case, on every core, with one thread each."""
    with multiprocessing.get_context("fork").Pool(None, threadpool_limits, (1,)) as pool:
        return pool.map(work, cases, chunksize=1)


def print_means(rows: Mapping[str, list[dict[str, float]]]) -> None:
    """Print a line of means for each group of trials."""
    keys = list(next(iter(rows.values()))[0])
    print(f"    {'':24}{'runs':>6}", *(f"{key:>10}" for key in keys))
    for name, group in rows.items():
        means = (statistics.fmean(row[key] for row in group) for key in keys)
        print(f"    {name:24}{len(group):6}", *(f"{mean:10.4f}" for mean in means), flush=True)
