"""A run of Weights & Biases."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import wandb
from pydantic import BaseModel

from histopick._utils.files import Memo
from histopick.errors import HistopickError, InputError
from histopick.trackers.base import PREFIX, Points, Row, Summary, Tracker

# W&B's own step may only rise, so it would drop a score that arrives late.
STEP = PREFIX + "step"
TIMEOUT_SECONDS = 30


class Sent(BaseModel):
    """An offline run cannot be asked what it has."""

    format: int = 1
    points: list[tuple[str, int, float]] = []
    summary: dict[str, str | int] = {}


class WeightsAndBiases(Tracker):
    def __init__(self, place: str, home: Path | None, run: str = "") -> None:
        super().__init__(place, home, run)
        if len(parts := place.replace("/runs/", "/").split("/")) != 3 or not all(parts):
            raise InputError(f"wandb:{place} must be wandb:ENTITY/PROJECT/RUN_ID.")
        self.entity, self.project, self.id = parts
        self._opened: wandb.Run | None = None

    def history(self) -> Iterator[Row]:
        for row in wandb.Api(timeout=TIMEOUT_SECONDS).run(self.place).scan_history():
            numbers = {name: value for name, value in row.items() if type(value) in (int, float)}
            own = {name: value for name, value in numbers.items() if not name.startswith("_")}
            yield {"step": row["_step"]} | own

    def write(self, points: Points, summary: Summary) -> None:
        assert self.home
        memo, key = Memo(self.home / "trackers"), ["wandb", self.entity, self.project, self.id]
        sent = memo.get(key, Sent) or Sent()
        known = {(name, step): value for name, step, value in sent.points}
        rows: dict[int, dict[str, float]] = defaultdict(dict)
        for (name, step), value in points.items():
            if known.get((name, step)) != value:
                rows[step][name] = known[name, step] = value
        if not rows and summary.items() <= sent.summary.items():
            return
        run = self._run()
        run.define_metric(STEP, hidden=True)
        run.define_metric(f"{PREFIX}*", step_metric=STEP)
        for step, row in sorted(rows.items()):
            epoch = (
                {f"{PREFIX}epoch": e}
                if (e := known.get((f"{PREFIX}epoch", step))) is not None
                else {}
            )
            run.log(row | epoch | {STEP: step})
        for name, text in summary.items():
            run.summary[PREFIX + name] = text
        memo.put(
            key,
            Sent(points=[(*k, v) for k, v in known.items()], summary={**sent.summary, **summary}),
        )

    def close(self) -> None:
        if self._opened:
            self._opened.finish()

    def _run(self) -> wandb.Run:
        if wandb.run and wandb.run.id == self.id:  # the caller's own, which it will finish
            return wandb.run
        if self._opened is None:
            mode = wandb.setup().settings.mode
            if mode == "disabled":
                raise HistopickError("WANDB_MODE is disabled")
            if mode in ("online", "run"):
                self._require_no_other_writer()
            # The run's console, code and system metrics are its trainer's, and stay so.
            settings = wandb.Settings(
                console="off",
                silent=True,
                x_disable_stats=True,
                x_disable_meta=True,
                x_primary=False,
                x_update_finish_state=mode != "shared",
                init_timeout=TIMEOUT_SECONDS,
            )
            self._opened = wandb.init(
                entity=self.entity,
                project=self.project,
                id=self.id,
                resume="allow" if mode in ("online", "run") else None,
                reinit="create_new",
                settings=settings,
            )
        return self._opened

    def _require_no_other_writer(self) -> None:
        with suppress(wandb.errors.CommError):  # it is new, or `init` will say what is wrong
            if wandb.Api(timeout=TIMEOUT_SECONDS).run(self.place).state == "running":
                raise HistopickError(
                    "its trainer is still writing to it. Set WANDB_MODE=shared for both, or log to "
                    "another run"
                )
