"""The linear head beside a DataLoader loop, and RankMe beside an SVD."""

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from histopick.methods.linear import batch_size, fit_linear_head
from histopick.rank import rankme
from histopick.schemas.settings import LinearSettings
from perf.timing import ratios
from tools.targets import report

CLASSES, WIDTH = 9, 384
# A fixed number of epochs, so that both contenders do the same steps.
SETTINGS = LinearSettings(epochs=10, patience=10)
random = np.random.default_rng(0)


def sample(count: int) -> tuple[np.ndarray, np.ndarray]:
    labels = random.integers(CLASSES, size=count)
    features = random.normal(size=(count, WIDTH)) + 2 * np.eye(CLASSES, WIDTH)[labels]
    return features.astype(np.float32), labels


def data_loader_loop(train: tuple, validation: tuple) -> None:
    dataset = TensorDataset(*map(torch.from_numpy, train))
    loader = DataLoader(dataset, batch_size(len(dataset)), shuffle=True)
    held_features, held_labels = map(torch.from_numpy, validation)
    for decay in SETTINGS.weight_decays:
        layer = torch.nn.Linear(WIDTH, CLASSES)
        optimiser = torch.optim.Adam(layer.parameters(), 1e-3, weight_decay=decay)
        for _ in range(SETTINGS.epochs):
            for features, labels in loader:
                optimiser.zero_grad()
                torch.nn.functional.cross_entropy(layer(features), labels).backward()
                optimiser.step()
            with torch.no_grad():
                torch.nn.functional.cross_entropy(layer(held_features), held_labels)


def compare_heads(count: int) -> None:
    train, validation = sample(count), sample(count // 4)
    measured = ratios(
        lambda: data_loader_loop(train, validation),
        lambda: fit_linear_head(train, validation, CLASSES, SETTINGS, seed=0),
        rounds=3,
    )
    report(f"Linear head on {count:,} tiles, faster than a DataLoader loop", measured, at_least=15)


for count in (720, 6_400, 64_000):
    compare_heads(count)

z, _ = sample(30_000)
measured = ratios(lambda: torch.linalg.svdvals(torch.from_numpy(z)), lambda: rankme(z), rounds=9)
report("RankMe at 30,000 × 384, faster than torch's float32 SVD", measured, at_least=2)
