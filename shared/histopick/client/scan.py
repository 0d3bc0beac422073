"""From the files of a run to one record per epoch or step. A bad file stops only itself."""

import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, cast, get_args

from rich.filesize import decimal

from histopick._utils.filenames import EPOCH
from histopick._utils.text import counted, printable
from histopick.checkpoints.files import CheckpointFile, shards_of
from histopick.client.api import Api
from histopick.client.axes import START, Counters, axis_for, go_by_step
from histopick.client.weights import (
    Numbers,
    Weights,
    known_weights,
    location_of,
    prepare_weights,
    reader_of,
    reading_of,
    stored_position,
)
from histopick.errors import HistopickError, InputError
from histopick.schemas.common import MAX_EPOCH, Axis
from histopick.schemas.readings import Location, Reading, ReadOptions, detected_in
from histopick.schemas.runs import CheckpointInfo, CheckpointUpdate, RunInfo
from histopick.schemas.selections import TableOptions
from histopick.schemas.suites import BranchName, Suite
from histopick.selection.budget import coarse_to_fine
from histopick.tables.reading import read_table

LARGE_COPY_BYTES = 10**9


@dataclass(frozen=True)
class SavedEpoch:
    epoch: int
    file: CheckpointFile
    size: int
    update: CheckpointUpdate


