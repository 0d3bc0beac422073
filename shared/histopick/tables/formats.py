"""Read the cells of CSV, TSV, spreadsheets, Parquet, JSON and JSON Lines."""

import csv
import io
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer
from python_calamine import CalamineError, CalamineWorkbook

from histopick._utils.archives import on_disk
from histopick._utils.environment import check_limit
from histopick._utils.text import truncated_list
from histopick.errors import InputError, from_os_error
from histopick.schemas.common import Notice
from histopick.tables import names
from histopick.tables.records import Records, Row, text_of

SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
PARQUET_SUFFIXES = (".parquet", ".pq")
SEPARATORS = ("\t", ";", ",", "|")
HEADER_SEARCH_ROWS = 50

NumberedRows = Iterable[tuple[int, list[str]]]


@dataclass(frozen=True)
class Header:
    """How to tell a table's header from the titles and notes above it."""

    description: str
    matches: Callable[[set[str]], bool]  # given the `names.key` of each cell
    least_columns: int = 2
    otherwise: "Header | None" = None  # for a table in which no row matches


def read_records(path: Path, header: Header) -> Records:
    try:
        check_limit("max_table_bytes", path.stat().st_size, path)
        if path.suffix.lower() in SPREADSHEET_SUFFIXES:
            return _from_spreadsheet(path, header)
        if path.suffix.lower() in PARQUET_SUFFIXES:
            return _from_parquet(path)
        decodings = charset_normalizer.from_bytes(
            path.read_bytes(), threshold=math.inf, cp_isolation=["utf_8", "utf_16", "cp1252"]
        )
    except OSError as error:
        raise from_os_error(error, path) from None
    if not decodings:
        raise InputError(
            f"{path} is not text, nor in another format that is read. "
            "A table may be CSV, xlsx, JSON or Parquet."
        )
    text = str(min(decodings, key=lambda each: each.encoding == "cp1252")).lstrip("\ufeff")
    if not text.strip():
        raise InputError(f"{path} is empty.")
    lines = list(io.StringIO(text, newline=None))
    if path.suffix.lower() == ".json" or any(line.lstrip().startswith("{") for line in lines):
        return _from_json(str(path), text, lines)
    return _from_delimited(str(path), lines, header)


def _from_delimited(source: str, lines: list[str], header: Header) -> Records:
    def rows(separator: str) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        return ((reader.line_num, row) for row in reader)

    try:
        found = {s: row for s in SEPARATORS if (row := _header_row(rows(s), header))}
        if not found:
            raise _no_header(source, header)
        # A name may hold another separator, but then the rows below it do not.
        below = {
            s: [len(r) for _, r in islice(rows(s), found[s][0], found[s][0] + 9)] for s in found
        }
        separator = max(found, key=lambda s: (max(below[s], default=0) > 1, len(found[s][1])))
        return _below_header(source, rows(separator), *found[separator], unit="line")
    except csv.Error as error:
        raise InputError(
            f"{source} is not a CSV table ({error}); look for a stray quote."
        ) from None


def _from_spreadsheet(path: Path, header: Header) -> Records:
    tables = {}
    try:
        with CalamineWorkbook.from_path(on_disk(path)) as book:
            for name in book.sheet_names:
                cells = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
                rows = list(enumerate(([text_of(cell) for cell in row] for row in cells), start=1))
                if found := _header_row(rows, header):
                    tables[name] = _below_header(str(path), rows, *found, unit="row")
    except CalamineError as error:
        raise InputError(
            f"{path} is not a readable spreadsheet ({error}). Save it again."
        ) from None
    if not tables:
        raise _no_header(str(path), header)
    name, records = next(iter(tables.items()))
    if len(tables) > 1:
        records.notices.append(
            Notice(
                "several_sheets",
                f"Sheets {truncated_list(tables)} each hold a table; only {name} was read.",
            )
        )
    return records


@contextmanager
def parquet_file(path: Path) -> Iterator[Any]:
    """Open a Parquet file, to be read a page at a time."""
    import pyarrow.parquet  # slow to import

    try:
        with pyarrow.parquet.ParquetFile(
            on_disk(path), buffer_size=2**20, pre_buffer=False
        ) as file:
            yield file
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}). Copy it again.") from None


