"""From a user's file, mapping or DataFrame to metric tables with one row per checkpoint."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from histopick._utils import filenames
from histopick._utils.arrays import Array
from histopick._utils.text import truncated_list
from histopick.errors import InputError
from histopick.schemas.common import MAX_EPOCH, MAX_VALUE, Axis, Notice
from histopick.schemas.selections import BENCHMARK_ROLES, TableOptions
from histopick.tables import names, numbers, runs
from histopick.tables.formats import Header, read_records
from histopick.tables.numbers import DecimalMark, decimal_mark, parse_number, parsed
from histopick.tables.records import Cells, Records, text_of
from histopick.tables.runs import averaged
from histopick.tables.table import (
    ScoreTable,
    Stated,
    assign_roles,
    make_columns,
    standard_errors,
    with_options,
)

EPOCH_KEYS = ("epoch", "train_epoch", "current_epoch", "epoch_num", "epoch_number")
STEP_KEYS = (
    *("step", "global_step", "trainer_global_step", "train_global_step", "iteration", "iter"),
    *("training_step", "train_step", "num_step", "checkpoint_step", "ckpt_step"),
)
FILE_KEYS = ("file", "filename", "file_name", "checkpoint", "ckpt", "checkpoint_path", "path")

INDEX_KEYS = EPOCH_KEYS + STEP_KEYS + FILE_KEYS

_HEADER = Header(
    "an epoch, step, iteration or file column",
    lambda keys: not keys.isdisjoint(EPOCH_KEYS + STEP_KEYS),
    otherwise=Header("a file or run", lambda keys: not keys.isdisjoint(FILE_KEYS + runs.RUN_KEYS)),
)


def read_tables(
    source: Any, options: TableOptions, run_axis: Axis | None = None
) -> dict[str, ScoreTable]:
    """Read a table for each run in a path, a mapping of columns, a DataFrame or a tracker's
    records.

    A lone run may have no name. `run_axis` is that of the run that the table is to join, and is
    kept where the table allows.
    """
    records, tables = _records(source), {}
    index = records.find(*INDEX_KEYS)

    def mean_of(part: Records, kinds: tuple[str, ...], is_named: bool) -> ScoreTable:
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


def read_table(source: Any, options: TableOptions, run_axis: Axis | None = None) -> ScoreTable:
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
    zeros = Cells(records.lines, np.zeros(len(records.lines)))
    return records.with_cells({"epoch": zeros} | records.cells)


def _table(records: Records, options: TableOptions, run_axis: Axis | None) -> ScoreTable:
    if not len(records.lines):
        raise InputError(f"{records.source} has no rows below its header.")
    records = runs.widened(records, INDEX_KEYS)
    if not records.find(*EPOCH_KEYS, *STEP_KEYS):
        file = records.find(*FILE_KEYS)
        if not file:
            raise InputError(
                f"{records.source} has no epoch, step, iteration or file column. "
                f"Its columns are: {truncated_list(records.columns, 30)}."
            )
        records, note = numbered_by_file(records, file, options.axis or run_axis)
        records.notices += [] if run_axis else [note]  # a run joins on the files themselves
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
    return Records.of_columns("The table", source)


def _mark_of(cells: Cells) -> DecimalMark | None:
    if cells.is_text:
        return decimal_mark({*cells.values})
    return "." if (cells.values != np.floor(cells.values)).any() else None


class _Reader:
    """Turns one run's cells into its table, a column at a time."""

    def __init__(self, records: Records, options: TableOptions, run_axis: Axis | None) -> None:
        self.records, self.notices = records, [*records.notices]
        self.epoch, self.step = records.find(*EPOCH_KEYS), records.find(*STEP_KEYS)
        self.file = records.find(*FILE_KEYS)

        by_name, stated = defaultdict(list), Stated()
        for header, cells in records.cells.items():
            if header not in (self.epoch, self.step, self.file):
                name, role, direction = names.split_remarks(header)
                by_name[name].append(cells)
                stated.roles |= {name: role} if role else {}
                stated.directions |= {name: direction} if direction else {}
        self.metrics = {name: Cells.merged(parts) for name, parts in by_name.items()}
        self.stated = with_options(stated, options, self.metrics)
        self.roles = assign_roles(self.metrics, self.stated.roles)
        self.voting = [name for name, role in self.roles.items() if role != "ignored"]

        self.marks = {
            name: _mark_of(cells) for name, cells in (records.cells | self.metrics).items()
        }
        if len(shown := {*self.marks.values()} - {None}) == 1:
            self.marks = dict.fromkeys(self.marks, shown.pop())
        self.steps = self._counts(self.step)
        self.axis = self._axis(options.axis, run_axis)
        self.index = str(self.step if self.axis == "step" else self.epoch)

    def table(self) -> ScoreTable:
        positions = self._positions()
        numbers = {name: self._numbers(name, positions) for name in self.metrics}
        epochs = self._checkpoints(positions, numbers)
        values = self._last_values(positions, numbers, epochs)
        files = {}
        if self.file:
            cells = self.records.cells[self.file]
            named = zip(positions[self._rows(cells)].tolist(), cells.texts(), strict=True)
            files = {epoch: file for epoch, file in named if epoch >= 0}
        del positions, numbers  # each may take hundreds of megabytes
        self._to_fractions(values, epochs)
        columns = make_columns(values, self.stated)
        return ScoreTable(
            epochs.tolist(), columns, self.axis, self.stated, files, notices=self.notices
        )

    def _rows(self, cells: Cells) -> Array | slice:
        is_full = len(cells.lines) == len(self.records.lines)
        return slice(None) if is_full else np.searchsorted(self.records.lines, cells.lines)

    def _counts(self, column: str | None) -> Array:
        """Parse each row's epoch or step. A comma marks thousands, unless the table says not."""
        if column is None:
            return np.broadcast_to(np.nan, len(self.records.lines))
        cells = self.records.cells[column]
        return self.records.by_row(cells.lines, parsed(cells, self.marks[column] or "."), np.nan)

    def _axis(self, asked: Axis | None, run_axis: Axis | None) -> Axis:
        source = self.records.source
        if not (self.epoch and self.step):
            own: Axis = "epoch" if self.epoch else "step"
            if asked not in (None, own):
                raise InputError(f"{source} has no {asked} column, only {self.epoch or self.step}.")
            return own
        epochs, steps = self._counts(self.epoch), self.steps
        benchmarks = [c for name, c in self.metrics.items() if self.roles[name] in BENCHMARK_ROLES]
        is_scored = self._have_any(benchmarks)
        if steps_restart(epochs[is_scored], steps[is_scored]):
            if asked == "step":
                raise InputError(f"{source}: {self.step} does not grow from epoch to epoch.")
            return "epoch"
        if asked or run_axis == "step":
            return asked or "step"
        if has_fractions(epochs):
            cause = "its epochs are fractions"
        elif run_axis is None and any(
            shares_epochs(epochs[rows], steps[rows]) for rows in map(self._rows, benchmarks)
        ):
            cause = "several rows share an epoch"
        else:
            return "epoch"
        self._warn("goes_by_step", f"{source} goes by step, since {cause}.")
        return "step"

    def _have_any(self, columns: Iterable[Cells]) -> Array:
        """Tell for each row whether one of these columns has a cell there."""
        found = np.zeros(len(self.records.lines), bool)
        for cells in columns:
            found[self._rows(cells)] = True
        return found

    def _positions(self) -> Array:
        """Return each row's epoch or step, or -1 if it has none."""
        cells, counts = self.records.cells[self.index], self._counts(self.index)
        own = counts[self._rows(cells)]
        is_whole = (own == np.floor(own)) & (own >= 0) & (own <= MAX_EPOCH)
        for line, value in zip(*cells.where(~is_whole), strict=True):
            if any(map(str.isdigit, cell := text_of(value))):  # and no unit, or footer like "mean"
                has_a_fraction = counts[np.searchsorted(self.records.lines, line)].item() % 1 > 0
                raise InputError(
                    f"{self.records.place(line)}: {self.index} is {cell!r}, not a whole number "
                    "from 0."
                    + (
                        " Go by a column of steps."
                        if self.axis == "epoch" and has_a_fraction
                        else ""
                    )
                )
        positions = np.where(np.isfinite(counts), counts, -1).astype(int)

        if self.step and (positions < 0).any():
            # Lightning leaves the epoch out of some rows; another row of the same step has it.
            steps, is_placed = self.records.codes(self.step), positions >= 0
            is_a_guide = is_placed & np.isfinite(self.steps)
            at_step = np.full(len(steps), -1)
            at_step[steps[is_a_guide]] = positions[is_a_guide]
            positions = np.where(is_placed, positions, at_step[steps])
        is_skipped = (positions < 0) & self._have_any(self.metrics[n] for n in self.voting)
        if is_skipped.any():
            lines = truncated_list(self.records.lines[is_skipped])
            self._warn(
                "skipped_rows",
                f"{self.records.source}: skipped {self.records.unit} {lines}, with no "
                f"{self.index}.",
            )
        return positions

    def _numbers(self, name: str, positions: Array) -> Cells:
        """Parse a metric in the rows that have a position. One that votes must be all numbers."""
        cells, mark = self.metrics[name], self.marks[name]
        values, is_placed = parsed(cells, mark), positions[self._rows(cells)] >= 0
        is_missing = np.isnan(values)
        suspects = cells.where(is_missing & is_placed & (name in self.voting))
        for line, cell in zip(*suspects, strict=True):
            try:
                parse_number(cell, mark)
            except ValueError as error:
                raise InputError(
                    f"{self.records.place(line)}, column {name!r}: {error}. "
                    "Correct it, empty the cell, or leave the column out with --ignore."
                ) from None
        if (is_huge := np.abs(values) > MAX_VALUE).any():
            values = np.where(is_huge, np.inf, values)
        numbers, is_kept = Cells(cells.lines, values), is_placed & ~is_missing
        return numbers if is_kept.all() else numbers.where(is_kept)

    def _checkpoints(self, positions: Array, numbers: dict[str, Cells]) -> Array:
        """Keep the steps that are checkpoints, of which a trainer's log has far more."""
        logged = np.unique(positions[positions >= 0])
        scored = np.unique(positions[self._have_any(numbers[name] for name in self.voting)])
        if self.records.is_a_log and len(scored):
            return scored
        if not (self.axis == "step" and self.epoch and 0 < len(scored) < len(logged)):
            return logged
        left_out = truncated_list(np.setdiff1d(logged, scored, assume_unique=True))
        self._warn("unscored_steps", f"Left out step {left_out}, where nothing votes.")
        return scored

    def _last_values(
        self, positions: Array, numbers: dict[str, Cells], epochs: Array
    ) -> dict[str, Array]:
        """Give each metric its last value at each of `epochs`, and warn if it had several."""
        values, repeated, crowded = {}, set[int](), set[int]()
        for name, cells in numbers.items():
            own, steps = positions[rows := self._rows(cells)], self.steps[rows]
            if np.array_equal(own, epochs):  # the usual case, which needs no copy
                values[name] = cells.values
                continue
            order = np.argsort(own, kind="stable")
            own, steps = own[order], steps[order]
            # Within an epoch the step grows. If it does not, the epoch was run again.
            is_again, is_later = own[1:] == own[:-1], steps[1:] > steps[:-1]
            repeated.update(np.unique(own[1:][is_again & ~is_later]).tolist())
            if name in self.voting:
                crowded.update(np.unique(own[1:][is_again & is_later]).tolist())
            is_kept = np.isin(own, epochs)
            is_kept[:-1] &= ~is_again
            values[name] = np.full(len(epochs), np.nan)
            values[name][np.searchsorted(epochs, own[is_kept])] = cells.values[order[is_kept]]
        if repeated:
            self._warn(
                "repeated_rows",
                f"{self.index} {truncated_list(sorted(repeated))}: listed more than once, as after "
                "a restart. The last value counts.",
            )
        if crowded:
            self._warn(
                "several_steps",
                f"{self.index} {truncated_list(sorted(crowded))}: scored at several steps, and "
                "only the last counts. To pick among steps, pass --axis step.",
            )
        return values

    def _to_fractions(self, columns: dict[str, Array], epochs: Array) -> None:
        errors = standard_errors(columns)
        for name in columns:
            if self.roles[name] not in BENCHMARK_ROLES:
                continue
            if name in errors and (columns[errors[name]] < 0).any():
                raise InputError(f"{self.records.source}: {errors[name]} has a negative value.")
            unit, notice, is_a_share = 1, None, names.is_a_share(name)
            better = self.stated.directions.get(name) or names.direction(name, self.roles[name])
            try:
                if is_a_share or better == "higher":
                    unit, notice = numbers.unit_of(
                        columns[name],
                        name,
                        lambda row: f"{self.index} {epochs[row]}",
                        is_a_share=is_a_share,
                    )
            except InputError as error:
                raise InputError(f"{self.records.source}: {error}") from None
            self.notices += [notice] if notice else []
            if unit != 1:
                columns[name] = columns[name] / unit
            # A bare standard error is in the unit that its score was written in.
            if name in errors and not self._has_percent_signs(errors[name]):
                unit = 100 if self._has_percent_signs(name) else unit
                columns[errors[name]] = columns[errors[name]] / unit

    def _has_percent_signs(self, name: str) -> bool:
        cells = self.metrics[name]
        return cells.is_text and any(cell.endswith("%") for cell in cells.values)

    def _warn(self, code: str, text: str) -> None:
        self.notices.append(Notice(code, text))


