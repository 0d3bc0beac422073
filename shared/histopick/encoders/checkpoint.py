"""A checkpoint in any supported layout, and the canonical form in which it is stored."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

from torch import Tensor

from histopick.encoders.containers import (
    METADATA_KEY,
    Container,
    read_container,
    write_tensors,
)
from histopick.encoders.foreign import config_beside, foreign_branches, under
from histopick.encoders.weights import EncoderWeights, checked_architecture
from histopick.environment import check_limit
from histopick.errors import InputError, from_os_error
from histopick.files import fingerprint

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    branches: dict[str, EncoderWeights]
    epoch: int | None = None
    step: int | None = None
    loss: float | None = None
    origin: dict[str, Any] | None = None  # the epoch, step, loss and settings, if we trained it

    def branch(self, name: str) -> EncoderWeights:
        """The branch of that name or, in a file with only one, that one."""
        if name not in ("student", "teacher"):
            raise InputError(f"The branch must be student or teacher, not {name!r}.")
        return self.branches.get(name) or next(iter(self.branches.values()))

    def save(self, path: Path) -> None:
        """Safetensors that depend on the weights alone, so that a repeat has the same digest."""
        tensors, storages = {}, set()
        for name, branch in self.branches.items():
            for part, group in (("encoder", branch.tensors), ("head", branch.head_tensors)):
                for key, tensor in group.items():
                    storage = tensor.untyped_storage().data_ptr()
                    # safetensors refuses shared memory; all else is written without a copy.
                    own = tensor.clone() if storage in storages else tensor
                    tensors[f"{name}.{part}.{key}"] = own.contiguous()
                    storages.add(storage)
        description = {
            "format": FORMAT_VERSION,
            "branches": {n: b.architecture.stored() for n, b in self.branches.items()},
        }
        write_tensors(path, tensors, description | ({"origin": self.origin} if self.origin else {}))


def read_checkpoint(path: Path, label: str | None = None, *, mapped: bool = False) -> Checkpoint:
    """Read and check a file. Errors call it `label`, or by its path."""
    try:
        before = fingerprint(path)
        check_limit("max_checkpoint_bytes", path.stat().st_size, "it")
        container = read_container(path, mapped=mapped)
        if fingerprint(path) != before:
            raise InputError("it changed while it was read. Wait for the trainer to finish it.")
        is_canonical = not container.pickled and METADATA_KEY in container.fields
        return checkpoint_of(container, None if is_canonical else config_beside(path))
    except OSError as error:
        raise from_os_error(error, label or path) from None
    except InputError as error:
        raise type(error)(f"{label or path}: {error}") from None


def checkpoint_of(container: Container, config: Mapping[str, Any] | None) -> Checkpoint:
    """`config` is what another program saved beside the tensors. Our own files need none."""
    origin = None
    try:
        if config is None:
            description = json.loads(container.fields[METADATA_KEY])
            branches, origin = (
                _canonical_branches(container, description),
                description.get("origin"),
            )
            container = replace(container, fields=dict(origin or {}))
        else:
            branches = foreign_branches(container, config)
    except InputError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"its tensors or its config are malformed ({error!r}).") from error
    epoch, step = (
        _number(container, *k) for k in (["epoch"], ["global_step", "step", "iteration"])
    )
    return Checkpoint(
        branches,
        epoch=None if epoch is None or epoch < 0 else int(epoch),
        step=None if step is None or step < 0 else int(step),
        loss=_number(container, "loss", "train_loss"),
        origin=origin,
    )


def _canonical_branches(
    container: Container, description: Mapping[str, Any]
) -> dict[str, EncoderWeights]:
    if description["format"] > FORMAT_VERSION:
        raise InputError("a newer histopick wrote it. Upgrade histopick.")
    if not description["branches"]:
        raise InputError("it holds no encoder.")
    return {
        name: EncoderWeights(
            name,
            checked_architecture(architecture),
            under(f"{name}.encoder.", container.tensors),
            under(f"{name}.head.", container.tensors),
        )
        for name, architecture in description["branches"].items()
    }


def _number(container: Container, *keys: str) -> float | None:
    for key in keys:
        value = container.fields.get(key)
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.item()
        elif isinstance(value, str) and value.isdecimal():  # safetensors metadata is text
            value = int(value)
        if isinstance(value, Real) and math.isfinite(value):
            return float(value)
    return None
