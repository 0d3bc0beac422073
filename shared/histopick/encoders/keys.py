"""The keys of a state dict: where a model lies among them, and which copy of it that is."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from histopick._utils.text import listed, truncated_list
from histopick.errors import InputError

T = TypeVar("T")

# Of DDP, torch.compile, activation checkpointing, FSDP and Fabric.
_WRAPPERS = re.compile(
    r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_forward_module)\."
)
# Parts that writers keep beside the encoder, and that have no effect on its features.
BESIDE_ENCODER = re.compile(
    r"(\w*(head|classifier|pooler|decoder|loss)\w*|fc|last_linear|mask_token|masked_embed|n_averaged|predictor"
    r"|projectors?|prototypes|text_model|\w+_projection|logit_(scale|bias))(\.|$)"
)
_TEACHER = {"teacher", "ema", "momentum"}
_AVERAGE = {"ema", "swa", "avg", "average", "averaged", "shadow"}
_TRAINED = {"online", "q"}  # as BYOL and MoCo say


class UnreadLayoutError(InputError):
    """The file may well be whole."""


class UnnamedModelError(InputError):
    """Its message asks for --model and --key."""


def unwrapped(key: str) -> str:
    return _WRAPPERS.sub("", key)


def as_prefix(key: str) -> str:
    """Turn a key such as `state_dict/module.backbone` into a prefix."""
    return unwrapped(f"{parts}.") if (parts := key.replace("/", ".").strip(".")) else ""


def under(prefix: str, tensors: Mapping[str, T]) -> dict[str, T]:
    return {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}


def prefixes(pattern: re.Pattern[str], keys: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(match[1] for key in keys if (match := pattern.fullmatch(key))))


def overview(keys: Iterable[str]) -> str:
    """Show as much of the keys' tree as fits in a message."""
    paths, shown = [key.split(".") for key in keys], list[str]()
    for depth in range(1, 8):
        level = dict.fromkeys(".".join(p[:depth]) + (".*" if len(p) > depth else "") for p in paths)
        if shown and len(level) > 12:
            break
        shown = list(level)
    return truncated_list(shown, 12) or "none"


def by_branch(places: list[str], is_averaged: Callable[[str], bool]) -> dict[str, list[str]]:
    """Return the places that fit `student` and `teacher` best; or `model`, if none says either."""

    def words(place: str) -> set[str]:
        found = set(re.split(r"[._]", place.lower()))
        return found | {"average"} if is_averaged(place) else found

    def stated(place: str) -> str | None:
        is_alone, own = len(places) == 1, words(place)
        claims = [
            ("student", set() if is_alone else _TRAINED),
            ("teacher", _TEACHER),
            ("student", {"student"}),
            ("teacher", set() if is_alone else _AVERAGE),
        ]
        return next((name for name, signs in claims if own & signs), None)

    def distance(place: str) -> tuple[bool, bool, bool]:
        is_in_a_list = any(part.isdecimal() for part in place.split("."))
        return stated(place) is None, bool(words(place) & {"gram", *_AVERAGE}), is_in_a_list

    # DINOv3's `model_ema` is its `teacher` too, unless that is a frozen model to distil from.
    if any("model_ema." in place for place in places) and any("student." in p for p in places):
        places = [place for place in places if not re.search(r"(^|\.)teacher\.", place)]
    said, found = {stated(place) for place in places}, dict[str, list[str]]()
    unstated = "teacher" if "student" in said else "student" if "teacher" in said else "model"
    for place in places:
        found.setdefault(stated(place) or unstated, []).append(place)
    return {
        name: [place for place in own if distance(place) == min(map(distance, own))]
        for name, own in found.items()
    }


def spelt(places: Iterable[str]) -> str:
    """Spell the places as `--key` takes them."""
    return listed(place.removesuffix(".") or "the top level (.)" for place in places)