def has_fractions(epochs: Array) -> bool:
    return bool((epochs[np.isfinite(epochs)] % 1).any())


def shares_epochs(epochs: Array, steps: Array) -> bool:
    """Tell, from the rows that score a benchmark, whether two in turn differ only in their step."""
    epochs, steps = (each[np.isfinite(epochs)] for each in (epochs, steps))
    return bool(((epochs[1:] == epochs[:-1]) & (steps[1:] > steps[:-1])).any())


def steps_restart(epochs: Array, steps: Array) -> bool:
    """Tell whether steps are counted within each epoch, so that they cannot order the rows."""
    is_known = np.isfinite(epochs) & np.isfinite(steps)
    distinct, places = np.unique(epochs[is_known], return_inverse=True)
    np.minimum.at(firsts := np.full(len(distinct), np.inf), places, steps[is_known])
    return bool((np.diff(firsts) <= 0).any())


def numbered_by_file(records: Records, column: str, axis: Axis | None) -> tuple[Records, Notice]:
    """Give each file an epoch or a step, and say in a sentence where those came from."""
    own, others = records.cells[column], [c.lines for n, c in records.cells.items() if n != column]
    named = own.where(np.isin(own.lines, np.concatenate([[], *others]))).texts()
    files = [file for file in dict.fromkeys(named) if names.key(file) not in runs.FOOTERS]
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
            note = Notice(
                "numbered_by_name",
                f"Each {index} is the number in its file's name, so {last} is the last.",
            )
            break
    else:
        index, numbers = axis or "epoch", list(range(1, len(files) + 1))
        note = Notice(
            "numbered_by_order",
            f"Not every file's name has a number, so each {index} is only a place in the list, "
            f"and {files[-1]} is taken for the last. To be sure of the order, add a column of "
            f"{index}s.",
        )
    number_of = dict(zip(files, numbers, strict=True))
    placed = Cells(own.lines, np.array([*map(number_of.get, own.texts())], float))
    return records.with_cells({index: placed.where(placed.values >= 0)} | records.cells), note


def _number_in_path(file: str) -> int | None:
    path = PureWindowsPath(file)  # which takes either slash
    own = filenames.number_in(path.stem)
    return filenames.number_in(path.parent.name) if own is None else own
