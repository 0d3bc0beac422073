"""A table's cells as they were written, before anything is known of what they mean."""

import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from histopick._utils.arrays import Array
from histopick._utils.text import truncated_list
from histopick.errors import InputError
from histopick.schemas.common import Notice
from histopick.tables import names

Row = tuple[int, dict[str, str]]  # its line, and its cells that are not empty


class Cells(NamedTuple):
    """The cells of one column that are not empty. A trainer's log leaves most of them so."""

    lines: Array  # ascending
    values: Array  # numbers if the source stores them as such, and otherwise text

    @property
    def is_text(self) -> bool:
        return self.values.dtype.kind == "O"

    @classmethod
    def merged(cls, parts: list["Cells"]) -> "Cells":
        """Join the cells of several columns. Where two have a line, the later one's counts."""
        if len(parts) == 1:
            return parts[0]
        is_text = any(part.is_text for part in parts)
        values = [np.array(part.texts(), object) if is_text else part.values for part in parts]
        every = cls(np.concatenate([p.lines for p in parts[::-1]]), np.concatenate(values[::-1]))
        return every.where(np.unique(every.lines, return_index=True)[1])

    def texts(self) -> list[str]:
        return [*self.values] if self.is_text else [*map(text_of, self.values.tolist())]

    def where(self, chosen: Array) -> "Cells":
        return Cells(self.lines[chosen], self.values[chosen])


@dataclass
class Records:
    source: str
    lines: Array  # of the rows that hold anything, ascending
    cells: dict[str, Cells]  # by column
    unit: str = "line"
    notices: list[Notice] = field(default_factory=list)
    is_a_log: bool = False  # of training, with far more steps than checkpoints

    @classmethod
    def of_rows(
        cls, source: str, rows: Iterable[Row], unit: str = "row", columns: Iterable[str] = ()
    ) -> "Records":
        """Collect rows of text. An empty cell adds only its column's name."""
        lines = array("q")
        found = defaultdict[str, tuple["array[int]", list[str]]](
            lambda: (array("q"), []), {name: (array("q"), []) for name in columns}
        )
        for line, row in rows:
            if any(row.values()):
                lines.append(line)
            for name, cell in row.items():
                own_lines, values = found[name]
                if cell:
                    own_lines.append(line)
                    values.append(cell)
        cells = {n: Cells(np.array(own), np.array(v, object)) for n, (own, v) in found.items()}
        return cls(source, np.array(lines), cells, unit)

    @classmethod
    def of_objects(
        cls, source: str, objects: Iterable[tuple[int, dict[str, Any]]], unit: str = "row"
    ) -> "Records":
        """Collect rows of any values, which may be nested."""
        return cls.of_rows(source, ((line, cells_of(row)) for line, row in objects), unit)

    @classmethod
    def of_columns(cls, source: str, columns: Mapping[Any, Any]) -> "Records":
        """Collect a mapping of columns, or a DataFrame. Arrays of numbers are not copied."""
        try:
            given = {str(n): v if hasattr(v, "dtype") else list(v) for n, v in columns.items()}
            lengths = {name: len(values) for name, values in given.items()}
        except TypeError:
            raise InputError(f"{source}: each column must be a list of values.") from None
        if len({*lengths.values()}) > 1:
            each = truncated_list((f"{name} has {n}" for name, n in lengths.items()), 10)
            raise InputError(f"{source}: the columns differ in length ({each}).")
        lines, cells = np.arange(1, max(lengths.values(), default=0) + 1), dict[str, Cells]()
        is_filled = np.zeros(len(lines), bool)
        for name, values in given.items():
            cells |= _cells_of_column(name, values, lines)
        for own in cells.values():
            is_filled[own.lines - 1] = True
        return cls(source, lines if is_filled.all() else lines[is_filled], cells, "row")

    @property
    def columns(self) -> list[str]:
        return [*self.cells]

    @cached_property
    def rows(self) -> list[Row]:
        """Return the cells by row, as text, which takes many times the memory of the columns."""
        rows: dict[int, dict[str, str]] = {line: {} for line in self.lines.tolist()}
        for name, cells in self.cells.items():
            for line, cell in zip(cells.lines.tolist(), cells.texts(), strict=True):
                rows[line][name] = cell
        return [*rows.items()]

    def place(self, line: int) -> str:
        return f"{self.source}, {self.unit} {line}"

    def find(self, *keys: str) -> str | None:
        """Return the column that goes by the first of these keys to be present, or its plural."""
        by_key = {names.key(column): column for column in reversed(self.columns)}
        by_key = {names.noun(column): column for column in reversed(self.columns)} | by_key
        return next((by_key[key] for key in keys if key in by_key), None)

    def by_row(self, lines: Array, values: Array, empty: object) -> Array:
        """Spread the values at some lines over all rows."""
        if len(lines) == len(self.lines):
            return values
        spread = np.full(len(self.lines), empty, values.dtype)
        spread[np.searchsorted(self.lines, lines)] = values
        return spread

    def codes(self, *columns: str) -> Array:
        """Give each row a number, from 0, that the rows with the same cells there share."""
        codes = np.zeros(len(self.lines), int)
        for cells in map(self.cells.__getitem__, columns):
            if cells.is_text:
                numbers = {value: n for n, value in enumerate(dict.fromkeys(cells.values))}
                own = np.fromiter(map(numbers.get, cells.values), int)
            else:
                own = np.unique_inverse(cells.values).inverse_indices
            both = codes * (len(codes) + 1) + self.by_row(cells.lines, own + 1, 0)
            codes = np.unique_inverse(both).inverse_indices
        return codes

    def with_cells(self, cells: dict[str, Cells], lines: Array | None = None) -> "Records":
        lines = self.lines if lines is None else lines
        return replace(self, lines=lines, cells=cells, notices=[*self.notices])

    def split_by(self, column: str) -> dict[str, "Records"]:
        """Return the other columns for each value of this one, in the order of their first rows.

        An empty cell has the value above it, since a merged cell fills only its first row.
        """
        own = self.cells[column]
        if not len(own.lines):
            return {"": self.with_cells({n: c for n, c in self.cells.items() if n != column})}
        _, firsts, part_of, _ = np.unique_all(self.codes(column)[np.isin(self.lines, own.lines)])

        def grouped(lines: Array) -> list[Array]:
            parts = part_of[(np.searchsorted(own.lines, lines, "right") - 1).clip(min=0)]
            ends = np.bincount(parts, minlength=len(firsts)).cumsum()
            return np.split(np.argsort(parts, kind="stable"), ends[:-1])

        parts = [self.with_cells({}, self.lines[rows]) for rows in grouped(self.lines)]
        for name in (name for name in self.cells if name != column):
            for part, rows in zip(parts, grouped(self.cells[name].lines), strict=True):
                part.cells[name] = self.cells[name].where(rows)
        return {text_of(own.values[firsts[n]]): parts[n] for n in np.argsort(firsts)}


