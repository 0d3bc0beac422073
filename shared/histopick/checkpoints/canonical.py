"""The form in which checkpoints are stored: safetensors that depend on the weights alone."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from histopick.checkpoints.as_scored import METADATA_KEY
from histopick.checkpoints.containers import Container, safetensors
from histopick.encoders import factories
from histopick.encoders.architecture import Architecture, ModelSpec, checked
from histopick.encoders.base import Tensors
from histopick.encoders.features import Features, FeatureSpec
from histopick.encoders.keys import under
from histopick.encoders.weights import Branch, EncoderWeights
from histopick.errors import InputError

# Version 2 adds the models that are no plain ViT. A plain one is still written as version 1.
FORMAT_VERSION = 2
AVERAGE_OF = "average_of"  # in the origin of an average: how many checkpoints


def description_in(container: Container) -> dict[str, Any] | None:
    """Return histopick's description of the weights, or None if another program wrote them."""
    text = None if container.pickled else container.fields.get(METADATA_KEY)
    return None if text is None else dict(json.loads(text))


def serialised(
    branches: Mapping[str, Branch], origin: Mapping[str, Any] | None
) -> tuple[int, Iterator[bytes]]:
    """Return the size, for which no tensor is read, and the content, which holds a branch at a
    time.
    """
    stored = {name: branch.outline.architecture.stored() for name, branch in branches.items()}
    is_plain = all({"kind", "class_token"}.isdisjoint(fields) for fields in stored.values())
    description = {"format": 1 if is_plain else FORMAT_VERSION, "branches": stored}
    outlines = {name: _keyed(name, branch.outline) for name, branch in branches.items()}
    held: Tensors = {}

    def load(key: str) -> Tensor:
        if key not in held:
            held.clear()
            name = next(name for name, own in outlines.items() if key in own)
            held.update(_keyed(name, branches[name].load()))
        return held.pop(key)

    every = {key: tensor for own in outlines.values() for key, tensor in own.items()}
    return safetensors.serialised(every, load, description | ({"origin": origin} if origin else {}))


def branches_in(container: Container, description: Mapping[str, Any]) -> dict[str, Branch]:
    if description["format"] > FORMAT_VERSION:
        raise InputError("a newer histopick wrote it. Upgrade histopick.")
    if not description["branches"]:
        raise InputError("it holds no encoder.")
    return {
        name: Branch(read(is_outline=True), read)
        for name, fields in description["branches"].items()
        for read in [partial(_branch, container, name, fields)]
    }


def notes_on(branches: Mapping[str, Branch]) -> list[str]:
    specs = {a for b in branches.values() if isinstance(a := b.outline.architecture, ModelSpec)}
    return [
        f"The file of {spec.name} has changed since these weights were stored. Its new code is run."
        for spec in specs
        if spec.code and spec.code != factories.code_digest(spec.name)
    ]


def _keyed(name: str, weights: EncoderWeights | Features) -> Tensors:
    parts = (("encoder", weights.tensors), ("head", weights.head_tensors))
    return {f"{name}.{part}.{key}": t for part, group in parts for key, t in group.items()}


def _branch(
    container: Container, name: str, fields: Mapping[str, Any], *, is_outline: bool = False
) -> EncoderWeights | Features:
    tensors, head = (
        {key: t.outline if is_outline else t.load() for key, t in lazy.items()}
        for part in ("encoder", "head")
        for lazy in [under(f"{name}.{part}.", container.tensors)]
    )
    if fields.get("kind") == "features":
        return Features(name, checked(FeatureSpec, fields), tensors, head)
    if "kind" in fields:
        return EncoderWeights(name, checked(ModelSpec, fields), tensors, head)
    return EncoderWeights(name, checked(Architecture, fields), tensors, head)
