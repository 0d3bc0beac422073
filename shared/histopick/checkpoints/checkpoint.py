"""A checkpoint in any container and layout. Its tensors are read a branch at a time."""

import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from histopick._utils.environment import check_limit
from histopick._utils.files import digest_of, state_of, write_chunks
from histopick._utils.text import truncated_list
from histopick.checkpoints import adapters, canonical
from histopick.checkpoints.containers import DAMAGED, Container, read_container
from histopick.checkpoints.files import HUB_WEIGHTS, download, shards_of
from histopick.checkpoints.foreign import ForeignFile
from histopick.checkpoints.published import as_published
from histopick.checkpoints.sidecars import SidecarConfig
from histopick.encoders.architecture import Architecture
from histopick.encoders.features import Features, FeatureSpec
from histopick.encoders.weights import Branch, EncoderWeights
from histopick.errors import InputError, from_os_error
from histopick.schemas.readings import NO_OPTIONS, READER_VERSION, Reading, ReadOptions, is_features

_STEPS = ("global_step", "step", "iteration")
_HOLDERS = ("meta", "train_state", "trainer_state", "trainer", "state", "app", "extra")


class Stored(NamedTuple):
    epoch: int | None = None
    step: int | None = None
    loss: float | None = None


def stored_in(container: Container, version: int) -> Stored:
    def number(*names: str) -> float | None:
        nested = [f"{holder}.{name}" for holder in _HOLDERS for name in names]
        values = (_number(container, key) for key in (*names, *(nested if version > 1 else ())))
        return next((value for value in values if value is not None), None)

    counts = number("epoch"), number(*_STEPS, *(("iter", "steps") if version > 1 else ()))
    epoch, step = (None if count is None or count < 0 else int(count) for count in counts)
    return Stored(epoch, step, number("loss", "train_loss"))


def _number(container: Container, key: str) -> float | None:
    value = container.fields.get(key)
    if (tensor := container.tensors.get(key)) and tensor.outline.numel() == 1:
        value = tensor.load().item()
    elif isinstance(value, str) and value.isdecimal():  # safetensors metadata is text
        value = int(value)
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None


@dataclass(frozen=True)
class Checkpoint:
    branches: dict[str, Branch]
    epoch: int | None = None
    step: int | None = None
    loss: float | None = None
    origin: dict[str, Any] | None = None  # the epoch, step, loss and settings, if we trained it
    reading: Reading = field(default_factory=Reading)
    skipped: list[str] = field(default_factory=list)  # the pickled objects that were not built

    @classmethod
    def of(
        cls, *branches: EncoderWeights | Features, origin: dict[str, Any] | None = None
    ) -> "Checkpoint":
        """Make a checkpoint from weights in memory."""
        return cls({b.name: Branch(b, partial(lambda b: b, b)) for b in branches}, origin=origin)

    def chosen(self, name: str) -> Branch:
        """Return the branch of that name or, in a file with only one, that one."""
        if name not in ("student", "teacher"):
            raise InputError(f"The branch must be student or teacher, not {name!r}.")
        return self.branches.get(name) or next(iter(self.branches.values()))

    def branch(self, name: str) -> EncoderWeights | Features:
        return self.chosen(name).load()

    @property
    def architecture(self) -> str:
        """Return the digest that a reading of its stored form would have."""
        return digest_of(_architectures(self.branches))

    @property
    def size(self) -> int:
        """Return its size in the form in which it is stored, as `chunks` gives it."""
        return canonical.serialised(self.branches, self.origin)[0]

    def chunks(self) -> Iterator[bytes]:
        return canonical.serialised(self.branches, self.origin)[1]

    def save(self, path: Path) -> None:
        write_chunks(path, self.chunks())


