"""A checkpoint in any supported layout, and the canonical form in which it is stored."""

import json
import math
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

from torch import Tensor

from histopick.encoders.branch import Branch, checked_architecture, infer_branch
from histopick.encoders.containers import (
    METADATA_KEY,
    Container,
    Tensors,
    read_container,
    write_tensors,
)
from histopick.encoders.discovery import CONFIG_FILES
from histopick.encoders.heads import read_head
from histopick.encoders.layouts import LAYOUTS, Source
from histopick.environment import Environment, check_limit
from histopick.errors import InputError, from_os_error, some
from histopick.files import digest_of, fingerprint, scratch_folder

FORMAT_VERSION = 1

_ENCODER_KEY = re.compile(
    r"(|.*?\.)(?:(?:embeddings\.)?cls_token|patch_embed\.proj\.weight|embeddings\.position_embeddings)"
)
_HEAD_KEY = re.compile(r"((?:.*\.)?(?!\w*ibot)\w*head\.(?:mlp|layers)\.)(?:\d+\.)?\w+")


@dataclass(frozen=True)
class Checkpoint:
    branches: dict[str, Branch]
    epoch: int | None = None
    step: int | None = None
    loss: float | None = None
    origin: dict[str, Any] | None = None  # the epoch, step, loss and settings, if we trained it

    def branch(self, name: str) -> Branch:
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
        return _checkpoint(container, path)
    except OSError as error:
        raise from_os_error(error, label or path) from None
    except InputError as error:
        raise type(error)(f"{label or path}: {error}") from None


def cached_checkpoint(key: object, make: Callable[[], Checkpoint]) -> Path:
    """A file in the home's cache, which is made if it is not there."""
    home = Environment().home
    if not (path := home / "cache" / "blobs" / digest_of(key)).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=scratch_folder(home)) as staging:
            make().save(new := Path(staging, "weights"))
            new.replace(path)
    return path


def _checkpoint(container: Container, path: Path) -> Checkpoint:
    origin = None
    try:
        if not container.pickled and METADATA_KEY in container.fields:
            description = json.loads(container.fields[METADATA_KEY])
            branches, origin = (
                _canonical_branches(container, description),
                description.get("origin"),
            )
            container = replace(container, fields=dict(origin or {}))
        else:
            branches = _foreign_branches(container, _config_beside(path))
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


def _canonical_branches(container: Container, description: Mapping[str, Any]) -> dict[str, Branch]:
    if description["format"] > FORMAT_VERSION:
        raise InputError("a newer histopick wrote it. Upgrade histopick.")
    if not description["branches"]:
        raise InputError("it holds no encoder.")
    return {
        name: Branch(
            name,
            checked_architecture(architecture),
            _under(f"{name}.encoder.", container.tensors),
            _under(f"{name}.head.", container.tensors),
        )
        for name, architecture in description["branches"].items()
    }


def _foreign_branches(container: Container, config: Mapping[str, Any]) -> dict[str, Branch]:
    encoders = _by_branch(_prefixes(_ENCODER_KEY, container.tensors))
    if not encoders:
        raise InputError(
            "it holds no vision transformer (no cls_token or patch_embed). "
            f"Its tensors are: {some(container.tensors) or 'none'}."
        )
    heads = _by_branch(_prefixes(_HEAD_KEY, container.tensors))
    if len(encoders) == len(heads) == 1:
        heads = dict(zip(encoders, heads.values(), strict=True))
    branches = {}
    for name, prefix in encoders.items():
        others = tuple(p for p in encoders.values() if p != prefix and p.startswith(prefix))
        own = {
            key: tensor for key, tensor in container.tensors.items() if not key.startswith(others)
        }
        source = Source(_under(prefix, own), prefix, container.pickled, config)
        layout = next(layout for layout in LAYOUTS if layout.recognises(source))
        head = read_head(_under(heads[name], container.tensors)) if name in heads else {}
        branches[name] = infer_branch(name, *layout.translate(source), head)
    return branches


def _prefixes(pattern: re.Pattern[str], keys: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(match[1] for key in keys if (match := pattern.fullmatch(key))))


def _by_branch(prefixes: list[str]) -> dict[str, str]:
    """Name each prefix: student, teacher, or `model` if it stands alone and says neither."""

    def stated(prefix: str) -> str | None:
        words = set(re.split(r"[._]", prefix.lower()))
        if words & {"teacher", "ema", "momentum"}:
            return "teacher"
        return "student" if "student" in words else None

    said = {stated(prefix) for prefix in prefixes}
    unstated = "teacher" if "student" in said else "student" if "teacher" in said else "model"
    by_branch: dict[str, str] = {}
    for prefix in prefixes:
        name = stated(prefix) or unstated
        if by_branch.setdefault(name, prefix) != prefix:
            raise InputError(
                f"both {by_branch[name]}* and {prefix}* could be its {name}. "
                "Save the one to evaluate in a file of its own."
            )
    return by_branch


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}


def _config_beside(path: Path) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for file in filter(Path.is_file, (path.with_name(name) for name in CONFIG_FILES)):
        try:
            config |= json.loads(file.read_bytes())
        except (TypeError, ValueError) as error:
            raise InputError(f"the {file.name} beside it is not a JSON object ({error}).") from None
    return config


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
