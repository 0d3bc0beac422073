"""A checkpoint in any container and layout. Its tensors are read a branch at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from histopick._utils.files import digest_of, state_of, write_chunks
from histopick.encoders import canonical
from histopick.encoders.architecture import Architecture
from histopick.encoders.containers import Container, read_container
from histopick.encoders.features import Features, read_features
from histopick.encoders.files import is_features
from histopick.encoders.foreign import ForeignFile
from histopick.encoders.parts import shards_of
from histopick.encoders.positions import Stored, stored_in
from histopick.encoders.sidecars import SidecarConfig
from histopick.encoders.weights import Branch, EncoderWeights
from histopick.errors import InputError, from_os_error
from histopick.schemas.readings import NO_OPTIONS, READER_VERSION, Reading, ReadOptions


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
    version: int = READER_VERSION,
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

    checkpoint: Checkpoint = guarded(partial(_read, path, options, version, is_private))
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


def checkpoint_in(
    container: Container, beside: SidecarConfig, options: ReadOptions, version: int
) -> Checkpoint:
    """Read another program's tensors. A model or key that is given is read as a new run would."""
    file = ForeignFile(container, beside, options, READER_VERSION)
    with _errors_of(None):
        found, outdated = None, {}
        if version < READER_VERSION and not (options.model or options.key):
            with suppress(InputError):  # then no run of that version has it
                found = replace(file, version=version).encoders()
        if found:
            with suppress(InputError):
                outdated = _differences(found.branches, file.encoders().branches)
        found = found or file.encoders()
        stated = dict(options) | {"assumed": found.assumed, "outdated": outdated}
        stated["prefix_positions"] = found.prefix_positions
        architectures = (branch.outline.architecture for branch in found.branches.values())
        if any(getattr(each, "pre_norm", False) for each in architectures):
            # Such a ViT is CLIP's, which OpenAI trained with quick_gelu, and others with gelu.
            stated["doubts"] = [*Reading().doubts, "activation"]
        reading = Reading.of(stated | {"notes": found.notes}, _architectures(found.branches))
        position = stored_in(container, version)
    return Checkpoint(found.branches, *position, reading=reading, skipped=container.skipped)


def _read(path: Path, options: ReadOptions, version: int, is_private: bool) -> Checkpoint:
    if is_features(path.name):
        features, numbers = read_features(path)
        checkpoint, fields = Checkpoint.of(features), numbers
    elif (description := canonical.description_in(container := read_container(path))) is None:
        return checkpoint_in(container, SidecarConfig.beside(path), options, version)
    else:
        branches = canonical.branches_in(container, description)
        checkpoint = Checkpoint(branches, origin=description.get("origin"))
        fields = checkpoint.origin or {}
    notes, origin = canonical.notes_on(checkpoint.branches), checkpoint.origin or {}
    if (options.model or options.key) and not (is_private or canonical.AVERAGE_OF in origin):
        notes.append("This file describes its own model, so --model and --key are not used.")
    reading = Reading.of({"notes": notes}, _architectures(checkpoint.branches))
    return replace(
        checkpoint, reading=reading, **stored_in(Container({}, fields), version)._asdict()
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
