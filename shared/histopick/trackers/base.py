"""What histopick asks of a tracker."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

PREFIX = "histopick/"  # of every name that is written
EVENT_FILES = "[!.]*tfevents*"

Row = dict[str, float | str]  # metrics, their `step`, and perhaps their `run`
Points = Mapping[tuple[str, int], float]  # by name and step
Summary = Mapping[str, str | int]


class Tracker(ABC):
    def __init__(self, place: str, home: Path | None, run: str = "") -> None:
        self.place, self.home, self.run = place, home, run  # `run` is ours, whose scores it gets

    @abstractmethod
    def history(self) -> Iterable[Row]:
        """Return the rows in the order in which they were logged."""

    @abstractmethod
    def write(self, points: Points, summary: Summary) -> None:
        """Add those that it does not have yet. Their steps may lie before others."""

    def close(self) -> None:  # noqa: B027 (most hold nothing open)
        """Return when all is sent."""


def rows_of(points: Iterable[tuple[str, int, float]]) -> Iterator[Row]:
    """Yield a row for each step. Ours are apart from a trainer's, since they may count epochs."""
    rows: dict[tuple[bool, int], Row] = defaultdict(dict)
    for name, step, value in points:
        rows[name.startswith(PREFIX), step][name] = value
    return (row | {"step": step} for (_, step), row in sorted(rows.items(), key=lambda r: r[0]))
