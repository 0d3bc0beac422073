"""From a user's file, mapping or DataFrame to metric tables with one row per checkpoint."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from histopick._utils.arrays import Array
from histopick._utils.text import truncated_list
from histopick.errors import InputError
from histopick.schemas.common import MAX_EPOCH, MAX_VALUE
from histopick.schemas.selections import BENCHMARK_ROLES, Axis, TableOptions
from histopick.tables import axes, names, percent, runs, shapes
from histopick.tables.columns import assign_roles, make_columns, standard_errors, with_options
from histopick.tables.numbers import DecimalMark, decimal_mark, parse_number
from histopick.tables.records import Header, Records, read_records, records_from_columns
from histopick.tables.replicates import averaged
from histopick.tables.table import MetricTable, Stated

EPOCH_KEYS = ("epoch", "epochs")
STEP_KEYS = ("step", "global_step", "trainer_global_step", "steps", "iteration", "iter")
FILE_KEYS = ("file", "filename", "file_name", "checkpoint", "ckpt", "checkpoint_path", "path")

INDEX_KEYS = EPOCH_KEYS + STEP_KEYS + FILE_KEYS

_HEADER = Header(
    "an epoch, step, iteration or file column",
    lambda keys: not keys.isdisjoint(EPOCH_KEYS + STEP_KEYS),
    otherwise=Header("a file or run", lambda keys: not keys.isdisjoint(FILE_KEYS + runs.RUN_KEYS)),
)


def read_tables(
    source: Any, options: TableOptions, run_axis: Axis | None = None
) -> dict[str, MetricTable]:
    """Read a table for each run in a path, a mapping of columns, a DataFrame or a tracker's
    records.

    A lone run may have no name. `run_axis` is that of the run that the table is to join, and is
    kept where the table allows.
    """
    records, tables = _records(source), {}
    index = records.find(*INDEX_KEYS)

    def mean_of(part: Records, kinds: tuple[str, ...], is_named: bool) -> MetricTable:
        """Average the replicates.

        Folds go first, within each seed, since they are no new models.
        """
        if not kinds:  # a named run may have one score, at no stated time
            return _table(_at_epoch_0(part) if is_named and not index else part, options, run_axis)
        parts = runs.by_column(part, kinds[:1], index).items()
        return averaged(
            {n: mean_of(own, kinds[1:], is_named) for n, own in parts}, kinds[0], part.source
        )

    for owner, columns in runs.by_wandb_column(records, options).items():
        for name, run in runs.by_column(columns, runs.RUN_KEYS, index).items():
            for setting, own in runs.by_setting(run, INDEX_KEYS).items():
                label = " ".join(filter(None, [owner, name, setting]))
                tables[label] = mean_of(own, runs.REPLICATE_KEYS, bool(label))
    return tables


def read_table(source: Any, options: TableOptions, run_axis: Axis | None = None) -> MetricTable:
    """Do as `read_tables`, where only one run will do."""
    table, *others = (
        tables := read_tables(records := _records(source), options, run_axis)
    ).values()
    if others:
        raise InputError(
            f"{records.source} holds several runs ({truncated_list(tables)}). Keep only one, or "
            "choose among them with `histopick select`."
        )
    return table


def _at_epoch_0(records: Records) -> Records:
    rows = [(line, row | {"epoch": "0"}) for line, row in records.rows]
    return replace(records, rows=rows, columns=["epoch", *records.columns])


def _table(records: Records, options: TableOptions, run_axis: Axis | None) -> MetricTable:
    records = shapes.widened(records, INDEX_KEYS)
    if not records.rows:
        raise InputError(f"{records.source} has no rows below its header.")
    if not records.find(*EPOCH_KEYS, *STEP_KEYS):
        file = records.find(*FILE_KEYS)
        if not file:
            raise InputError(
                f"{records.source} has no epoch, step, iteration or file column. "
                f"Its columns are: {truncated_list(records.columns, 30)}."
            )
        records, note = axes.numbered_by_file(records, file, options.axis or run_axis)
        records.warnings += [] if run_axis else [note]  # a run joins on the files themselves
        return replace(_Reader(records, options, run_axis).table(), is_numbered=False)
    return _Reader(records, options, run_axis).table()


def _records(source: Any) -> Records:
    if isinstance(source, Records):
        return source
    if isinstance(source, str | os.PathLike):
        return read_records(Path(source), _HEADER)
    if not hasattr(source, "items"):
        raise InputError("The table must be a path, a mapping of columns or a DataFrame.")
    if set(getattr(getattr(source, "index", None), "names", ())) - {None, *source.keys()}:
        source = source.reset_index()  # a DataFrame indexed by epoch
    return records_from_columns("The table", source)


class _Reader:
    def __init__(self, records: Records, options: TableOptions, run_axis: Axis | None) -> None:
        self.records = records
        self.warnings = list(records.warnings)
        self.with_percent_signs: set[str] = set()
        self.epoch, self.step = records.find(*EPOCH_KEYS), records.find(*STEP_KEYS)
        self.file = records.find(*FILE_KEYS)
        own = {
            c: decimal_mark(row[c] for _, row in records.rows if c in row) for c in records.columns
        }
        shown = set(own.values()) - {None}
        usual = shown.pop() if len(shown) == 1 else None
        self.marks = {column: mark or usual for column, mark in own.items()}

        self.name_of, stated = {}, Stated()
        for header in records.columns:
            if header not in (self.epoch, self.step, self.file):
                name, role, direction = names.split_remarks(header)
                self.name_of[header] = name
                stated.roles |= {name: role} if role else {}
                stated.directions |= {name: direction} if direction else {}
        self.stated = with_options(stated, options, self.name_of.values())
        self.roles = assign_roles(self.name_of.values(), self.stated.roles)
        self.voting = {name for name, role in self.roles.items() if role != "ignored"}
        self.axis = self._axis(options.axis, run_axis)
        self.index = str(self.step if self.axis == "step" else self.epoch)

    def _axis(self, asked: Axis | None, run_axis: Axis | None) -> Axis:
        source = self.records.source
        if not (self.epoch and self.step):
            own: Axis = "epoch" if self.epoch else "step"
            if asked not in (None, own):
                raise InputError(f"{source} has no {asked} column, only {self.epoch or self.step}.")
            return own
        moments = [
            axes.Moment(
                self._whole(row, self.epoch),
                self._whole(row, self.step),
                [n for h in row if self.roles.get(n := self.name_of.get(h, "")) in BENCHMARK_ROLES],
            )
            for _, row in self.records.rows
        ]
        if axes.steps_restart(moments):
            if asked == "step":
                raise InputError(f"{source}: {self.step} does not grow from epoch to epoch.")
            return "epoch"
        if asked or run_axis == "step":
            return asked or "step"
        if axes.has_fractions(moments):
            cause = "its epochs are fractions"
        elif run_axis is None and axes.shares_epochs(moments):
            cause = "several rows share an epoch"
        else:
            return "epoch"
        self.warnings.append(f"{source} goes by step, since {cause}.")
        return "step"

    def table(self) -> MetricTable:
        values: dict[str, dict[int, float]] = {name: {} for name in self.name_of.values()}
        files: dict[int, str] = {}
        epochs: set[int] = set()
        steps: dict[str, dict[int, float]] = {name: {} for name in values}
        repeated: set[int] = set()
        crowded: set[int] = set()
        for line, epoch, step, row in self._rows():
            epochs.add(epoch)
            if self.file in row:
                files[epoch] = row[self.file]
            for name, value in self._values(line, row):
                # Within an epoch the step grows. If it does not, the epoch was run again.
                if epoch in values[name] and not step > steps[name].get(epoch, math.nan):
                    repeated.add(epoch)
                elif epoch in values[name] and name in self.voting:
                    crowded.add(epoch)
                values[name][epoch] = value
                if self.step:
                    steps[name][epoch] = step
        if repeated:
            self.warnings.append(
                f"{self.index} {truncated_list(sorted(repeated))}: listed more than once, "
                "as after a "
                "restart. The last value counts."
            )
        if crowded:
            self.warnings.append(
                f"{self.index} {truncated_list(sorted(crowded))}: scored at several steps, "
                "and only the last "
                "counts. To pick among steps, pass --axis step."
            )
        ordered = sorted(self._checkpoints(epochs, values))
        columns = {n: np.array([v.get(e, math.nan) for e in ordered]) for n, v in values.items()}
        self._to_fractions(columns, ordered)
        return MetricTable(
            ordered,
            make_columns(columns, self.stated),
            self.axis,
            self.stated,
            files,
            warnings=self.warnings,
        )

    def _checkpoints(self, logged: set[int], values: dict[str, dict[int, float]]) -> set[int]:
        """Keep the steps that are checkpoints, of which a trainer's log has far more."""
        scored = {step for name in self.voting for step in values[name]}
        if self.records.is_a_log and scored:
            return scored
        if not (self.axis == "step" and self.epoch and scored and scored < logged):
            return logged
        self.warnings.append(
            f"Left out step {truncated_list(sorted(logged - scored))}, where nothing votes."
        )
        return scored

    def _rows(self) -> Iterator[tuple[int, int, float, dict[str, str]]]:
        """Yield each row with its line, its epoch and its step (NaN if it has none)."""
        placed = [(line, self._epoch(line, row), row) for line, row in self.records.rows]
        # Lightning leaves the epoch out of some rows; another row of the same step has it.
        epoch_at = {row[self.step]: e for _, e, row in placed if e is not None and self.step in row}
        skipped = []
        for line, epoch, row in placed:
            step = row.get(self.step or "", "")
            if (epoch := epoch_at.get(step) if epoch is None else epoch) is not None:
                yield line, epoch, self._number_or_nan(step, "."), row
            elif any(self.name_of.get(header) in self.voting for header in row):
                skipped.append(line)
        if skipped:
            self.warnings.append(
                f"{self.records.source}: skipped {self.records.unit} {truncated_list(skipped)}, "
                f"with no {self.index}."
            )

    def _epoch(self, line: int, row: dict[str, str]) -> int | None:
        cell = row.get(self.index, "")
        if not any(map(str.isdigit, cell)):  # empty, a unit, or a footer such as "mean"
            return None
        epoch = self._whole(row, self.index)
        if not (epoch.is_integer() and 0 <= epoch <= MAX_EPOCH):
            raise InputError(
                f"{self.records.place(line)}: {self.index} is {cell!r}, not a whole number from 0."
                + (" Go by a column of steps." if self.axis == "epoch" and epoch % 1 > 0 else "")
            )
        return int(epoch)

    def _whole(self, row: dict[str, str], column: str) -> float:
        """Parse an epoch or a step. A comma in it marks thousands, unless the table says not."""
        return self._number_or_nan(row.get(column, ""), self.marks[column] or ".")

    def _values(self, line: int, row: dict[str, str]) -> Iterator[tuple[str, float]]:
        for header, cell in row.items():
            if (name := self.name_of.get(header)) is None:
                continue
            try:
                value = parse_number(cell, self.marks[header])
            except ValueError as error:
                if name not in self.voting:
                    continue
                raise InputError(
                    f"{self.records.place(line)}, column {name!r}: {error}. "
                    "Correct it, empty the cell, or leave the column out with --ignore."
                ) from None
            if cell.endswith("%"):
                self.with_percent_signs.add(name)
            if not math.isnan(value):
                yield name, value if abs(value) <= MAX_VALUE else math.inf

    def _number_or_nan(self, cell: str, mark: DecimalMark | None) -> float:
        try:
            return parse_number(cell, mark)
        except ValueError:
            return math.nan

    def _to_fractions(self, columns: dict[str, Array], epochs: list[int]) -> None:
        places, errors = [f"{self.index} {epoch}" for epoch in epochs], standard_errors(columns)
        for name in columns:
            if self.roles[name] not in BENCHMARK_ROLES:
                continue
            if name in errors and (columns[errors[name]] < 0).any():
                raise InputError(f"{self.records.source}: {errors[name]} has a negative value.")
            unit, warning, is_a_share = 1, None, names.is_a_share(name)
            better = self.stated.directions.get(name) or names.direction(name, self.roles[name])
            try:
                if is_a_share or better == "higher":
                    unit, warning = percent.unit_of(
                        columns[name], name, places, is_a_share=is_a_share
                    )
            except InputError as error:
                raise InputError(f"{self.records.source}: {error}") from None
            self.warnings += [warning] if warning else []
            columns[name] /= unit
            # A bare standard error is in the unit that its score was written in.
            if name in errors and errors[name] not in self.with_percent_signs:
                columns[errors[name]] /= 100 if name in self.with_percent_signs else unit
