"""Copy a run's scores to a tracker as they land. Whatever befalls the tracker, the run goes on."""

import csv
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from io import StringIO

from histopick.client.api import Api
from histopick.schemas.selections import Selection
from histopick.selection.summary import Summary
from histopick.tables.companions import CORRELATION, PAIRED
from histopick.trackers.base import PREFIX, Points, Tracker

Finish = Callable[[Selection], list[str]]

EVERY_SECONDS, LAST_WAIT_SECONDS = 5.0, 60.0


class Mirror:
    def __init__(self, api: Api, run: str, address: str, tracker: Tracker) -> None:
        self._api, self._run, self._address, self._tracker = api, run, address, tracker
        self._ending, self._written = threading.Event(), dict[tuple[str, int], float]()
        self._summary: dict[str, int | str] = {}
        self._failure: str | None = "it does not answer"  # of the last attempt
        self._thread = threading.Thread(target=self._follow, name="tracker", daemon=True)
        self._thread.start()

    def end(self, selection: Selection | None) -> str | None:
        """Write the last scores, and return a warning if the tracker lacks something."""
        if selection and (best := selection.recommended):
            text = " ".join([f"{Summary(selection).headline}.", *Summary(selection).grounds])
            self._summary = {f"recommended_{selection.axis}": best.epoch, "recommendation": text}
        self._ending.set()
        self._thread.join(LAST_WAIT_SECONDS if selection else 1)
        if failure := "it does not answer" if self._thread.is_alive() else self._failure:
            return (
                f"Not everything was logged to {self._address}: {failure}. The scores are kept, so "
                "run the same command again to log them."
            )
        return None

    def _follow(self) -> None:
        while True:
            is_last = self._ending.wait(EVERY_SECONDS)
            try:
                if (points := self._points(is_last)) != self._written or is_last:
                    self._tracker.write(points, self._summary)
                    self._written = dict(points)
                if is_last:
                    self._tracker.close()
                self._failure = None
            except Exception as error:  # each library has errors of its own
                self._failure = (str(error).strip().partition("\n")[0] or repr(error))[:300].rstrip(
                    "."
                )
                if not is_last:
                    self._api.reporter.note_once(
                        f"Logging to {self._address} fails, and is tried again later."
                    )
            if is_last:
                return

    def _points(self, is_last: bool) -> Points:
        """Give the run's exported table, by its checkpoints' steps or, lacking those, by epoch."""
        if (run := self._api.own_run(self._run)) is None:
            return {}
        text = self._api.http.send("GET", f"/runs/{run.id}/metrics.csv").text
        (axis, *header), *rows = csv.reader(StringIO(text))
        # These change at every checkpoint with each new score, so they are written at the end.
        left_out = {
            "loss",
            *(n for n in header if n.endswith((PAIRED, CORRELATION)) and not is_last),
        }
        scores = {
            int(epoch): {
                n: float(c) for n, c in zip(header, cells, strict=True) if c and n not in left_out
            }
            for epoch, *cells in rows
        }
        checkpoints = [c for c in self._api.checkpoints(run.id) if c.weights or scores.get(c.epoch)]
        steps = {c.epoch: c.step for c in checkpoints if c.step is not None}
        points: dict[tuple[str, int], float] = {}
        for epoch, own in scores.items():
            step = steps.get(epoch, epoch) if len(steps) == len(checkpoints) else epoch
            own |= {"epoch": epoch} if own and axis == "epoch" else {}
            points |= {(PREFIX + name, step): value for name, value in own.items()}
        return points


@contextmanager
def mirrored(api: Api, run: str, trackers: Mapping[str, Tracker]) -> Iterator[Finish]:
    """Copy the run's scores while the block runs.

    It yields a function that takes the final selection, and returns a warning for each tracker
    that lacks something.
    """
    mirrors = [Mirror(api, run, address, tracker) for address, tracker in trackers.items()]

    def finish(selection: Selection | None) -> list[str]:
        warnings = [mirror.end(selection) for mirror in mirrors]
        mirrors.clear()
        return [warning for warning in warnings if warning]

    try:
        yield finish
    finally:
        finish(None)
