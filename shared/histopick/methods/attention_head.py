"""Gated attention pooling over a bag of tiles (Ilse et al., 2018), then a linear layer."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from histopick._utils.arrays import Array
from histopick.datasets.splits import Partition
from histopick.methods.bags import Bags
from histopick.methods.linear_head import batch_size
from histopick.schemas.settings import AttentionSettings, SlideSettings


class AttentionHead(nn.Module):
    def __init__(self, mean: Tensor, std: Tensor, hidden: int, heads: int, classes: int) -> None:
        super().__init__()
        self.mean, self.std = nn.Buffer(mean), nn.Buffer(std)
        self.content, self.gate = nn.Linear(len(mean), hidden), nn.Linear(len(mean), hidden)
        self.attention = nn.Linear(hidden, heads)
        self.classifier = nn.Linear(heads * len(mean), classes)
        nn.init.zeros_(self.classifier.weight)

    def forward(self, bag: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (classes,) logits, and each tile's (tiles, heads) weights."""
        tiles = (bag - self.mean).div_(self.std)
        scores = self.attention(self.content(tiles).tanh() * self.gate(tiles).sigmoid())
        weights = scores.softmax(dim=0)
        return self.classifier((weights.T @ tiles).flatten()), weights

    @torch.no_grad()
    def log_probabilities(self, bags: Bags, items: Iterable[int]) -> Array:
        # As lists, since small tensors between the bags' large ones would fragment the heap.
        logits = [self(bags[item])[0].tolist() for item in items]
        return torch.tensor(logits, dtype=torch.float64).log_softmax(dim=1).numpy()

    @torch.no_grad()
    def weights(self, bag: Tensor) -> Array:
        """Return each tile's share of the attention, over all heads."""
        return np.asarray(self(bag)[1].mean(dim=1).cpu().numpy())


@dataclass(frozen=True)
class Fit:
    head: AttentionHead
    weight_decay: float
    epochs: int
    validation_loss: float


def fit_attention_head(
    bags: Bags,
    parts: Partition,
    settings: AttentionSettings | SlideSettings,
    on_epoch: Callable[[], None] = lambda: None,
) -> Fit:
    """Train a head, and keep the decay and the epoch with the lowest validation loss."""
    device, (mean, std) = bags.device, bags.mean_and_std(parts.train)
    train, labels = torch.from_numpy(parts.train), torch.from_numpy(parts.labels).to(device)
    fits = []
    for decay in settings.weight_decays:
        torch.manual_seed(parts.seed)
        head = AttentionHead(mean, std, settings.hidden, settings.heads, len(parts.classes))
        optimiser = torch.optim.Adam(
            head.to(device).parameters(), settings.learning_rate, weight_decay=decay, fused=True
        )
        best = None
        for epoch in range(1, settings.epochs + 1):
            for batch in train[torch.randperm(len(train))].split(batch_size(len(train))):
                optimiser.zero_grad()
                for item in batch.tolist():
                    (F.cross_entropy(head(bags[item])[0], labels[item]) / len(batch)).backward()
                optimiser.step()
            logs = head.log_probabilities(bags, parts.tuning)
            loss = -logs[np.arange(len(logs)), parts.labels[parts.tuning]].mean()
            on_epoch()
            if best is None or loss < best.validation_loss:
                best = Fit(copy.deepcopy(head), decay, epoch, float(loss))
            if epoch - best.epochs >= settings.patience:
                break
        fits += [best] if best else []
    return min(fits, key=lambda fit: fit.validation_loss)