def read_checkpoint(
    path: Path,
    label: str | None = None,
    options: ReadOptions = NO_OPTIONS,
    *,
    is_private: bool = False,
) -> Checkpoint:
    """Open a checkpoint. Errors call it `label` or by its path. `is_private` marks our own copy."""
    with _errors_of(label or path):
        files = [path, *shards_of(path)]
        source = None if is_private else state_of(files)  # a cache touches the copies in use

    def guarded(read: Callable[[], Any]) -> Any:
        with _errors_of(label or path):
            try:
                return read()
            finally:
                if source and state_of(files) != source:
                    raise InputError("it changed while it was read. Wait for the trainer.")

    checkpoint: Checkpoint = guarded(partial(_read, path, options, is_private))
    branches = {
        n: replace(b, load=partial(guarded, b.load)) for n, b in checkpoint.branches.items()
    }
    reading = checkpoint.reading.model_copy(update={"source": source})
    return replace(checkpoint, branches=branches, reading=reading)


def read_position(path: Path, version: int) -> Stored:
    """Read the epoch and step that a file stores, without a look at its model."""
    with _errors_of(path):
        if is_features(path.name):
            return stored_in(Container({}, read_features(path)[1]), version)
        container = read_container(path)
        description = canonical.description_in(container)
        origin = description and Container({}, description.get("origin") or {})
        return stored_in(origin or container, version)


def checkpoint_in(container: Container, beside: SidecarConfig, options: ReadOptions) -> Checkpoint:
    """Read another program's tensors. A model or key that is given is read as a new run would."""
    file, version = ForeignFile(container, beside, options, READER_VERSION), options.version
    with _errors_of(None):
        found, outdated = None, {}
        if version < READER_VERSION and not (options.model or options.key):
            with suppress(InputError):  # then no run of that version has it
                found = replace(file, version=version).encoders()
        if found:
            with suppress(InputError):
                outdated = _differences(found.branches, file.encoders().branches)
        found = found or file.encoders()
        stated = options.model_dump(exclude={"version", "base"})
        stated |= {"assumed": found.assumed, "outdated": outdated}
        stated["prefix_positions"] = found.prefix_positions
        stated["branches"] = sorted({"student", "teacher"} & found.branches.keys())
        tensors = (t for b in found.branches.values() for t in b.outline.tensors.values())
        stated["is_bfloat16"] = file.sidecar.states_bfloat16() or any(
            t.dtype == torch.bfloat16 for t in tensors
        )
        architectures = (branch.outline.architecture for branch in found.branches.values())
        if any(getattr(each, "pre_norm", False) for each in architectures):
            # Such a ViT is CLIP's, which OpenAI trained with quick_gelu, and others with gelu.
            stated["doubts"] = [*Reading().doubts, "activation"]
        reading = Reading.of(stated | {"notes": found.notes}, _architectures(found.branches))
        position = stored_in(container, version)
    return Checkpoint(found.branches, *position, reading=reading, skipped=container.skipped)


def _foreign(path: Path, container: Container, options: ReadOptions) -> Checkpoint:
    """Read another program's file, with its adapters merged."""
    config, base = adapters.adapter_config(path), None
    if adapters.is_an_adapter(container, config):
        base = _base_of(path, options.base or config.get("base_model_name_or_path"))
        with _errors_of(f"its base {base}"):
            if is_features(base.name) or canonical.description_in(held := read_container(base)):
                raise InputError("an adapter needs the very file or model that it was trained on.")
        container = adapters.merged_into(held, container, config)
    else:
        container = adapters.merged(container, config)
    checkpoint = checkpoint_in(container, SidecarConfig.beside(base or path), options)
    reading = as_published(checkpoint.reading, base or path, checkpoint.branches)
    return replace(checkpoint, reading=reading.model_copy(update={"base": base and str(base)}))


def _base_of(adapter: Path, name: object) -> Path:
    """Find the weights that an adapter names: a file, a model's folder, or a model on the hub."""
    if not (name and isinstance(name, str)):
        raise InputError("it is an adapter, and names no base. Give its base with --init.")
    for place in (Path(name).expanduser(), adapter.parent / name):
        for file in (place, *(place / weights for weights in HUB_WEIGHTS)):
            if file.is_file():
                return file.absolute()
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise InputError(f"it is an adapter of {name}, which is not here. Give that with --init.")
    return download(name)


