"""One training run, as a training loop or a script sees it."""

import math
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat

from histopick.client.api import Api
from histopick.client.rescoring import heads_in_stored_weights, why_scored_again
from histopick.client.spool import LoggedEpoch, Spool, logged_file, send_epoch
from histopick.errors import ForbiddenError, InputError
from histopick.render import Selection
from histopick.schemas.common import MAX_VALUE, Axis
from histopick.schemas.jobs import RunProgress
from histopick.schemas.readings import Reading
from histopick.schemas.runs import CheckpointUpdate
from histopick.schemas.selections import ColumnNames, Columns, Role, SelectionRequest, TableOptions
from histopick.schemas.suites import Budget
from histopick.selection.summary import Summary

if TYPE_CHECKING:
    from torch import nn

    from histopick.evaluation.drafting import Data, SuiteOptions
    from histopick.evaluation.methods import Config


NEWS_SHARE = 0.03  # of the time, that making provisional selections may take


class Run:
    """One training run, from `Client.run`."""

    def __init__(self, api: Api, spool: Spool, run_id: int, name: str, may_log: bool) -> None:
        self.id = run_id
        self.name = name
        self._api = api
        self._spool = spool
        self._may_log = may_log

    def set_suite(
        self,
        tiles: "Data | None" = None,
        benchmarks: "Mapping[str, Data] | None" = None,
        *,
        held_out: "Mapping[str, Data] | None" = None,
        suite: "Data | None" = None,
        only: str | Iterable[str] | None = None,
        data: "Data | None" = None,
        profile: str | None = None,
        branch: str | None = None,
        model: str | None = None,
        key: str | None = None,
        rank_metrics: Iterable[str] | None = None,
        mpp: float | Iterable[float] | None = None,
        budget: Budget | None = None,
        config: "Config | None" = None,
        columns: Mapping[str, str | Sequence[str]] | None = None,
        group_regex: str | None = None,
        no_groups: bool = False,
        skip_corrupt: bool = False,
    ) -> None:
        """Say what every checkpoint is evaluated on. Whatever is omitted stays as it is.

            >>> run.set_suite("tiles", {"crc": "tiles"}, profile="quick", rank_metrics=["rankme"])

        `tiles`, `benchmarks`, `held_out`, `suite`, `only`, `data`,
        `profile`, `branch`, `model`, `key`, `rank_metrics`,
        `mpp`, `budget`, `config`, `columns`, `group_regex`, `no_groups` and `skip_corrupt` are the
        options of `histopick.evaluate`. `model` and `key` apply to what is logged from then on.
        """
        from histopick.evaluation.drafting import SuiteOptions  # brings the image libraries

        self._drafted(SuiteOptions.among(locals()))()

    def _drafted(self, options: "SuiteOptions") -> Callable[[], None]:
        """List and check the data, and return the function that packs it and sets the suite."""
        from histopick.client.suites import draft_suite

        before = self._api.run_info(self.id)
        draft = draft_suite(self._api, before.suite, options)

        def apply() -> None:
            suite = draft.register()
            suite.detected |= heads_in_stored_weights(self._api, before)
            info = self._api.put_suite(self.id, suite)
            for warning in [*info.warnings, *why_scored_again(before, info)]:
                self._api.reporter.note(warning)

        return apply

    def log_checkpoint(
        self,
        path: "str | os.PathLike[str] | nn.Module | Mapping[str, Any] | None" = None,
        epoch: int | None = None,
        *,
        loss: SupportsFloat | None = None,
        step: int | None = None,
        metrics: Mapping[str, SupportsFloat | None] | None = None,
        roles: Mapping[str, Role] | None = None,
        replace: bool = False,
    ) -> None:
        """Record a checkpoint. If it has weights, the run's suite is queued for them.

            >>> model = histopick.encoders.create("vit_tiny")
            >>> run.log_checkpoint(model, step=500, loss=4.2)

        With a shared server, this only copies the weights; see `Client.flush`.

        Args:
            path: A file, a module or a state dict. What it does not show is assumed, with a
                warning, unless the suite's `model` or config says.
            epoch: By default, the one that the checkpoint stores or that its name holds.
            loss: The training loss. Here and in `metrics`, what is not finite is missing.
            step: A run goes by step if its first checkpoint has no epoch beyond 0, or once two
                sets of its weights share an epoch.
            metrics: Scores of your own, by name.
            roles: The role of any of those whose name does not give it.
            replace: Accept other weights for a known checkpoint, and drop its old scores.
        """
        if not self._may_log:
            raise ForbiddenError(f"Your token may only read run {self.name}.")
        if not isinstance(metrics, Mapping | None):
            raise InputError(
                f"metrics must map names to numbers, not be a {type(metrics).__name__}."
            )
        update: dict[str, Any] = {
            "step": step,
            "loss": finite("loss", loss),
            "metrics": {name: finite(name, value) for name, value in (metrics or {}).items()},
            "roles": roles or {},
            "replace": replace,
        }
        self._record(path, epoch, CheckpointUpdate.checked(update))

    def _record(
        self, source: object, epoch: object, update: CheckpointUpdate, live: Reading | None = None
    ) -> None:
        by_step = epoch is None and update.step is not None
        with logged_file(self._api, self.id, source, by_step=by_step) as file:
            entry = {"epoch": epoch, "epoch_in_name": file.epoch, "step_in_name": file.step}
            found = {"file": file.label, "reading": file.reading, "location": file.location}
            entry |= {"run": self.id, "update": dict(update) | found, "live": live}
            logged = LoggedEpoch.checked(entry)
            if all(
                each is None for each in (epoch, update.step, file.label, file.epoch, file.step)
            ):
                raise InputError("log_checkpoint needs an epoch or a step.")
            self._send(logged, file.path)

    def _send(self, logged: LoggedEpoch, weights: Path | None) -> None:
        if self._api.http.embedded:
            send_epoch(self._api, logged, weights)
        else:
            self._spool.add(logged, weights)

    def wait(self, timeout: float | None = None) -> None:
        """Return when no job of the run is queued or running.

        This marks the end of training, which the held-out tasks wait for.

            >>> run.wait(timeout=600)

        Args:
            timeout: The seconds after which to raise `TimeoutError`.
        """
        if not isinstance(timeout, Real | None):
            raise InputError(f"The timeout must be a number of seconds, and is {timeout!r}.")
        self._wait(timeout, trained=True)

    def _wait(self, timeout: float | None = None, *, trained: bool) -> None:
        self._spool.flush()
        if self._may_log:  # which also starts a home's worker on what an earlier process left
            self._api.reconcile(self.id, trained=trained)
        state = self._api.progress(self.id)
        if state.finished:
            return
        with (
            self._api.polling(self._api.run_info(self.id).pool) as pause,
            self._api.reporter.task("Evaluating", state.work_left) as progress,
        ):
            news = News(self._api, self.id)
            while not state.finished:
                if pause() > (math.inf if timeout is None else timeout):
                    raise TimeoutError(f"Run {self.name} still has jobs after {timeout} s.")
                state = self._api.progress(self.id)
                news.follow(state)
                progress.total = max(progress.total, state.work_left)
                progress.description = state.describe()
                progress.update(progress.total - state.work_left)

    def select(
        self,
        smooth: bool = False,
        *,
        classification: ColumnNames = (),
        segmentation: ColumnNames = (),
        other: ColumnNames = (),
        rank: ColumnNames = (),
        ignore: ColumnNames = (),
        lower: ColumnNames = (),
        axis: Axis | None = None,
    ) -> Selection:
        """Select from the scores so far, without waiting. See the result's `provisional`.

            >>> run.select(ignore="rankme").recommended.epoch
            500

        `smooth`, `classification`, `segmentation`, `other`, `rank`, `ignore`, `lower` and `axis`
        are the options of `histopick.select`.
        """
        self._spool.flush()
        options = TableOptions.among(locals())
        request = SelectionRequest.checked({"run": self.id, "smooth": smooth, **dict(options)})
        return Selection.of(self._api.select(request))

    def metrics(self) -> Columns:
        """Return `epoch` and a column per metric, with None where a value is missing.

        >>> run.metrics()["loss"]
        [4.2]
        """
        self._spool.flush()
        return self._api.metrics(self.id)


@dataclass
class News:
    """Tells of the provisional recommendation, whenever new scores have changed it."""

    api: Api
    run: int
    _jobs_done: int = 0
    _not_before: float = 0
    _said: str | None = None

    def follow(self, state: RunProgress) -> None:
        started = time.monotonic()
        if state.finished or state.jobs["done"] == self._jobs_done or started < self._not_before:
            return
        request = SelectionRequest(run=self.run, allow_empty=True, store=False)
        selection = self.api.select(request)
        if (line := Summary(selection).so_far) and line != self._said:
            self.api.reporter.status(line)
        self._jobs_done, self._said = state.jobs["done"], line
        self._not_before = started + (time.monotonic() - started) / NEWS_SHARE


def finite(name: str, value: Any) -> float | None:
    if value is None:
        return None
    try:
        number = float(value.item() if hasattr(value, "item") else value)  # a live loss would warn
    except (RuntimeError, TypeError, ValueError):
        raise InputError(f"{name} must be one number, not this {type(value).__name__}.") from None
    return number if abs(number) <= MAX_VALUE else None
