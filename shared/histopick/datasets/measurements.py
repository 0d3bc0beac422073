"""The columns of a dataset's table that hold numbers."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from histopick._utils.arrays import Array
from histopick.errors import InputError
from histopick.tables.numbers import decimal_mark, parse_number

MOST_NUMBERED_CLASSES = 10  # more distinct numbers than this are likelier a measurement

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)(e[+-]?\d+)?", re.I)


def numbers(cells: Sequence[str]) -> Array:
    """Parse the `cells` of one of an index's columns, with NaN for those that are empty or `NA`.

    It raises `InputError` for a cell that is no number.

    >>> histopick.plugins.numbers(["1,5", "", "2"]).tolist()
    [1.5, nan, 2.0]
    """
    distinct = dict.fromkeys(cells).keys() - {""}
    mark = decimal_mark(distinct)
    try:
        values = {cell: parse_number(cell, mark) for cell in sorted(distinct)}
    except ValueError as error:
        raise InputError(str(error)) from None
    parsed = np.array([values.get(cell, np.nan) for cell in cells])
    if np.isinf(parsed).any():
        raise InputError("it holds an infinite number")
    return parsed


def signs_of_a_scale(labels: Collection[str]) -> int:
    """Count one sign if the distinct numeric labels are many, and one if any has a fraction."""
    if len(labels) <= 2 or not all(map(_NUMBER.fullmatch, labels)):
        return 0
    are_whole = all(label.lstrip("+-").isdecimal() for label in labels)
    return (len(labels) > MOST_NUMBERED_CLASSES) + (not are_whole)
