"""A run of the MLflow that `MLFLOW_TRACKING_URI` names."""

import re
import time
from collections.abc import Iterator
from functools import cached_property

from mlflow import MlflowClient
from mlflow.entities import Metric, RunTag

from histopick.trackers.base import PREFIX, Points, Row, Summary, Tracker, rows_of


class MLflow(Tracker):
    _logged: dict[tuple[str, int], float] | None = None

    @cached_property
    def _client(self) -> MlflowClient:
        return MlflowClient()

    def history(self) -> Iterator[Row]:
        return rows_of(
            (_with_brackets(name), step, value) for name, step, value in self._points("")
        )

    def write(self, points: Points, summary: Summary) -> None:
        logged, self._logged = self._logged, None  # unknown, if this fails half-way
        if logged is None:
            logged = {(name, step): value for name, step, value in self._points(PREFIX)}
        named = {(_allowed(name), step): value for (name, step), value in points.items()}
        new = {key: value for key, value in named.items() if logged.get(key) != value}
        now = time.time_ns() // 10**6
        metrics = [Metric(name, value, now, step) for (name, step), value in new.items()]
        tags = [RunTag(PREFIX + name, str(value)) for name, value in summary.items()]
        self._client.log_batch(self.place, metrics, tags=tags, synchronous=True)
        self._logged = logged | new

    def _points(self, prefix: str) -> Iterator[tuple[str, int, float]]:
        for name in self._client.get_run(self.place).data.metrics:
            if name.startswith(prefix) and not name.startswith("system/"):
                history = self._client.get_metric_history(self.place, name)
                yield from (
                    (name, m.step, m.value) for m in sorted(history, key=lambda m: m.timestamp)
                )


def _allowed(name: str) -> str:
    """Replace brackets, which MLflow refuses: `score [other, lower]` is `score -- other lower`."""
    name = re.sub(r" \[([a-z_, ]+)\]$", lambda found: f" -- {found[1].replace(',', '')}", name)
    return re.sub(r"[^\w./ -]", "_", name)


def _with_brackets(name: str) -> str:
    return re.sub(r" -- ([a-z_ ]+)$", lambda found: f" [{found[1].replace(' ', ', ')}]", name)
