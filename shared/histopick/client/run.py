"""One training run, as a training loop or a script sees it."""

import math
import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, SupportsFloat

from histopick.client.aliases import stored_checkpoint
from histopick.client.api import Api
from histopick.client.epochs import LoggedEpoch, send_epoch
from histopick.client.spool import Spool
from histopick.encoders.discovery import find_one_checkpoint
from histopick.environment import check_limit
from histopick.errors import ForbiddenError, InputError
from histopick.schemas.common import MAX_VALUE
from histopick.schemas.selections import (
    Axis,
    ColumnNames,
    Columns,
    Role,
    Selection,
    SelectionRequest,
    TableOptions,
)

if TYPE_CHECKING:
    from histopick.client.suites import Data


class Run:
    def __init__(self, api: Api, spool: Spool, run_id: int, name: str, may_log: bool) -> None:
        self.id = run_id
        self.name = name
        self._api = api
        self._spool = spool
        self._may_log = may_log
        self._path = f"/runs/{run_id}"

    def set_suite(
        self,
        tiles: "Data | None" = None,
        benchmarks: "Mapping[str, Data] | None" = None,
        *,
        held_out: "Mapping[str, Data] | None" = None,
        profile: str | None = None,
        branch: str | None = None,
        rank_metrics: Iterable[str] | None = None,
        mpp: float | Iterable[float] | None = None,
        budget: int | None = None,
        config: Mapping[str, Any] | None = None,
        group_regex: str | None = None,
        skip_corrupt: bool = False,
    ) -> None:
        """Say what every checkpoint is evaluated on. Whatever is omitted stays as it is.

        Data is a registered dataset's name or a path. A benchmark's key is `NAME` or `NAME:METHOD`.
        """
        from histopick.client.suites import draft_suite  # brings the image libraries

        options = {
            "profile": profile,
            "branch": branch,
            "rank_metrics": rank_metrics,
            "budget": budget,
            "config": config,
            "mpp": [mpp] if isinstance(mpp, int | float) else mpp,
        }
        draft = draft_suite(
            self._api,
            self._api.run_info(self.id).suite,
            tiles=tiles,
            benchmarks=benchmarks,
            held_out=held_out,
            options=options,
            group_regex=group_regex,
            skip_corrupt=skip_corrupt,
        )
        for warning in self._api.put_suite(self.id, draft.register()).warnings:
            self._api.reporter.note(warning)

    def log_checkpoint(
        self,
        path: str | os.PathLike[str] | None = None,
        epoch: int | None = None,
        *,
        loss: SupportsFloat | None = None,
        step: int | None = None,
        metrics: Mapping[str, SupportsFloat | None] | None = None,
        roles: Mapping[str, Role] | None = None,
        replace: bool = False,
    ) -> None:
        """Record an epoch. With a file, the run's suite is queued for it.

        The epoch defaults to the one in the file or its name. A value that is not finite is
        recorded as missing. With a shared server, this only copies the file; see `Client.flush`.
        """
        if not self._may_log:
            raise ForbiddenError(f"Your token may only read run {self.name}.")
        if path is None and epoch is None:
            raise InputError("log_checkpoint needs an epoch.")
        file = (
            None
            if path is None
            else find_one_checkpoint(path, partial(stored_checkpoint, self._api))
        )
        update = {
            "file": file and file.label,
            "step": step,
            "loss": _finite(loss),
            "metrics": {name: _finite(value) for name, value in (metrics or {}).items()},
            "roles": roles or {},
            "replace": replace,
        }
        in_name = file and file.epoch_in_name()
        logged = LoggedEpoch.checked(
            {"run": self.id, "epoch": epoch, "epoch_in_name": in_name, "update": update}
        )
        if file:
            check_limit("max_checkpoint_bytes", file.path.stat().st_size, file.path)
        if self._api.http.embedded:
            send_epoch(self._api, logged, file.path if file else None)
        else:
            self._spool.add(logged, file.path if file else None)

    def wait(self, timeout: float | None = None) -> None:
        """Return when no job of the run is queued or running. Raises `TimeoutError` otherwise."""
        pauses = self._api.pauses()
        self._spool.flush()
        if self._api.http.embedded:  # starts its worker on what an earlier process left
            self._api.reconcile(self.id)
        state = self._api.progress(self.id)
        if state.finished:
            return
        with self._api.reporter.task("Evaluating", state.work_left) as progress:
            while not state.finished:
                if next(pauses) > (math.inf if timeout is None else timeout):
                    raise TimeoutError(f"Run {self.name} still has jobs after {timeout} s.")
                state = self._api.progress(self.id)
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
        """As `histopick.select`, on the scores so far and without waiting. See `provisional`."""
        self._spool.flush()
        options = TableOptions.among(locals())
        return self._api.select(SelectionRequest(run=self.id, smooth=smooth, **dict(options)))

    def metrics(self) -> Columns:
        """`epoch` and a column per metric, with None where a value is missing."""
        self._spool.flush()
        columns: Columns = self._api.http.send("GET", f"{self._path}/metrics").json()
        return columns


def _finite(value: SupportsFloat | None) -> float | None:
    if value is None:
        return None
    number = float(value.item() if hasattr(value, "item") else value)  # or a live loss would warn
    return number if abs(number) <= MAX_VALUE else None