@dataclass
class CheckpointScan:
    api: Api
    files: list[CheckpointFile]
    suite: Suite  # which says how to read them
    run: RunInfo | None = None  # unless it is new
    asked_axis: Axis | None = None
    in_place: bool = False
    problems: list[str] = field(default_factory=list)
    is_whole: bool = True  # so that a lone file may do without an epoch
    is_a_share: bool = False  # a shard's, which leaves the files without an epoch to the gathering
    pruned: Collection[str | None] = ()  # weights that the run has let go of, and is not sent again
    start: CheckpointFile | None = None  # the one of the files that training began from
    is_scouted: bool = False  # as if in training, its budget gives it only a first spread
    _has_guessed: bool = False

    @property
    def options(self) -> ReadOptions:
        options = self.suite.reading_options(reader_of(self.run).version)
        return options.with_base(self.start.path if self.start else None)

    @cached_property
    def positions(self) -> dict[CheckpointFile, Counters]:
        positions = {}
        for file in self.files:
            with suppress(InputError):  # reading its weights will tell of it
                positions[file] = self._position(
                    file, stored_position(self.api, file, self.options.version)
                )
        return positions

    @cached_property
    def known(self) -> list[CheckpointInfo]:
        """Return the checkpoints that the run had when the scan began."""
        return self.api.checkpoints(self.run.id) if self.run else []

    @cached_property
    def axis(self) -> Axis:
        return axis_for([*self.positions.values()], self.run, self.known, self.asked_axis)

    @cached_property
    def last_reading(self) -> Reading | None:
        """Return how the most trained file is read, which shows its model best."""
        order = {
            file: (at.epoch or 0, at.step or 0)
            for file, at in self.positions.items()
            if file != self.start
        }
        for file in sorted(order, key=order.__getitem__, reverse=True):
            with suppress(InputError):  # reading its weights will tell of it
                return reading_of(self.api, file, self._options_of(file))
        return None

    def epochs(self, *, upload: bool = True) -> Iterator[SavedEpoch]:
        seen: dict[int, SavedEpoch] = {}
        losses, axis = cache(losses_in_dino_log), self.axis
        if upload and not self.in_place:
            self._announce_large_copy()
        with self.api.reporter.task("Reading checkpoints", len(self.files)) as progress:
            for file in self._in_order():
                try:
                    location = location_of(self.api, file)
                    if weights := self._weights(file, upload, location):
                        # `last.safetensors` needs no epoch if it repeats another file.
                        repeats = any(s.update.weights == weights.digest for s in seen.values())
                        epoch = self._number(file, weights, repeats)
                        if epoch is not None and epoch not in seen:
                            seen[epoch] = self._saved(epoch, file, weights, location, losses)
                            yield seen[epoch]
                        elif epoch is not None and _are_rivals(seen[epoch].update, weights):
                            raise _collision(axis, file, seen[epoch])
                except InputError as error:
                    self.problems.append(str(error))
                progress.advance(1)

    @cached_property
    def _first(self) -> tuple[CheckpointFile, str | None] | None:
        """Find the first file that can be read, and its model, which the others must be too."""
        for file in self.files if len(self.files) > 1 else ():
            with suppress(InputError):  # reading its weights will tell of it
                return file, self._hashed(file).reading.shape
        return None

    def _in_order(self) -> list[CheckpointFile]:
        """Sort the files as their scores are wanted. The start tells how the others are read."""
        numbers = {
            file: at.epoch if self.axis == "epoch" or at.step is None else at.step
            for file, at in self.positions.items()
        }
        every = sorted(number for number in {*numbers.values()} if number is not None)
        turns: dict[int | None, int] = {
            every[place]: n for n, place in enumerate(coarse_to_fine(len(every)))
        }
        return sorted(
            self.files, key=lambda f: (f != self.start, turns.get(numbers.get(f), len(turns)))
        )

    def require_a_fitting_start(self) -> None:
        """Refuse a start that is another model, or whose place a trained checkpoint has."""
        others = {file: at for file, at in self.positions.items() if file != self.start}
        if not (self.start and others):
            return
        start = self._hashed(self.start)
        first = min(others, key=lambda file: getattr(others[file], self.axis) != 0)
        try:
            trained = self._hashed(first)
        except InputError:  # reading its weights will tell of it
            return
        if trained.reading.shape != start.reading.shape:
            raise InputError(
                f"--init is {start.reading.shape}, but {first.label} is {trained.reading.shape}. "
                "Give the weights that this training began from."
            )
        if getattr(others[first], self.axis) == 0 and trained.digest != start.digest:
            raise InputError(
                f"--init puts {self.start.label} at {self.axis} 0, and {first.label} is there too. "
                "If that is the start, leave out --init. Otherwise number the files from 1, or put "
                "each one's step in its name."
            )

    def common_branch(self) -> BranchName | None:
        """Return the one branch that all the files have, if only some have the suite's."""
        held = self._held_branches
        common = [name for name in get_args(BranchName) if all(name in own for own in held)]
        if not common or self.suite.branch in common or len({*held}) < 2:
            return None
        self.api.reporter.note_once(
            f"Not every checkpoint has a {self.suite.branch}, so the {common[0]} of each is scored."
        )
        return cast(BranchName, common[0])

    @cached_property
    def _held_branches(self) -> set[tuple[str, ...]]:
        """Find the sets of branches in the run, from one file of each form of name."""
        readings = [c.reading for c in self.known if c.reading and c.reading.passed_on is None]
        forms = {re.sub(r"\d+", "", file.label): file for file in self.files if file != self.start}
        for file in forms.values() if len(forms) + bool(readings) > 1 else ():
            with suppress(InputError):  # reading its weights will tell of it
                readings.append(reading_of(self.api, file, self.options))
        return {tuple(reading.branches) for reading in readings if reading.branches}

    def detected(self) -> dict[str, Any]:
        """Give the corrections that the run will have, once these files are recorded."""
        start = [self._reading(self.start, self._hashed(self.start))] if self.start else []
        readings = [*start, *filter(None, [self.last_reading])]
        return detected_in(readings, self.suite.branch, self.suite.detected)

    def take_axis(self) -> None:
        """Renumber the run's checkpoints, if these files make it go by step."""
        if self.run and self.axis == "step":
            go_by_step(self.api, self.run)

    def record(self, run: int, epochs: Iterable[SavedEpoch]) -> int:
        """Record the epochs, and return how many the run took.

        Its picks wait until it is reconciled.
        """
        taken = 0
        for saved in epochs:
            try:
                saved.update.in_training |= self.is_scouted
                update = saved.update.model_copy(update={"more_follow": True})
                self.api.put_checkpoint(run, saved.epoch, update)
                taken += 1
            except InputError as error:
                self.problems.append(f"{saved.file.path}: {error}")
        return taken

    def _hashed(self, file: CheckpointFile) -> Weights:
        return prepare_weights(self.api, file, self._options_of(file), upload=False)

    def _reading(self, file: CheckpointFile, weights: Weights) -> Reading:
        passed_on = weights.shown if file == self.start else None
        source = file.source or weights.reading.source
        return weights.reading.model_copy(update={"source": source, "passed_on": passed_on})

    def _position(self, file: CheckpointFile, stored: Numbers) -> Counters:
        return START if file == self.start else Counters.of(file, stored)

    def _options_of(self, file: CheckpointFile) -> ReadOptions:
        """Choose how to read a file.

        The start is often a published model, without the run's key.
        """
        if file == self.start and self.options.key:
            try:
                reading_of(self.api, file, self.options)
            except InputError:
                return self.options.model_copy(update={"key": None})
        return self.options

    def _announce_large_copy(self) -> None:
        new = [file for file in self.files if not (file.is_in_a_cache or self._is_stored(file))]
        with suppress(InputError, OSError):  # reading its weights will tell of it
            parts = (part for file in new for part in (file.path, *shards_of(file.path)))
            if sum(part.stat().st_size for part in parts) < LARGE_COPY_BYTES:
                return

            from histopick.checkpoints.checkpoint import read_checkpoint  # brings torch

            # A file's own size counts its optimiser, which is not kept.
            first = read_checkpoint(new[0].path, None, self.options)
            if (size := first.size * len(new)) < LARGE_COPY_BYTES:
                return
            amount = f"Copying {counted(len(new), 'checkpoint')}, about {decimal(size)},"
            self.api.reporter.note(
                f"{amount} into {self.api.home}, which has "
                f"{decimal(shutil.disk_usage(self.api.home).free)} free. With --in-place, they are "
                "scored where they lie."
                if self.api.http.embedded
                else f"{amount} to {self.api.http.url}. Without HISTOPICK_URL, --in-place would "
                "score them where they lie."
            )

    def _is_stored(self, file: CheckpointFile) -> bool:
        with suppress(InputError):
            if known := known_weights(self.api, file, self.options):
                return known.digest in self.pruned or self.api.transfers.has(known.digest)
        return False

    def _weights(
        self,
        file: CheckpointFile,
        upload: bool,
        location: Location | None,
    ) -> Weights | None:
        """Prepare a file's weights, or return None if they were pruned."""
        prepare = partial(prepare_weights, self.api, file, self._options_of(file))
        if self.pruned and prepare(upload=False).digest in self.pruned:
            return None
        if self.in_place and not location:
            self.api.reporter.note_once(
                f"{file.label} is not a file of yours that could be scored in place, so it is "
                "copied."
            )
        weights = prepare(upload=upload and not (self.in_place and location))
        if (first := self._first) and first[1] != weights.reading.shape:
            raise InputError(
                f"{file.path} is {weights.reading.shape}, but {first[0].path} is {first[1]}; only "
                "the second is used. Make them separate runs."
            )
        branch, own = self.suite.branch, weights.reading.branches
        is_mixed = any(branch in held for held in self._held_branches)
        if own and file != self.start and branch not in own and is_mixed:
            raise InputError(
                f"{file.label} has no {branch}, unlike the run's other checkpoints. To score all "
                f"of them alike, give --branch {own[0]}."
            )
        last = self.last_reading if len(self.files) > 1 else None
        for warning in weights.reading.warnings(self.suite.settings().encoder, last):
            self.api.reporter.note_once(warning)
        return weights

    def _saved(
        self,
        number: int,
        file: CheckpointFile,
        weights: Weights,
        location: Location | None,
        losses: Callable[[Path], dict[int, float]],
    ) -> SavedEpoch:
        is_in_the_log = weights.epoch is not None and self.axis == "epoch"
        loss = (losses(file.path.parent) if is_in_the_log else {}).get(number, weights.loss)
        is_its_own = self.run and file.label.startswith(f"{self.run.name}@")  # and so no file
        update = {
            "weights": weights.digest,
            "file": None if is_its_own else printable(file.label),
            "step": number if self.axis == "step" else self._position(file, weights).step,
            "axis": "step" if self.axis == "step" else None,
            "loss": None if file == self.start else loss,  # which was another training's
            "reading": self._reading(file, weights),
            "location": location,
            "in_place": self.in_place and location is not None,
        }
        checked = CheckpointUpdate.checked(update, file.path)
        return SavedEpoch(number, file, weights.size, checked)

    def _number(self, file: CheckpointFile, stored: Numbers, repeats: bool) -> int | None:
        if file == self.start:
            return 0
        axis, position = self.axis, Counters.of(file, stored)
        number = position.epoch if axis == "epoch" else position.step
        is_bare = number is None and (stored.epoch is None or self.asked_axis == "step")
        is_guessed = is_bare or (stored.epoch is None and axis == "epoch")
        if is_bare and not EPOCH.search(file.label):
            number = file.epoch_in_name()  # a bare number, which counts whatever the run does
        if number is None and (repeats or self.is_a_share):
            return None
        if number is None and self.is_whole and len(self.files) == 1 and not self.asked_axis:
            return 0
        if number is None or number > MAX_EPOCH:
            raise InputError(
                f"{file.label} stores no {axis}, and its name holds none. "
                f"Put the {axis} in its name, or evaluate it as a run of its own."
            )
        if is_guessed and file.has_several_numbers() and not self._has_guessed:
            self._has_guessed = True
            self.api.reporter.note(
                f"{file.label} is taken as {axis} {number}, its last number. If that is wrong, "
                f"put `{axis}` before the right one in each name, and start a new run."
            )
        return number


def _are_rivals(first: CheckpointUpdate, second: Weights) -> bool:
    """Tell two models from two saves of one, such as DINOv3's whole state and its teacher's."""
    is_a_part = first.reading and first.reading.overlaps_in_part(second.reading)
    return first.weights != second.digest and not is_a_part


def _collision(axis: Axis, file: CheckpointFile, other: SavedEpoch) -> InputError:
    by_step = " If they are steps of one run, give --axis step." if axis == "epoch" else ""
    return InputError(
        f"{file.path} and {other.file.path} are both {axis} {other.epoch}, with other weights; "
        f"only the second is used. Make them separate runs.{by_step}"
    )


def losses_in_dino_log(folder: Path) -> dict[int, float]:
    """Read the training loss by stored epoch, which in DINO is one more than the log's epoch."""
    try:
        log = read_table(folder / "log.txt", TableOptions()).to_columns()
    except HistopickError:
        return {}  # the loss is only shown, so a missing or foreign log is no reason to stop
    losses = zip(log["epoch"], log.get("train_loss", []), strict=False)
    return {int(e) + 1: loss for e, loss in losses if e is not None and loss is not None}
