"""Time contenders in turn."""

import statistics
import time
from collections.abc import Callable


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def ratios(first: Callable[[], object], second: Callable[[], object], rounds: int) -> list[float]:
    """Return the first's time divided by the second's, for each round."""
    times = [(seconds(first), seconds(second)) for _ in range(rounds)]
    medians = [statistics.median(column) for column in zip(*times, strict=True)]
    print(f"    ({medians[0]:.3g} s and {medians[1]:.3g} s)")
    return [a / b for a, b in times]