def _read(path: Path, options: ReadOptions, is_private: bool) -> Checkpoint:
    if is_features(path.name):
        features, numbers = read_features(path)
        checkpoint, fields = Checkpoint.of(features), numbers
    elif (description := canonical.description_in(container := read_container(path))) is None:
        return _foreign(path, container, options)
    else:
        branches = canonical.branches_in(container, description)
        checkpoint = Checkpoint(branches, origin=description.get("origin"))
        fields = checkpoint.origin or {}
    notes, origin = canonical.notes_on(checkpoint.branches), checkpoint.origin or {}
    if (options.model or options.key) and not (is_private or canonical.AVERAGE_OF in origin):
        notes.append("This file describes its own model, so --model and --key are not used.")
    held = sorted({"student", "teacher"} & checkpoint.branches.keys())
    stated = {"notes": notes, "branches": held, "holds_features": is_features(path.name)}
    reading = Reading.of(stated, _architectures(checkpoint.branches))
    return replace(
        checkpoint, reading=reading, **stored_in(Container({}, fields), options.version)._asdict()
    )


def _architectures(branches: dict[str, Branch]) -> list[str]:
    return sorted({digest_of(b.outline.architecture.stored()) for b in branches.values()})


def _differences(before: dict[str, Branch], now: dict[str, Branch]) -> dict[str, Any]:
    old, new = (next(iter(each.values())).outline.architecture for each in (before, now))
    if not isinstance(new, Architecture):
        return {"model": new.describe()}
    return {name: value for name, value in new if value != getattr(old, name)}


@contextmanager
def _errors_of(subject: object) -> Iterator[None]:
    prefix = f"{subject}: " if subject else ""
    try:
        yield
    except OSError as error:
        raise from_os_error(error, subject) from None
    except InputError as error:
        raise type(error)(f"{prefix}{error}") from None
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as e:
        raise InputError(f"{prefix}its tensors or its config are malformed ({e!r}).") from e


def read_features(path: Path) -> tuple[Features, dict[str, Any]]:
    """Read the features, and the single numbers beside them, such as `epoch`."""
    try:
        with np.load(path) as file:
            size = sum(member.file_size for member in file.zip.infolist())
            check_limit("max_checkpoint_bytes", size, "it")
            names = [*file]
            arrays = {
                n: file[n] for n in names if n in ("features", "paths", "epoch", "step", "loss")
            }
    except (InputError, OSError):
        raise
    except Exception as error:  # numpy and zipfile raise nearly any type on a damaged file
        pickled = "it holds Python objects, which are not opened. Save `paths` with dtype=str."
        raise InputError(pickled if "Object arrays" in str(error) else DAMAGED) from error
    features, paths = (arrays.pop(name, np.zeros(())) for name in ("features", "paths"))
    is_a_table = features.ndim == 2 and features.size and features.dtype.kind in "fiu"
    if not (is_a_table and paths.dtype.kind in "US" and paths.shape == features.shape[:1]):
        raise InputError(
            "it must hold `features`, a row of numbers for each tile, and as many `paths`, as "
            f"`histopick embed` writes them. Its arrays are: {truncated_list(names) or 'none'}."
        )
    paths = np.strings.decode(paths, "utf-8") if paths.dtype.kind == "S" else paths
    paths, first = np.unique(paths, return_index=True)
    if len(paths) < len(features):
        raise InputError("it names a tile twice. Begin each path with its dataset's folder.")
    if not np.isfinite(features := features[first].astype(np.float32)).all():
        raise InputError("its features hold NaN or infinite values.")
    text = np.frombuffer(json.dumps(paths.tolist()).encode(), np.uint8)
    tensors = {"features": torch.from_numpy(features), "paths": torch.tensor(text)}
    numbers = {name: array.item() for name, array in arrays.items() if array.size == 1}
    return Features("features", FeatureSpec(width=features.shape[1]), tensors, {}), numbers
