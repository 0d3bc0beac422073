"""Which of a file's copies of a model is which branch, and which head is whose."""

import re
from collections.abc import Mapping

import torch

from histopick.encoders.containers import LazyTensor
from histopick.encoders.keys import as_prefix, by_branch, prefixes, spelt, under
from histopick.errors import InputError

Lazy = Mapping[str, LazyTensor]

_HEAD_KEY = re.compile(r"((?:.*\.)?(?!\w*ibot)\w*head\.(?:mlp|layers)\.)(?:\d+\.)?\w+")
_OTHER_HEAD = re.compile(r"patch|pred|classif|linear")


def at_key(key: str, places: list[str]) -> list[str]:
    """Return the place that the key spells out, or else those that it is a part of."""
    prefix = as_prefix(key)
    return [prefix] if prefix in places else [p for p in places if f".{prefix}" in f".{p}"]


def encoder_places(places: list[str], tensors: Lazy, key: str | None) -> dict[str, str]:
    """Return each branch's place. One that `key` singles out is named for it."""
    if key and len(places) == 1:
        return {re.sub(r"\s", "_", as_prefix(key)).removesuffix(".") or "model": places[0]}
    found = _without_twins(by_branch(places, lambda place: _is_averaged(place, tensors)), tensors)
    for name, own in found.items():
        if len(own) > 1:
            raise InputError(
                f"{spelt(own)} could each be its {name}. Choose one with --key, as in "
                f"--key {own[-1].removesuffix('.') or '.'}."
            )
    return {name: own[0] for name, own in found.items()}


def head_places(
    encoders: Mapping[str, str], tensors: Lazy, key: str | None
) -> dict[str, list[str]]:
    """Return each branch's head, or several where nothing tells which follows the class token."""
    places = prefixes(_HEAD_KEY, tensors)
    heads = by_branch(places, lambda place: _is_averaged(place, tensors))
    if key and len(encoders) == 1:
        ((name, place),) = encoders.items()
        # Its own head lies beside it, as `teacher.head` does, or says the same, as `teacher_head`.
        stem = re.sub(r"(?<=[._])(backbone|encoder|trunk)\..*", "", place)
        heads = {name: [head for head in places if head.startswith(stem)]}
    elif len(encoders) == len(heads) == 1:
        heads = dict(zip(encoders, heads.values(), strict=True))
    heads = {n: [p for p in own if not _OTHER_HEAD.search(p)] or own for n, own in heads.items()}
    return {name: _without_twins({name: heads.get(name, [])}, tensors)[name] for name in encoders}


def _is_averaged(place: str, tensors: Lazy) -> bool:
    if "averaging_state.n_averaged" in tensors:  # Lightning then saves the average as the model
        return place.startswith("state_dict.")
    counters = (key.removesuffix("n_averaged") for key in tensors if key.endswith(".n_averaged"))
    return place.startswith(tuple(counters))


def _without_twins(groups: dict[str, list[str]], tensors: Lazy) -> dict[str, list[str]]:
    """Keep one name of a module that is saved under several."""
    settled, result = [own[0] for own in groups.values() if len(own) == 1], {}
    for name, own in groups.items():
        kept: list[str] = []
        for place in own if len(own) > 1 else ():
            if not any(_are_twins(place, other, tensors) for other in (*kept, *settled)):
                kept.append(place)
        result[name] = kept or own[:1]
    return result


def _are_twins(first: str, second: str, tensors: Lazy) -> bool:
    a, b = under(first, tensors), under(second, tensors)
    return a.keys() == b.keys() and all(torch.equal(a[key].load(), b[key].load()) for key in a)
