"""Prepare the next pieces of work in threads, while the caller uses the last."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def prefetched(
    calls: Iterable[Callable[[], T]], threads: int, ahead: int = 0
) -> Iterator[Iterator[T]]:
    """Start the calls at once, and yield their results in order.

    At most `ahead` results wait in memory, or by default one for each thread.
    """
    pool, waiting = ThreadPoolExecutor(threads), iter(calls)
    started = deque(map(pool.submit, islice(waiting, ahead or threads)))

    def results() -> Iterator[T]:
        while started:
            started[0].exception()  # waits
            started.extend(map(pool.submit, islice(waiting, 1)))
            yield started.popleft().result()

    try:
        yield results()
    finally:
        pool.shutdown(cancel_futures=True)
