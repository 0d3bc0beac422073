"""A checkpoint file as the registry takes it: canonical weights, known by their digest."""

from contextlib import suppress
from typing import TYPE_CHECKING

from pydantic import BaseModel

from histopick._utils.files import digest_of_chunks, fingerprint
from histopick.client.api import Api
from histopick.encoders import factories
from histopick.encoders.files import CheckpointFile
from histopick.encoders.parts import check_size, parts_of, shards_of
from histopick.errors import InputError, LimitError, from_os_error
from histopick.schemas.locations import Location
from histopick.schemas.readings import READER_VERSION, Reading, ReadOptions, Settings
from histopick.schemas.runs import RunInfo
from histopick.schemas.settings import EncoderSettings

if TYPE_CHECKING:
    from histopick.encoders.checkpoint import Checkpoint

_INHERITED = {"heads", "norm_eps", "activation", "mean", "std"}  # by a fine-tune, from its start


class Numbers(BaseModel):
    """As a file stores them."""

    epoch: int | None = None
    step: int | None = None
    loss: float | None = None


class Weights(Numbers):
    digest: str
    size: int
    model: str  # what every checkpoint of one training has in common
    reading: Reading
    shown: Settings  # the [encoder] settings that it states, or that were found


def reader_of(run: RunInfo | None) -> tuple[ReadOptions, int]:
    """Return the options and the reader's version with which a run's files are read."""
    options = run.suite.reading_options() if run and run.suite else ReadOptions()
    return options, run.reader_version if run else READER_VERSION


def stored_position(api: Api, file: CheckpointFile, version: int) -> Numbers:
    if known := api.weights_memo.get(key := ["position", version, _state_of(file)], Numbers):
        return known

    from histopick.encoders.checkpoint import read_position  # brings torch

    api.weights_memo.put(key, stored := Numbers(**read_position(file.path, version)._asdict()))
    return stored


def location_of(api: Api, file: CheckpointFile) -> Location | None:
    """Note a file's place and state before it is read, so that a change in between shows."""
    if file.is_in_a_cache:
        return None
    with suppress(InputError, OSError):  # reading it will tell of these
        return Location.of(file.path, shards_of(file.path), is_embedded=bool(api.http.embedded))
    return None


def known_weights(
    api: Api, file: CheckpointFile, options: ReadOptions, version: int
) -> Weights | None:
    """Return the weights of a file that is unchanged since it was last read."""
    return api.weights_memo.get(_key(file, options, version), Weights)


def prepare_weights(
    api: Api,
    file: CheckpointFile,
    options: ReadOptions,
    version: int = READER_VERSION,
    *,
    upload: bool = True,
    is_private_copy: bool = False,
    is_for_a_run: bool = True,
) -> Weights:
    """Reduce a file to canonical weights. One that is unchanged since it was sent is not opened.

    A run's protocols hold the corrections of its readings. Other weights are stored with them.
    """
    key = _key(file, options, version) + ([] if is_for_a_run else ["corrected"])
    known = api.weights_memo.get(key, Weights)
    if known and (not upload or api.transfers.has(known.digest)):
        return known

    from histopick.encoders.evidence import corrected  # brings torch

    checkpoint = _examined(file, options, version, is_private_copy)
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
        model=architecture.describe(),
        reading=checkpoint.reading,
        shown=architecture.model_dump(
            mode="json", include=_INHERITED - {*checkpoint.reading.assumed}, exclude_none=True
        ),
        epoch=checkpoint.epoch,
        step=checkpoint.step,
        loss=checkpoint.loss,
    )
    api.weights_memo.put(key, weights)
    return weights


def reading_of(api: Api, file: CheckpointFile, options: ReadOptions, version: int) -> Reading:
    """Find how a file is read, without the work of hashing it."""
    if weights := known_weights(api, file, options, version):
        return weights.reading
    key = ["reading", *_key(file, options, version)]
    if (reading := api.weights_memo.get(key, Reading)) is None:
        api.weights_memo.put(key, reading := _examined(file, options, version, False).reading)
    return reading


def _examined(
    file: CheckpointFile, options: ReadOptions, version: int, is_private_copy: bool
) -> "Checkpoint":
    from histopick.encoders.checkpoint import read_checkpoint  # these bring torch
    from histopick.encoders.evidence import examined

    label = file.label if is_private_copy or file.is_in_a_cache else None
    found = read_checkpoint(file.path, label, options, version=version, is_private=is_private_copy)
    if found.reading.outdated.keys() - EncoderSettings.model_fields.keys():
        raise InputError(
            f"{file.label}: its run began with histopick 0.1.0, which took it for another model "
            "than it is. Evaluate these files as a new run."
        )
    return examined(found)


def _key(file: CheckpointFile, options: ReadOptions, version: int) -> list[object]:
    key: list[object] = [
        "examined weights",
        version,
        READER_VERSION,
        dict(options),
        _state_of(file),
    ]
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
