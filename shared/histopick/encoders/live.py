"""What a trainer's live model and data show, and its saved tensors do not."""

import inspect
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn

from histopick.encoders.keys import unwrapped

_HEADS = ("num_heads", "num_attention_heads", "n_heads", "heads")
_ACTIVATIONS = {
    **dict.fromkeys(("GELU", "GELUActivation"), "gelu"),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation", "PytorchGELUTanh"), "gelu_tanh"),
    **dict.fromkeys(("QuickGELU", "QuickGELUActivation"), "quick_gelu"),
    **dict.fromkeys(("SiLU", "SiLUActivation"), "silu"),
    "ReLU": "relu",
}
# Of the search for a `Normalize`, since a dataset may hold millions of objects.
MOST_OBJECTS, MOST_MEMBERS = 20_000, 50


def settings_of(model: nn.Module, place: str) -> dict[str, Any]:
    """Read the [encoder] settings off the first block of the ViT whose keys begin with `place`."""
    parts = {unwrapped(f"{name}."): part for name, part in model.named_modules() if name}
    owner = max((name for name in parts if f".{place}".endswith(f".{name}")), key=len, default="")
    for name, block in parts.items():
        if name.startswith(owner) and "decoder" not in name.removeprefix(owner):
            attention = getattr(block, "attn", None) or getattr(block, "attention", None)
            norm = next((p for p in block.children() if isinstance(p, nn.LayerNorm)), None)
            if isinstance(attention, nn.Module) and norm and (heads := _heads_of(attention)):
                return {"heads": heads, "norm_eps": norm.eps} | _activation_of(block)
    return {}


def pixel_statistics_in(*sources: object) -> dict[str, Any]:
    """Find the mean and SD of the `Normalize` in some loaders or modules, if they agree on one."""
    found = {pair for each in _reachable(sources) if (pair := _statistics_of(each))}
    return dict(zip(("mean", "std"), found.pop(), strict=True)) if len(found) == 1 else {}


def _heads_of(attention: nn.Module) -> int | None:
    holders = [h for part in attention.modules() for h in (part, getattr(part, "config", None))]
    counts = (getattr(holder, name, None) for holder in holders for name in _HEADS)
    return next((count for count in counts if isinstance(count, int)), None)


def _activation_of(block: nn.Module) -> dict[str, str]:
    for part in block.modules():
        name = "GELUTanh" if getattr(part, "approximate", None) == "tanh" else type(part).__name__
        if name in _ACTIVATIONS:
            return {"activation": _ACTIVATIONS[name]}
    return {}


def _statistics_of(transform: Any) -> tuple[tuple[float, ...], ...] | None:
    """Take those of torchvision's, albumentations' or kornia's, or of an image processor."""
    kinds = [kind.__name__ for kind in type(transform).__mro__]
    if "Normalize" in kinds:
        pair = getattr(transform, "mean", None), getattr(transform, "std", None)
    elif "BaseImageProcessor" in kinds and getattr(transform, "do_normalize", False):
        pair = transform.image_mean, transform.image_std
    else:
        return None
    try:
        mean, std = (torch.as_tensor(each).flatten().expand(3).double().cpu() for each in pair)
    except (RuntimeError, TypeError, ValueError):
        return None
    if mean.min() < 0 or std.min() <= 0:  # one that undoes the normalisation, to show pictures
        return None
    scale = 255 if std.min() > 2 else 1  # some count in grey levels
    return tuple(tuple(round(v / scale, 6) for v in each.tolist()) for each in (mean, std))


def _reachable(sources: tuple[object, ...]) -> Iterator[object]:
    waiting, seen = deque(sources), dict[int, object]()
    while waiting and len(seen) < MOST_OBJECTS:
        if id(each := waiting.popleft()) not in seen:
            seen[id(each)] = each
            yield each
            waiting += _members_of(each)


def _members_of(holder: object) -> Iterator[object]:
    if isinstance(holder, list | tuple):
        yield from holder[:MOST_MEMBERS]
    elif isinstance(holder, dict):
        yield from islice(holder.values(), MOST_MEMBERS)
    elif isinstance(holder, partial):
        yield from (holder.func, holder.args, holder.keywords)
    elif inspect.ismethod(holder):
        yield from (holder.__self__, holder.__func__)
    elif inspect.isfunction(holder):  # such as a `collate_fn`, which uses a transform from outside
        try:
            used = inspect.getclosurevars(holder)
        except ValueError:  # one of its variables is not set yet
            return
        yield from (*used.nonlocals.values(), *used.globals.values())
    elif not (inspect.ismodule(holder) or isinstance(holder, type | torch.Tensor)):
        yield from getattr(holder, "__dict__", {}).values()
