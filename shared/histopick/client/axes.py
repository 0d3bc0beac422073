"""Decide whether a run goes by epoch or by step, from what its files count."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from histopick._utils.filenames import EPOCH
from histopick.checkpoints.files import CheckpointFile
from histopick.client.api import Api
from histopick.client.weights import Numbers
from histopick.errors import InputError
from histopick.schemas.common import Axis
from histopick.schemas.runs import CheckpointInfo, RunInfo


class Counters(NamedTuple):
    """The epoch and the step of a file, before its run has chosen one to go by."""

    epoch: int | None
    step: int | None
    is_only_a_step: bool = False  # so that its `epoch` is no more than a number in its name

    @classmethod
    def of(cls, file: CheckpointFile, stored: Numbers) -> "Counters":
        named = file.step_in_name()
        step = named if stored.step is None else stored.step
        if stored.epoch is not None:
            return cls(stored.epoch, step)
        epoch = file.epoch_in_name()
        is_explained = (epoch in (None, step) or named is not None) and not EPOCH.search(file.label)
        return cls(epoch, step, step is not None and is_explained)


START = Counters(0, 0)  # of the weights that training began from, whatever their file stores


def axis_for(
    positions: Sequence[Counters],
    run: RunInfo | None,
    known: Sequence[CheckpointInfo],
    asked: Axis | None = None,
) -> Axis:
    """Decide between epochs and steps. `known` are the run's checkpoints."""
    if run and known and run.axis == "step":
        if asked == "epoch":
            raise InputError(f"Run {run.name} goes by step. Leave out --axis, or start a new run.")
        return "step"
    if asked:
        return asked
    placed = [each for each in positions if each[:2] != (None, None) and each is not START]
    if not known and placed and all(position.is_only_a_step for position in placed):
        return "step"
    has_steps = len({c.step for c in known} - {None}) == len(known)
    every = [*positions, *(Counters(c.epoch, c.step) for c in known if c.weights)]
    return "step" if has_steps and _epochs_collide(every) else "epoch"


def go_by_step(api: Api, run: RunInfo) -> None:
    if run.axis == "epoch" and run.checkpoints:
        api.http.send("POST", f"/runs/{run.id}/by-step")
        api.reporter.note(f"Run {run.name} now goes by step, also for its earlier checkpoints.")


def _epochs_collide(positions: Sequence[Counters]) -> bool:
    """Tell whether epochs repeat as in one training, where they never fall as the step rises."""
    ordered = sorted({(s, e) for e, s, _ in positions if e is not None and s is not None})
    rises = [later - earlier for (_, earlier), (_, later) in pairwise(ordered)]
    return min(rises, default=1) == 0
