"""Gated attention over a bag of tiles (Ilse et al., 2018), for images as large as BACH's."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from histopick._utils.arrays import Array
from histopick.datasets.splits import Partition, repeated_splits
from histopick.encoders.embedding import CPU
from histopick.evaluation.task import Piece, Task
from histopick.methods.classifier import decisions, score_decisions
from histopick.methods.linear import batch_size
from histopick.schemas.datasets import Index, Shard
from histopick.schemas.settings import AttentionSettings, SlideSettings
from histopick.scores.classification import METRICS
from histopick.scores.outcome import Outcome
from histopick.scores.scorer import Predictions

GPU_SHARE = 0.25  # of its free memory, since a worker has two jobs and may have a neighbour


class Bags:
    def __init__(self, features: Sequence[Array], device: torch.device) -> None:
        """Take bags of (tiles, width), which may lie on disk. As many as fit stay on a GPU."""
        self.device, self._features = device, features
        self._room = GPU_SHARE * torch.cuda.mem_get_info()[0] if device.type == "cuda" else 0
        self._resident: dict[int, Tensor] = {}
        self._moments: dict[int, tuple[int, Array, Array]] = {}

    def __getitem__(self, item: int) -> Tensor:
        if (bag := self._resident.get(item)) is None:
            bag = torch.as_tensor(self._features[item]).to(self.device)
            if bag.nbytes <= self._room:
                self._resident[item], self._room = bag, self._room - bag.nbytes
        return bag

    def mean_and_std(self, items: Iterable[int]) -> tuple[Tensor, Tensor]:
        """Measure each feature over all the items' tiles. A constant one gets a deviation of 1."""
        counts, means, variances = map(np.array, zip(*map(self._moments_of, items), strict=True))
        mean = np.average(means, axis=0, weights=counts)
        std = np.sqrt(np.average(variances + (means - mean) ** 2, axis=0, weights=counts))
        std = np.where(std > 1e-10 * np.abs(mean), std, 1)
        return torch.tensor(mean).float(), torch.tensor(std).float()

    def _moments_of(self, item: int) -> tuple[int, Array, Array]:
        if item not in self._moments:
            bag = self._features[item]
            self._moments[item] = len(bag), bag.mean(0, np.float64), bag.var(0, np.float64)
        return self._moments[item]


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


def evaluate(task: Task, settings: AttentionSettings) -> Outcome:
    shards = task.dataset.manifest.shards_for(settings.tiles)
    bags = task.embedded([_bag(task, shard, settings.tiles_per_image) for shard in shards])
    return attention_probe(bags, task.index(settings.tiles), settings, task.seed, task.device)


def attention_probe(
    features: list[Array],
    index: Index,
    settings: AttentionSettings,
    seed: int,
    device: torch.device = CPU,
) -> Outcome:
    bags = Bags(features, device)
    repeats = [_predict(bags, parts, settings) for parts in repeated_splits(index, settings, seed)]
    return score_decisions(repeats, METRICS, index, seed)


def _predict(bags: Bags, parts: Partition, settings: AttentionSettings) -> Predictions:
    fit = fit_attention_head(bags, parts, settings)
    validation, test = (
        np.exp(fit.head.log_probabilities(bags, items)) for items in (parts.tuning, parts.test)
    )
    return decisions(parts, validation, test, weight_decay=fit.weight_decay, epochs=fit.epochs)


def _bag(task: Task, shard: Shard, most: int | None) -> Piece:
    """Return an image's tiles, or a seeded draw of them."""
    random = np.random.default_rng([task.seed, int(shard.digest[:8], 16)])
    rows = np.sort(random.permutation(shard.count)[:most])
    read = partial(task.dataset.read, shard, rows)
    return Piece(["bag", shard.digest, rows.tolist()], len(rows), read)