def _from_parquet(path: Path) -> Records:
    import pyarrow  # slow to import

    with parquet_file(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        size = max(sum(group.total_byte_size for group in groups), file.metadata.num_rows)
        check_limit("max_table_bytes", size, path)
        index = file.read([], use_pandas_metadata=True).to_pandas()  # as pandas alone finds it
        columns = dict(index.reset_index().items()) if all(index.index.names) else {}
        stored = (file.schema_arrow.pandas_metadata or {}).get("index_columns", ())
        for name in (name for name in file.schema_arrow.names if name not in stored):
            # One at a time, since decoding takes several times a column's size.
            columns[name] = file.read([name], use_threads=False).column(name).to_pandas()
            pyarrow.default_memory_pool().release_unused()
    return Records.of_columns(str(path), columns)


def _header_row(rows: NumberedRows, header: Header) -> tuple[int, list[str]] | None:
    top = list(islice(rows, HEADER_SEARCH_ROWS))
    for line, row in top:
        filled = [cell for cell in row if cell.strip()]
        # `Epoch,100` in a block of notes is no header.
        named = [cell for cell in filled if any(map(str.isalpha, cell))]
        if len(named) >= max(header.least_columns, min(2, len(filled))) and header.matches(
            {spelt(cell) for cell in named for spelt in (names.key, names.noun)}
        ):
            return line, [cell.strip() for cell in row]
    return _header_row(top, header.otherwise) if header.otherwise else None


def _no_header(source: str, header: Header) -> InputError:
    return InputError(
        f"{source} has no header with {header.description} in its first {HEADER_SEARCH_ROWS} "
        "rows. Columns are separated by commas, semicolons or tabs."
    )


def _below_header(
    source: str, rows: NumberedRows, header_line: int, header: list[str], unit: str
) -> Records:
    columns = [name for name in header if name]
    if repeated := [name for name, count in Counter(columns).items() if count > 1]:
        raise InputError(
            f"{source} has more than one column named {truncated_list(repeated)}. Rename them."
        )

    def named() -> Iterator[Row]:
        for line, row in rows:
            cells = [cell.strip() for cell in row]
            if line <= header_line or cells == header:  # files joined with `cat` repeat the header
                continue
            if any(cells[len(header) :]):
                raise InputError(
                    f"{source}, {unit} {line} has {len(cells)} cells under a header of "
                    f"{len(header)}. Quote any value that holds the separator."
                )
            yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}

    return Records.of_rows(source, named(), unit, columns)


def _from_json(source: str, text: str, lines: list[str]) -> Records:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        return _from_json_lines(source, lines, error)
    if isinstance(document, dict):
        values = list(document.values())
        nested = [v for v in values if isinstance(v, list) and v and isinstance(v[0], dict)]
        if len(nested) == 1:
            document = nested[0]
        elif values and all(isinstance(value, list) for value in values):
            return Records.of_columns(source, document)
        elif values and all(isinstance(value, dict) for value in values):
            document = _keyed_rows(document)
        else:
            document = [document]
    if not isinstance(document, list) or not all(isinstance(row, dict) for row in document):
        raise InputError(f"{source} must hold a list of rows or an object of columns.")
    return Records.of_objects(source, enumerate(document, start=1), unit="row")


def _keyed_rows(document: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """Make rows of `{epoch: {metric: value}}`, or of pandas's `{column: {row: value}}`."""
    if all(key.isdecimal() for key in document):
        return [{"epoch": key, **row} for key, row in document.items()]
    labels = dict.fromkeys(label for column in document.values() for label in column)
    return [{name: column.get(label) for name, column in document.items()} for label in labels]


def _from_json_lines(source: str, lines: list[str], whole_file_error: Exception) -> Records:
    objects, broken, other = [], [], []
    for number, line in enumerate(lines, start=1):
        if line.lstrip().startswith("{"):
            try:
                objects.append((number, json.loads(line)))
            except (ValueError, RecursionError):
                broken.append(number)
        elif line.strip():  # trainers print plain text between the records
            other.append(number)
    was_cut_short = broken[-1:] == [len(lines)]
    if len(broken) - was_cut_short >= len(objects):
        raise InputError(f"{source} is not valid JSON: {whole_file_error}.")
    records = Records.of_objects(source, objects, unit="line")
    if skipped := sorted(broken + other):
        records.notices.append(
            Notice(
                "skipped_rows",
                f"{source}: skipped line {truncated_list(skipped)}: not a JSON object.",
            )
        )
    return records
