"""Read the number of attention heads from a trained ViT's weights.

Training ties the rows of one head together: two query rows that point alike have key rows that do
too, and so it is with the value rows and the output columns. Rows of different heads have no tie.
"""

import math
import re

import torch
import torch.nn.functional as F
from torch import Tensor

from histopick.encoders.containers import Tensors

LEAST_EVIDENCE = 4  # a z-score, which untrained weights stay below
MOST_BLOCKS, MOST_HEADS, NARROWEST_HEAD = 8, 64, 4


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
