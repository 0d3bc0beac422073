"""How long work tells of its progress. By default it is silent, and its notes are logged."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class Progress:
    description: str
    total: float
    done: float = 0

    def advance(self, amount: float) -> None:
        self.update(self.done + amount)

    def update(self, done: float) -> None:
        self.done = done


def is_among(message: str, said: set[str]) -> bool:
    """Tell whether the message was said, even with an example at its end."""
    return any(note.startswith(message) for note in said)


class Reporter:
    def __init__(self) -> None:
        self.said: set[str] = set()

    def note_once(self, message: str) -> None:
        if not is_among(message, self.said):
            self.said.add(message)
            self.note(message)

    def note(self, message: str) -> None:
        logging.getLogger("histopick").warning(message)

    def status(self, message: str) -> None:
        logging.getLogger("histopick").info(message)

    @contextmanager
    def task(self, description: str, total: float) -> Iterator[Progress]:
        yield Progress(description, total)


_chosen: ContextVar[Reporter | None] = ContextVar("reporter", default=None)


def new_reporter() -> Reporter:
    """Return the reporter for a new client: that of `reporting_to`, or else one that logs."""
    return _chosen.get() or Reporter()


@contextmanager
def reporting_to(reporter: Reporter) -> Iterator[None]:
    """Make the clients that are opened within the block report to `reporter`."""
    token = _chosen.set(reporter)
    try:
        yield
    finally:
        _chosen.reset(token)
