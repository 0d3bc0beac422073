"""Soft mixture of experts (Puigcerver et al., 2023), with one slot for each expert."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class SoftMoE(nn.Module):
    def __init__(self, width: int, hidden: int, experts: int) -> None:
        super().__init__()
        self.slots = nn.Parameter(torch.randn(experts, width) / width**0.5)
        self.scale = nn.Parameter(torch.ones(1))
        self.weight1 = nn.Parameter(0.02 * torch.randn(experts, width, hidden))
        self.bias1 = nn.Parameter(torch.zeros(experts, 1, hidden))
        self.weight2 = nn.Parameter(0.02 * torch.randn(experts, hidden, width))
        self.bias2 = nn.Parameter(torch.zeros(experts, 1, width))

    def forward(self, tokens: Tensor) -> Tensor:
        """Map (N, tokens, width) to the same.

        An expert sees one weighted mean of an image's tokens.
        """
        logits = self.scale * F.normalize(tokens, dim=-1) @ F.normalize(self.slots, dim=-1).T
        slots = torch.einsum("nte,ntd->end", logits.softmax(dim=1), tokens)
        hidden = F.gelu(torch.baddbmm(self.bias1, slots, self.weight1))
        outputs = torch.baddbmm(self.bias2, hidden, self.weight2)
        return torch.einsum("nte,end->ntd", logits.softmax(dim=2), outputs)
