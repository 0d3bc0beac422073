"""Weights as the registry has them: from a user's file, and back by a name such as `RUN@PICK`."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from histopick._utils.files import digest_of_chunks, fingerprint
from histopick._utils.text import truncated_list
from histopick.checkpoints.discovery import AVERAGE_PREFIX, Resolver
from histopick.checkpoints.files import (
    ADAPTER_CONFIG,
    CheckpointFile,
    check_size,
    parts_of,
    shards_of,
)
from histopick.client.api import Api
from histopick.encoders import factories
from histopick.errors import InputError, LimitError, NotFoundError, from_os_error
from histopick.schemas.readings import (
    NO_OPTIONS,
    READER_VERSION,
    Location,
    Reading,
    ReadOptions,
    Settings,
)
from histopick.schemas.runs import AliasInfo, RunInfo
from histopick.schemas.settings import EncoderSettings
from histopick.schemas.suites import Suite

if TYPE_CHECKING:
    from histopick.checkpoints.checkpoint import Checkpoint

_INHERITED = {"heads", "norm_eps", "activation", "mean", "std"}  # by a fine-tune, from its start


class Numbers(BaseModel):
    """As a file stores them."""

    epoch: int | None = None
    step: int | None = None
    loss: float | None = None


class Weights(Numbers):
    digest: str
    size: int
    reading: Reading
    shown: Settings  # the [encoder] settings that it states, or that were found


def reader_of(run: RunInfo | None) -> ReadOptions:
    """Return how a run's files are read."""
    return (run.suite or Suite()).reading_options(run.reader_version) if run else NO_OPTIONS


def stored_position(api: Api, file: CheckpointFile, version: int) -> Numbers:
    if known := api.weights_memo.get(key := ["position", version, _state_of(file)], Numbers):
        return known

    from histopick.checkpoints.checkpoint import read_position  # brings torch

    api.weights_memo.put(key, stored := Numbers(**read_position(file.path, version)._asdict()))
    return stored


def location_of(api: Api, file: CheckpointFile) -> Location | None:
    """Note a file's place and state before it is read, so that a change in between shows."""
    if file.is_in_a_cache:
        return None
    with suppress(InputError, OSError):  # reading it will tell of these
        return Location.of(file.path, shards_of(file.path), is_embedded=bool(api.http.embedded))
    return None


def known_weights(api: Api, file: CheckpointFile, options: ReadOptions) -> Weights | None:
    """Return the weights of a file that is unchanged since it was last read."""
    return api.weights_memo.get(_key(file, options), Weights)


def prepare_weights(
    api: Api,
    file: CheckpointFile,
    options: ReadOptions,
    *,
    upload: bool = True,
    is_private_copy: bool = False,
    is_for_a_run: bool = True,
) -> Weights:
    """Reduce a file to canonical weights. One that is unchanged since it was sent is not opened.

    A run's protocols hold the corrections of its readings. Other weights are stored with them.
    """
    key = _key(file, options) + ([] if is_for_a_run else ["corrected"])
    known = api.weights_memo.get(key, Weights)
    if known and (not upload or api.transfers.has(known.digest)):
        return known

    from histopick.checkpoints.evidence import corrected  # brings torch

    checkpoint = _examined(file, options, is_private_copy)
    checkpoint = checkpoint if is_for_a_run else corrected(checkpoint)
    chunks, architecture = (
        checkpoint.chunks(),
        corrected(checkpoint).chosen("student").outline.architecture,
    )
    weights = Weights(
        digest=api.transfers.put_chunks(chunks, api.scratch())
        if upload
        else digest_of_chunks(chunks),
        size=checkpoint.size,
        reading=checkpoint.reading.model_copy(update={"shape": architecture.describe()}),
        shown=architecture.model_dump(
            mode="json", include=_INHERITED - {*checkpoint.reading.assumed}, exclude_none=True
        ),
        epoch=checkpoint.epoch,
        step=checkpoint.step,
        loss=checkpoint.loss,
    )
    api.weights_memo.put(key, weights)
    return weights


def reading_of(api: Api, file: CheckpointFile, options: ReadOptions) -> Reading:
    """Find how a file is read, without the work of hashing it."""
    if weights := known_weights(api, file, options):
        return weights.reading
    key = ["reading", *_key(file, options)]
    if (reading := api.weights_memo.get(key, Reading)) is None:
        api.weights_memo.put(key, reading := _examined(file, options, False).reading)
    return reading


def _examined(file: CheckpointFile, options: ReadOptions, is_private_copy: bool) -> "Checkpoint":
    from histopick.checkpoints.checkpoint import read_checkpoint  # these bring torch
    from histopick.checkpoints.evidence import examined

    label = file.label if is_private_copy or file.is_in_a_cache else None
    found = read_checkpoint(file.path, label, options, is_private=is_private_copy)
    if found.reading.outdated.keys() - EncoderSettings.model_fields.keys():
        raise InputError(
            f"{file.label}: its run began with histopick 0.1.0, which took it for another model "
            "than it is. Evaluate these files as a new run."
        )
    return examined(found)


def _key(file: CheckpointFile, options: ReadOptions) -> list[object]:
    key: list[object] = [
        "weights 4",
        READER_VERSION,
        options.model_dump(exclude={"base"}),
        _state_of(file),
    ]
    if options.base and file.path.with_name(ADAPTER_CONFIG).exists():
        key.append(_state_of(CheckpointFile(Path(options.base), options.base)))
    if options.model and options.model.startswith(factories.PREFIX):
        key.append(factories.code_digest(options.model))
    return key


def _state_of(file: CheckpointFile) -> list[object]:
    try:
        check_size(file.path)
        return [fingerprint(path) for path in parts_of(file.path)]
    except OSError as error:
        raise from_os_error(error) from None
    except LimitError:
        raise
    except InputError as error:
        raise InputError(f"{file.path}: {error}") from None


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
            f"Run {name} has no weights for {run.at(epoch)}, or pruned them. "
            f"Use {checkpoint.file or 'your own file of it'}."
        )
    if alias and alias.weights != checkpoint.weights:
        raise NotFoundError(
            f"{run.at(epoch).title()} of run {name} was replaced. Wait for its new scores."
        )
    route = f"/runs/{run.id}/checkpoints/{epoch}/weights"
    file = api.local_file(route, checkpoint.weights, is_stored=not checkpoint.in_place)
    if (info := api.run_info(run.id)).suite:
        file = _as_scored(file, checkpoint.weights, info.suite, info.reader_version)
    return CheckpointFile(file, f"{name}@{which}", is_in_a_cache=True, epoch=epoch)


def _average(api: Api, name: str, first: int, last: int) -> CheckpointFile:
    from histopick.checkpoints.derived import averaged_file  # brings torch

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


def _as_scored(file: Path, weights: str, suite: Suite, version: int) -> Path:
    """Give a file with only the branch that the run scored, and all the settings that it had."""
    options, overrides = suite.reading_options(version), suite.settings().encoder
    settings = options.model_dump(exclude_none=True) | overrides.model_dump(exclude_none=True)
    if suite.branch == "student" and settings.keys() == {"version"}:
        return file
    from histopick.checkpoints.checkpoint import Checkpoint
    from histopick.checkpoints.derived import cached_checkpoint  # these bring torch
    from histopick.checkpoints.opening import open_stored

    def scored() -> Checkpoint:
        branch = open_stored(file, None, options).branch(suite.branch)
        return Checkpoint.of(branch.overridden(overrides))

    return cached_checkpoint([weights, suite.branch, settings], scored)
