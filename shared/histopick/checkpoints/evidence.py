"""Replace what a checkpoint's reader had to assume by what can be found out.

The stored weights keep the reader's guess, and so their digest. What is found goes into the
`Reading`, and from there into the protocols of the whole run.

Training ties the rows of one head together: two query rows that point alike have key rows that do
too, and so it is with the value rows and the output columns. Rows of different heads have no tie.
"""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from pydantic_core import to_jsonable_python
from torch import Tensor

from histopick.checkpoints.checkpoint import Checkpoint
from histopick.encoders.base import Tensors
from histopick.encoders.features import Features
from histopick.encoders.weights import Branch, EncoderWeights
from histopick.schemas.readings import Reading
from histopick.schemas.settings import EncoderSettings

LEAST_EVIDENCE = 4  # a z-score, which untrained weights stay below
MOST_BLOCKS, MOST_HEADS, NARROWEST_HEAD = 8, 64, 4


def reading_with(checkpoint: Checkpoint, find: Callable[[Branch], dict[str, Any]]) -> Reading:
    """Give its reading once `find` has told some of each branch's assumed settings."""
    reading = checkpoint.reading
    open_ones = {k: v for k, v in reading.assumed.items() if k not in reading.outdated}
    found = {
        name: {k: v for k, v in to_jsonable_python(find(branch)).items() if k in open_ones}
        for name, branch in checkpoint.branches.items()
    }
    corrections = {}
    for name, own in found.items():
        stored = open_ones | checkpoint.branches[name].outline.architecture.model_dump(mode="json")
        corrections[name] = reading.corrections.get(name, {}) | {
            k: v for k, v in own.items() if v != stored[k]
        }
    assumed = {
        k: v for k, v in reading.assumed.items() if not all(k in own for own in found.values())
    }
    changes = {"assumed": assumed, "corrections": corrections if any(corrections.values()) else {}}
    return reading.model_copy(update=changes)


def examined(checkpoint: Checkpoint) -> Checkpoint:
    """Give it a reading with the attention heads that its weights show, if it states none."""
    if "heads" not in checkpoint.reading.assumed:
        return checkpoint
    counts: dict[object, int | None] = {}  # a teacher has its student's, if it is as large

    def heads_of(branch: Branch) -> dict[str, Any]:
        if (architecture := branch.outline.architecture) not in counts:
            counts[architecture] = count_heads(branch.load().tensors)
        return {"heads": counts[architecture]} if counts[architecture] else {}

    reading = reading_with(checkpoint, heads_of).model_copy(update={"is_examined": True})
    return replace(checkpoint, reading=reading)


def corrected(checkpoint: Checkpoint, reading: Reading | None = None) -> Checkpoint:
    """Apply the corrections of its reading, or of another checkpoint's, to its branches."""
    branches = {}
    for name, branch in checkpoint.branches.items():
        settings = EncoderSettings.checked((reading or checkpoint.reading).corrections_of(name))
        load = partial(_load, branch, settings)
        branches[name] = replace(branch, outline=branch.outline.overridden(settings), load=load)
    return replace(checkpoint, branches=branches)


def _load(branch: Branch, settings: EncoderSettings) -> EncoderWeights | Features:
    return branch.load().overridden(settings)


def count_heads(tensors: Tensors) -> int | None:
    """Give None if they do not show it, as with one head, or too little training."""
    evidence = evidence_of_heads(tensors)
    best = max(evidence, key=evidence.__getitem__, default=None)
    return best if best and evidence[best] >= LEAST_EVIDENCE else None


def evidence_of_heads(tensors: Tensors) -> dict[int, float]:
    """Give a z-score for each possible number of heads, from tensors under timm's names."""
    blocks = [key for key in tensors if re.fullmatch(r"blocks\.\d+\.attn\.qkv\.weight", key)]
    if not blocks:
        return {}
    blocks.sort(key=lambda key: int(key.split(".")[1]))
    width = len(tensors[blocks[0]]) // 3
    ties = torch.zeros(width, width)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for name in blocks[:: math.ceil(len(blocks) / MOST_BLOCKS)]:
            query, key, value = tensors[name].chunk(3)
            output = tensors[name.replace("qkv", "proj")].T
            ties += _cosines(query) * _cosines(key) + _cosines(value) * _cosines(output)
    first, second = torch.triu_indices(width, width, 1)
    pairs = _standardised(ties[first, second])
    evidence = {}
    for heads in range(2, min(MOST_HEADS, width // NARROWEST_HEAD) + 1):
        if width % heads == 0:
            in_one_head = first // (width // heads) == second // (width // heads)
            evidence[heads] = float(pairs @ _standardised(in_one_head)) * math.sqrt(len(pairs))
    return evidence


def _cosines(rows: Tensor) -> Tensor:
    units = F.normalize(rows.float().cpu(), dim=1)
    return units @ units.T


def _standardised(values: Tensor) -> Tensor:
    """Centre and scale them, so that the product of two is their correlation."""
    values = values.double()
    return F.normalize(values - values.mean(), dim=0)