def _cells_of_column(name: str, values: Any, lines: Array) -> dict[str, Cells]:
    """Convert one column, which makes several if its values are mappings."""
    if hasattr(values, "notna"):  # a Series
        is_plain = isinstance(values.dtype, np.dtype) and values.dtype.kind in "iuf"
        values = (
            values.to_numpy() if is_plain else values.astype(object).where(values.notna(), None)
        )
    elif np.ma.isMaskedArray(values):
        values = values.tolist()
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "iuf":
        cells, is_given = Cells(lines, values), ~np.isnan(values)
        return {text_of(name): cells if is_given.all() else cells.where(is_given)}
    return Records.of_objects("", ((n, {name: v}) for n, v in enumerate(values, 1))).cells


def cells_of(row: dict[str, Any]) -> dict[str, str]:
    """Return a row's cells as text, with nested names joined by slashes."""
    return dict(_flattened(row))


def _flattened(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in row.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name.strip()}/")
        else:
            yield text_of(prefix + name.strip()), text_of(value)


def text_of(value: Any) -> str:
    if getattr(value, "ndim", None) == 0:  # a numpy scalar or a tensor
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # spreadsheets hold the label 1 as 1.0
    # JSON can spell half a surrogate pair, which no encoding takes.
    text = "" if value is None else str(value).strip().encode(errors="replace").decode()
    return sys.intern(text)  # a run's name may stand in millions of rows
