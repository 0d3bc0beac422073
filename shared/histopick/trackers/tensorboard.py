"""A folder of TensorBoard's event files."""

import io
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

from histopick.trackers.base import EVENT_FILES, PREFIX, Points, Row, Summary, Tracker, rows_of

Point = tuple[str, int, float]  # its tag, step and value

OWN_FOLDER, OWN_FILE = "histopick-", "events.out.tfevents.0.histopick"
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
        ours = [folder for folder in by_folder if folder != top and (folder / OWN_FILE).exists()]
        points: dict[Path, list[Point]] = defaultdict(list)
        for folder in ours:  # a lone one belongs with the trainer's events beside it
            is_alone = sum(other.parent == folder.parent for other in ours) == 1
            (by_folder[folder.parent] if is_alone else points[folder]).extend(by_folder.pop(folder))
        folders = {folder for folder, own in by_folder.items() if own}
        for folder in sorted(folders):
            run = min(folders & {folder, *folder.parents}, key=lambda each: len(each.parts))
            run = run.parent if run != top and run.name.lower() in SPLITS else run
            prefix = "".join(f"{part}/" for part in folder.relative_to(run).parts)
            points[run] += [(prefix + tag, step, value) for tag, step, value in by_folder[folder]]
        for run, own in sorted(points.items()):
            name = {"run": run.relative_to(top).as_posix()} if len(points) > 1 else {}
            yield from (row | name for row in rows_of(own))

    def write(self, points: Points, summary: Summary) -> None:
        """Append to one file, in a folder of this run's own.

        A live TensorBoard follows one file in each folder, and stalls if that file is replaced. So
        a score that comes late or goes is written as a restart, from that step on.
        """
        file = self.path / f"{OWN_FOLDER}{self.run.replace('/', '-')}" / OWN_FILE
        known = _events_in(file)
        values = [
            (s, Values(value=[Values.Value(tag=n, simple_value=v)])) for (n, s), v in points.items()
        ]
        values += [(0, text_pb(PREFIX + name, str(text))) for name, text in summary.items()]
        wanted = {(step, own.value[0].tag): own for step, own in values}
        texts = {key: own for key, own in known.items() if own.value[0].HasField("tensor")}
        wanted, ends = texts | wanted, {tag: step for step, tag in sorted(known)}
        changed = [key for key in known | wanted if known.get(key) != wanted.get(key)]
        late = [step for step, tag in changed if step <= ends.get(tag, -1)]
        events = [] if file.exists() else [Event(file_version="brain.Event:2"), _restart(0)]
        events += [_restart(min(late))] if late else []
        due = {*changed, *(key for key in wanted if late and key[0] >= min(late))} & wanted.keys()
        if changed:
            _append(file, events + [Event(step=key[0], summary=wanted[key]) for key in sorted(due)])


def _add_scalars(file: Path, points: list[Point]) -> None:
    plugins: dict[str, str] = {}  # only a tag's first value need say what it is
    for event in EventFileLoader(str(file)).Load():
        if event.session_log.status == SessionLog.START:  # a restart, which abandons later steps
            points[:] = [point for point in points if point[1] < event.step]
        for value in event.summary.value:
            if plugins.setdefault(value.tag, value.metadata.plugin_data.plugin_name) == "scalars":
                points.append((value.tag, event.step, float(str(make_ndarray(value.tensor)))))


def _events_in(file: Path) -> dict[tuple[int, str], Values]:
    """Return what our own file holds by step and tag, without what a restart has abandoned."""
    found: dict[tuple[int, str], Values] = {}
    for event in LegacyEventFileLoader(str(file)).Load() if file.exists() else ():
        if event.session_log.status == SessionLog.START:
            found = {key: own for key, own in found.items() if key[0] < event.step}
        elif event.summary.value:
            found[event.step, event.summary.value[0].tag] = event.summary
    return found


def _restart(step: int) -> Event:
    return Event(step=step, session_log=SessionLog(status=SessionLog.START))


def _append(path: Path, events: Iterable[Event]) -> None:
    writer = RecordWriter(content := io.BytesIO())
    for event in events:
        event.wall_time = time.time()
        writer.write(event.SerializeToString())
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(content.getvalue())
