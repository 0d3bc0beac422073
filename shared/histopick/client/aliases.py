"""`RUN@PICK`, `RUN@final`, `RUN@EPOCH` and `avg:RUN@1..5`, which stand for stored weights."""

from functools import partial
from pathlib import Path

from histopick._utils.text import truncated_list
from histopick.client.api import Api
from histopick.encoders.discovery import AVERAGE_PREFIX, Resolver
from histopick.encoders.files import CheckpointFile
from histopick.errors import InputError, NotFoundError
from histopick.schemas.readings import NO_OPTIONS
from histopick.schemas.runs import AliasInfo
from histopick.schemas.suites import Suite


def resolver(api: Api) -> Resolver:
    return partial(stored_checkpoint, api)


def stored_checkpoint(api: Api, name: str, which: str) -> CheckpointFile:
    if ".." in which:
        return _average(api, name, *map(int, which.split("..")))
    run, alias = api.run(name), None
    if which == "final":
        epoch = max((c.epoch for c in api.checkpoints(run.id) if c.weights), default=0)
    elif which.isdecimal():
        epoch = int(which)
    else:
        alias = api.http.fetch(AliasInfo, "GET", f"/runs/{run.id}/aliases/{which}")
        epoch = alias.epoch or 0
    checkpoint = api.checkpoint(run.id, epoch)
    if checkpoint.weights is None or checkpoint.pruned:
        raise NotFoundError(
            f"Run {name} has no weights for epoch {epoch}, or pruned them. "
            f"Use {checkpoint.file or 'your own file of it'}."
        )
    if alias and alias.weights != checkpoint.weights:
        raise NotFoundError(f"Epoch {epoch} of run {name} was replaced. Wait for its new scores.")
    route = f"/runs/{run.id}/checkpoints/{epoch}/weights"
    file = api.local_file(route, checkpoint.weights, is_stored=not checkpoint.in_place)
    if (info := api.run_info(run.id)).suite:
        file = _as_evaluated(file, checkpoint.weights, info.suite, info.reader_version)
    return CheckpointFile(file, f"{name}@{which}", is_in_a_cache=True, epoch=epoch)


def _average(api: Api, name: str, first: int, last: int) -> CheckpointFile:
    from histopick.encoders.averaging import averaged_file  # brings torch

    info = api.run_info(api.run(name).id)
    every = {c.epoch: c.weights for c in api.checkpoints(info.id) if c.weights}
    if len(epochs := [epoch for epoch in every if first <= epoch <= last]) < 2:
        raise InputError(
            f"An average needs two checkpoints, and run {name} has {len(epochs)} from {first} to "
            f"{last}. It has the weights of {truncated_list(every, 20) or 'none'}."
        )
    files = [stored_checkpoint(api, name, str(epoch)) for epoch in epochs]
    return CheckpointFile(
        averaged_file(files, NO_OPTIONS, api.reporter),
        f"{AVERAGE_PREFIX}{name}@{first}..{last}",
        is_in_a_cache=True,
        source=(info.suite or Suite()).of_average([every[epoch] for epoch in epochs]),
    )


def _as_evaluated(file: Path, weights: str, suite: Suite, version: int) -> Path:
    """Write only the branch that the run scored, with the run's pixel statistics and pooling."""
    options, overrides = suite.reading_options(), suite.settings().encoder
    settings = options.model_dump(exclude_none=True) | overrides.model_dump(exclude_none=True)
    if suite.branch == "student" and not settings:
        return file

    from histopick.encoders.cache import cached_checkpoint  # these bring torch
    from histopick.encoders.checkpoint import Checkpoint, read_checkpoint

    def scored() -> Checkpoint:
        checkpoint = read_checkpoint(file, None, options, version=version, is_private=True)
        return Checkpoint.of(checkpoint.branch(suite.branch).overridden(overrides))

    return cached_checkpoint([weights, suite.branch, settings], scored)
