"""Follow the folders that someone else's trainer writes to."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from histopick.client.api import Api
from histopick.client.scan import CheckpointScan, SavedEpoch
from histopick.encoders.discovery import find_checkpoints
from histopick.encoders.files import CheckpointFile
from histopick.encoders.parts import shards_of
from histopick.errors import InputError
from histopick.files import state_of
from histopick.schemas.runs import CheckpointInfo, Rewind
from histopick.schemas.selections import Axis
from histopick.schemas.suites import Suite

State = tuple[int, str]  # of a file: when it was last written, and its fingerprint


@dataclass
class Watcher:
    api: Api
    run: int
    sources: list[str]
    axis: Axis | None = None
    in_place: bool = False
    start: CheckpointFile | None = None  # it waits for the first file, which tells the axis
    problems: dict[Path, str] = field(default_factory=dict)  # until the file changes
    _seen: dict[Path, State] = field(default_factory=dict)
    _read: dict[Path, State] = field(default_factory=dict)
    _recorded: set[Path] = field(default_factory=set)  # by this watcher, and so of this run

    def poll(self) -> bool:
        """Record the files that are as they were at the last poll. Gives whether any was new."""
        files, before, self._seen = {}, self._seen, {}
        for source in self.sources:
            with suppress(InputError, OSError):  # there is none yet, or one was just deleted
                for file in find_checkpoints([source]):
                    files[file.path] = file
                    with suppress(InputError, OSError):  # some of its parts are still to come
                        self._seen[file.path] = _state_of(file.path)
        self.problems = {path: text for path, text in self.problems.items() if path in files}
        changed = [path for path, state in self._seen.items() if state != self._read.get(path)]
        ready = [path for path in changed if self._seen[path] == before.get(path)]
        for path in sorted(ready, key=self._seen.__getitem__):  # in the order of their writing
            self._take(files[path])
            self._read[path] = self._seen[path]
        if ready:
            self.api.reconcile(self.run)
        return bool(changed)

    def _take(self, file: CheckpointFile) -> None:
        run = self.api.run_info(self.run)
        if self.start and self.start.path.absolute() == file.path.absolute():
            return
        files = [self.start, file] if self.start and not self._recorded else [file]
        scan = CheckpointScan(
            self.api,
            files,
            run.suite or Suite(),
            run,
            self.axis,
            self.in_place,
            is_whole=False,
            start=self.start,
        )
        scan.require_a_fitting_start()
        scan.take_axis()
        known = {checkpoint.epoch: checkpoint for checkpoint in self.api.checkpoints(self.run)}
        scan.pruned = {checkpoint.weights for checkpoint in known.values() if checkpoint.pruned}
        scan.record(self.run, (self._reconciled(saved, known) for saved in scan.epochs()))
        self.problems.pop(file.path, None)
        if not scan.problems:
            self._recorded.add(file.path)
        for problem in scan.problems:
            self.problems[file.path] = problem
            self.api.reporter.note(f"{problem} It is read again when it changes.")

    def _reconciled(self, saved: SavedEpoch, known: dict[int, CheckpointInfo]) -> SavedEpoch:
        """A file that is written anew, with other weights for a known epoch, means a restart.

        The run refuses any other file with such weights, be it a side copy or another run's.
        """
        label, before = saved.file.label, known.get(saved.epoch)
        saved.update.in_training = True
        is_rewritten = saved.file.path in self._recorded and any(
            c.file == label for c in known.values() if c.epoch >= saved.epoch
        )
        if before and before.weights == saved.update.weights:
            is_lasting = any(map(str.isdigit, label))  # which `checkpoint.pth` is not
            if not is_lasting and before.file not in (None, label):
                saved.update.file, saved.update.location = before.file, before.location
        elif before and before.weights and is_rewritten:
            self.api.http.send("POST", f"/runs/{self.run}/rewind", Rewind(to=saved.epoch))
            saved.update.replace, axis = True, saved.update.axis or "epoch"
            self.api.reporter.note(
                f"{label} now has other weights for {axis} {saved.epoch}, as after a restart. "
                f"The run goes on from these, and forgets its later {axis}s."
            )
        return saved


def _state_of(path: Path) -> State:
    parts = [path, *shards_of(path)]
    return max(part.stat().st_mtime_ns for part in parts), state_of(parts)
