"""Numbers as people and spreadsheets write them, in fractions or in percent."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Literal

import numpy as np

from histopick._utils.arrays import Array
from histopick.errors import InputError
from histopick.schemas.common import Notice
from histopick.schemas.selections import BENCHMARK_ROLES
from histopick.tables import names
from histopick.tables.records import Cells
from histopick.tables.table import ScoreTable

DecimalMark = Literal[".", ","]

_MISSING = {"nan", "-nan", "na", "n/a", "<na>", "null", "none", "-", "--", "\u2013", "\u2014"}
_SPREADSHEET_ERROR = re.compile(r"#[a-z0-9/]+[!?]?")
_INFINITY = re.compile(r"[+-]?inf(inity)?")
SURELY_PERCENT = 2  # below it, a value over 1 may as well be a mistake
LEAP = (60, 160)  # the ratios of neighbours that look like a change of unit


def _pattern(mark: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands} ']\d{{3}})+)"
    return re.compile(rf"[+-]?({whole}([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?( ?%)?")


_PATTERNS: dict[DecimalMark, re.Pattern[str]] = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def decimal_mark(cells: Iterable[str]) -> DecimalMark | None:
    """Return the mark that the cells use, or None if they do not show it or disagree."""
    shown: set[DecimalMark] = set()
    for cell in cells:
        if len(marks := _readings(_normalised(cell))) == 1:
            shown.update(marks)
    return shown.pop() if len(shown) == 1 else None


def parsed(cells: Cells, mark: DecimalMark | None) -> Array:
    """Return the cells' values, with NaN for those that are no number."""
    if not cells.is_text:
        return np.asarray(cells.values, float)
    values = np.full(len(cells.values), np.nan)
    for place, cell in enumerate(cells.values):
        with suppress(ValueError):
            values[place] = parse_number(cell, mark)
    return values


def parse_number(cell: str, mark: DecimalMark | None) -> float:
    """Return the cell's value, or NaN if it says there is none. Raise ValueError with the cause."""
    text = _normalised(cell)
    if text in _MISSING or _SPREADSHEET_ERROR.fullmatch(text):
        return math.nan
    if _INFINITY.fullmatch(text):
        return float(text)
    marks = _readings(text)
    if not marks:
        raise ValueError(f"{cell!r} is not a number")
    if len(marks) == 1:
        mark = marks[0]
    elif mark is None and "," in text:
        raise ValueError(f"the comma in {cell!r} could mark decimals or thousands")
    text = re.sub(r"[. ']" if mark == "," else r"[, ']", "", text).replace(",", ".")
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def _readings(text: str) -> list[DecimalMark]:
    return [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(text)]


def _normalised(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).lower().replace("−", "-").replace("\u2019", "'")


def unit_of(
    scores: Array, name: str, place_of: Callable[[int], str], *, is_a_share: bool
) -> tuple[int, Notice | None]:
    """Return what to divide by, and a warning.

    `place_of` names a row. The rows are in the run's order.

    A score that is not known to be a share is left as it is, unless it plainly changes its unit.
    """
    rows = np.flatnonzero(np.isfinite(scores) & (scores != 0))  # 0 is as much one as the other
    values = scores[rows]

    def cited(position: np.intp) -> str:
        return f"{values[position]:g} ({place_of(rows[position])})"

    def refusal(small: np.intp, large: np.intp) -> InputError:
        return InputError(
            f"{name} jumps between fractions and percent: it has {cited(small)} and "
            f"{cited(large)}. Use one or the other, or write % after each percentage."
        )

    is_small = np.abs(values) <= 1
    if is_small.all():
        return 1, None
    for n in np.flatnonzero(is_small[:-1] != is_small[1:]):
        small, large = (n, n + 1) if is_small[n] else (n + 1, n)
        is_a_leap = LEAP[0] < values[large] / values[small] < LEAP[1] and values[large] <= 100
        if is_a_leap and (small > large or _is_level_as_fractions(values[:large])):
            raise refusal(small, large)
    if not is_a_share:
        return 1, None
    if np.abs(values).max() > 100 or (is_small.any() and values.max() < SURELY_PERCENT):
        raise InputError(
            f"{name} runs from {cited(values.argmin())} to {cited(values.argmax())}, which is "
            "neither all fractions nor all percentages. Correct a wrong score, leave a missing one "
            "empty, or leave the column out with --ignore."
        )
    if not is_small.any():
        return 100, _as_percentages(name)
    # A curve may start below 1%, but does not return there.
    large, small = np.argmax(values >= SURELY_PERCENT), np.flatnonzero(is_small)[-1]
    if small > large:
        raise refusal(small, large)
    return 100, _as_percentages(name, f", so {cited(small)} is below 1%")


def _is_level_as_fractions(start: Array) -> bool:
    """Tell fractions from a curve that climbs from below 1%, which multiplies at each score."""
    return len(start) > 1 and start[-1] > 0.3 and start[-2] > 0.6 * start[-1]


def in_fractions(table: ScoreTable) -> ScoreTable:
    """Convert a table to fractions, to set it beside others.

    What a training loop reported, or had no vote, is as written.
    """
    columns, notices = dict(table.columns), [*table.notices]
    for name, column in table.columns.items():
        values = np.abs(column.values[column.known])
        is_a_score = column.role in BENCHMARK_ROLES or column.kind == "held_out"
        if (
            is_a_score
            and len(values)
            and names.is_a_share(name)
            and not column.protocol
            and SURELY_PERCENT <= values.max() <= 100
        ):
            parts = {part: getattr(column, part) for part in ("values", "stderr", "paired")}
            columns[name] = replace(
                column,
                replicates={label: own / 100 for label, own in column.replicates.items()},
                **{part: own / 100 for part, own in parts.items() if own is not None},
            )
            notices.append(_as_percentages(name))
    return replace(table, columns=columns, notices=notices)


def _as_percentages(name: str, detail: str = "") -> Notice:
    return Notice("percentages", f"{name}: values were read as percentages{detail}.")
