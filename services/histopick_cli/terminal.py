"""Results on standard output; progress and notes on standard error. Users' text stays text."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import typer
from pydantic_core import to_jsonable_python
from rich import box
from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from histopick._utils.reporting import Progress, Reporter
from histopick._utils.text import duration
from histopick.errors import InputError

T = TypeVar("T")

LOG_EVERY_SECONDS = 15  # progress lines, when standard error is a file


def _console(*, stderr: bool) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if is_terminal else 1000  # a file gets whole lines
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


out, err = _console(stderr=False), _console(stderr=True)


def plain(value: object, style: str = "") -> Text:
    """Return the text without the control characters by which it could drive the terminal."""
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", str(value)), style)


def say(message: str = "", style: str = "") -> None:
    out.print(plain(message, style), soft_wrap=True)


def complain(message: str) -> None:
    err.print(Text("Error: ", "bold red") + plain(message), soft_wrap=True)


def confirm(question: str, *, yes: bool) -> None:
    """Ask before something is deleted for good, unless `yes` has answered already."""
    if not (yes or sys.stdin.isatty()):
        raise InputError("Nothing was changed. Pass --yes, since there is no terminal to ask.")
    if not yes:
        typer.confirm(f"{plain(question)} This cannot be undone.", abort=True, err=True)


def exit_with(problems: list[str], status: int = 1) -> NoReturn:
    for problem in problems:
        complain(problem)
    raise typer.Exit(status if problems else 0)


def print_json(document: Any) -> None:
    print(json.dumps(to_jsonable_python(document), indent=2, allow_nan=False))


def print_result(as_json: bool, result: T, as_text: str | Callable[[T], None]) -> None:
    if as_json:
        print_json(result)
    elif isinstance(as_text, str):
        say(as_text)
    else:
        as_text(result)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in header:
        table.add_column(plain(name), overflow="fold")
    for row in rows:
        table.add_row(*(plain("-" if cell is None else cell) for cell in row))
    out.print(table)


def print_fields(fields: dict[str, object]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        if value not in (None, ""):
            say(f"{name:{width}}  {value}")


class TerminalReporter(Reporter):
    said: set[str] = set()  # by this command, whose result need not repeat it

    def __init__(self) -> None:
        self.said.clear()

    def note(self, message: str) -> None:
        err.print(Text("Note: ", "yellow") + plain(message), soft_wrap=True)

    def status(self, message: str) -> None:
        err.print(plain(message), soft_wrap=True)

    @contextmanager
    def task(self, description: str, total: float) -> Iterator[Progress]:
        progress = _TimedProgress(description, total)
        if err.is_terminal:
            with Live(console=err, get_renderable=progress.bar, transient=True):
                yield progress
        else:
            yield progress


class _TimedProgress(Progress):
    def __init__(self, description: str, total: float) -> None:
        super().__init__(description, total)
        self._logged_at = time.monotonic()
        # The rate is taken from the first step on, so that start-up time does not count.
        self._first_step: tuple[float, float] | None = None

    def update(self, done: float) -> None:
        super().update(done)
        if done and self._first_step is None:
            self._first_step = (time.monotonic(), done)
        if not err.is_terminal and time.monotonic() - self._logged_at >= LOG_EVERY_SECONDS:
            self._logged_at = time.monotonic()
            err.print(plain(f"{self.description}: {self._status()}"))

    def bar(self) -> Table:
        line = Table.grid(padding=(0, 1))
        line.add_row(
            plain(self.description), ProgressBar(self.total, self.done, 24), self._status()
        )
        return line

    def _status(self) -> str:
        status = f"{self.done / (self.total or 1):.0%}"
        if self._first_step and self.done > self._first_step[1]:
            rate = (self.done - self._first_step[1]) / (time.monotonic() - self._first_step[0])
            status += f", about {duration((self.total - self.done) / rate)} left"
        return status
