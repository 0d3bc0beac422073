"""Find the encoders and heads among the tensors that another program wrote."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from histopick.encoders.containers import (
    Container,
    Tensors,
)
from histopick.encoders.heads import read_head
from histopick.encoders.hub import CONFIG_FILES
from histopick.encoders.layouts import LAYOUTS, Source
from histopick.encoders.weights import EncoderWeights, infer_branch
from histopick.errors import InputError
from histopick.text import truncated_list

_ENCODER_KEY = re.compile(
    r"(|.*?\.)(?:(?:embeddings\.)?cls_token|patch_embed\.proj\.weight|embeddings\.position_embeddings)"
)
_HEAD_KEY = re.compile(r"((?:.*\.)?(?!\w*ibot)\w*head\.(?:mlp|layers)\.)(?:\d+\.)?\w+")


def foreign_branches(container: Container, config: Mapping[str, Any]) -> dict[str, EncoderWeights]:
    encoders = _by_branch(_prefixes(_ENCODER_KEY, container.tensors))
    if not encoders:
        raise InputError(
            "it holds no vision transformer (no cls_token or patch_embed). "
            f"Its tensors are: {truncated_list(container.tensors) or 'none'}."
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
        source = Source(under(prefix, own), prefix, container.pickled, config)
        layout = next(layout for layout in LAYOUTS if layout.recognises(source))
        head = read_head(under(heads[name], container.tensors)) if name in heads else {}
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


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}


def config_beside(path: Path) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for file in filter(Path.is_file, (path.with_name(name) for name in CONFIG_FILES)):
        try:
            config |= json.loads(file.read_bytes())
        except (TypeError, ValueError) as error:
            raise InputError(f"the {file.name} beside it is not a JSON object ({error}).") from None
    return config
