"""Numbers as people and spreadsheets write them."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

DecimalMark = Literal[".", ","]

_MISSING = {"nan", "-nan", "na", "n/a", "<na>", "null", "none", "-", "--", "\u2013", "\u2014"}
_SPREADSHEET_ERROR = re.compile(r"#[a-z0-9/]+[!?]?")
_INFINITY = re.compile(r"[+-]?inf(inity)?")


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
