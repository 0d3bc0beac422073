"""A folder of TensorBoard's event files."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import (
    EventFileLoader,
    LegacyEventFileLoader,
)
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary as Values
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_ndarray

from histopick._utils.files import atomic_write
from histopick.trackers.base import EVENT_FILES, PREFIX, Points, Row, Summary, Tracker, rows_of

Point = tuple[str, int, float]  # its tag, step and value

SPLITS = {"train", "training", "val", "valid", "validation", "test", "eval"}


class TensorBoard(Tracker):
    @property
    def path(self) -> Path:
        return Path(self.place).expanduser()

    def history(self) -> Iterator[Row]:
        """Yield the rows. Each folder is a run, unless it is a split or lies within a run."""
        self.path.stat()
        top = self.path if self.path.is_dir() else self.path.parent
        files = sorted(top.rglob(EVENT_FILES)) if top == self.path else [self.path]
        by_folder: dict[Path, list[Point]] = defaultdict(list)
        for file in sorted(files, key=lambda file: file.name):  # which begins with its time
            _add_scalars(file, by_folder[file.parent])
        folders = {folder for folder, own in by_folder.items() if own}
        points: dict[Path, list[Point]] = defaultdict(list)
        for folder in sorted(folders):
            run = min(folders & {folder, *folder.parents}, key=lambda each: len(each.parts))
            run = run.parent if run != top and run.name.lower() in SPLITS else run
            prefix = "".join(f"{part}/" for part in folder.relative_to(run).parts)
            points[run] += [(prefix + tag, step, value) for tag, step, value in by_folder[folder]]
        for run, own in sorted(points.items()):
            name = {"run": run.relative_to(top).as_posix()} if len(points) > 1 else {}
            yield from (row | name for row in rows_of(own))

    def write(self, points: Points, summary: Summary) -> None:
        """Write our file anew, since TensorBoard forgets what lies after a step that comes late."""
        old = sorted(self.path.glob("events.out.tfevents.*.histopick"))
        events = {
            _key(event): event
            for file in old
            for event in LegacyEventFileLoader(str(file)).Load()
            if event.summary.value
        }
        wanted = [
            Event(step=step, summary=Values(value=[Values.Value(tag=name, simple_value=value)]))
            for (name, step), value in points.items()
        ]
        wanted += [
            Event(summary=text_pb(PREFIX + name, str(text))) for name, text in summary.items()
        ]
        new = {_key(e): e for e in wanted if e.summary != events.get(_key(e), Event()).summary}
        if not new:
            return
        for event in new.values():
            event.wall_time = time.time()
        start = Event(wall_time=time.time(), file_version="brain.Event:2")
        name = f"events.out.tfevents.{time.time():.6f}.histopick"
        _write(self.path / name, [start, *(e for _, e in sorted((events | new).items()))])
        for file in old:
            file.unlink(missing_ok=True)


def _add_scalars(file: Path, points: list[Point]) -> None:
    plugins: dict[str, str] = {}  # only a tag's first value need say what it is
    for event in EventFileLoader(str(file)).Load():
        if event.session_log.status == SessionLog.START:  # a restart, which abandons later steps
            points[:] = [point for point in points if point[1] < event.step]
        for value in event.summary.value:
            if plugins.setdefault(value.tag, value.metadata.plugin_data.plugin_name) == "scalars":
                points.append((value.tag, event.step, float(str(make_ndarray(value.tensor)))))


def _key(event: Event) -> tuple[int, str]:
    return event.step, event.summary.value[0].tag


def _write(path: Path, events: Iterable[Event]) -> None:
    with atomic_write(path) as file:
        writer = RecordWriter(file)
        for event in events:
            writer.write(event.SerializeToString())
