"""Whether a table's rows go by epoch or by step."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import pairwise
from pathlib import PureWindowsPath
from typing import NamedTuple

from histopick._utils import filenames
from histopick.errors import InputError
from histopick.schemas.selections import Axis
from histopick.tables import names
from histopick.tables.records import Records

FOOTERS = {"total", "sum", "mean", "average", "avg", "median", "std", "sd", "min", "max"}


class Moment(NamedTuple):
    """Of one row. What it lacks is NaN."""

    epoch: float
    step: float
    benchmarks: list[str]  # those that it scores


def has_fractions(moments: Iterable[Moment]) -> bool:
    return any(math.isfinite(m.epoch) and not m.epoch.is_integer() for m in moments)


def shares_epochs(moments: Iterable[Moment]) -> bool:
    """Tell whether a benchmark is next scored at a later step of the same epoch."""
    latest: dict[str, Moment] = {}
    for moment in moments:
        for name in moment.benchmarks if math.isfinite(moment.epoch) else ():
            before, latest[name] = latest.get(name, moment), moment
            if moment.epoch == before.epoch and moment.step > before.step:
                return True
    return False


def steps_restart(moments: Iterable[Moment]) -> bool:
    """Tell whether steps are counted within each epoch, so that they cannot order the rows."""
    steps_of = defaultdict(list)
    for epoch, step, benchmarks in moments:
        if benchmarks and math.isfinite(epoch + step):
            steps_of[epoch].append(step)
    firsts = [min(steps_of[epoch]) for epoch in sorted(steps_of)]
    return any(later <= earlier for earlier, later in pairwise(firsts))


def numbered_by_file(records: Records, column: str, axis: Axis | None) -> tuple[Records, str]:
    """Give each file an epoch or a step, and say in a sentence where those came from."""
    named = (row[column] for _, row in records.rows if column in row and len(row) > 1)
    files = [file for file in dict.fromkeys(named) if names.key(file) not in FOOTERS]
    if not files:
        raise InputError(f"{records.source} has no row with both a {column} and a value.")
    readers: list[tuple[Axis, Callable[[str], int | None]]] = [
        ("step", filenames.step_in),
        (axis or "epoch", _number_in_path),
    ]
    if axis == "epoch" or (axis is None and all(map(filenames.EPOCH.search, files))):
        readers.reverse()
    for index, read in readers:
        numbers = [read(file) for file in files]
        if None not in numbers and len({*numbers}) == len(files) and axis in (None, index):
            last = files[numbers.index(max(n or 0 for n in numbers))]
            note = f"Each {index} is the number in its file's name, so {last} is the last."
            break
    else:
        index, numbers = axis or "epoch", list(range(1, len(files) + 1))
        note = (
            f"Not every file's name has a number, so each {index} is only a place in the list, "
            f"and {files[-1]} is taken for the last. To be sure of the order, add a column of "
            f"{index}s."
        )
    number_of = dict(zip(files, map(str, numbers), strict=True))
    rows = [
        (line, {**row, index: number_of[row[column]]} if row.get(column) in number_of else row)
        for line, row in records.rows
    ]
    return replace(records, rows=rows, columns=[index, *records.columns]), note


def _number_in_path(file: str) -> int | None:
    path = PureWindowsPath(file)  # which takes either slash
    own = filenames.number_in(path.stem)
    return filenames.number_in(path.parent.name) if own is None else own
