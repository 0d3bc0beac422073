"""Nearest neighbours by cosine, on the task's device."""

import numpy as np
import torch
import torch.nn.functional as F

from histopick._utils.arrays import Array

NEIGHBOURS = 20
BLOCK_VALUES = 2**24
SPARE_CANDIDATES = 8  # since rounding may misorder the products of near twins


def nearest(known: Array, asked: Array, count: int, device: torch.device) -> tuple[Array, Array]:
    """Find each asked row's nearest rows of `known`, and their distances as unit vectors."""
    keys, queries = (F.normalize(torch.tensor(a, device=device).float()) for a in (known, asked))
    candidates = min(count + SPARE_CANDIDATES, len(keys))
    block = max(1, BLOCK_VALUES // max(len(keys), candidates * keys.shape[1]))
    rows, distances = [], []
    for some in queries.split(block):
        near = (some @ keys.T).topk(candidates).indices
        apart, order = (keys[near] - some[:, None]).norm(dim=2).topk(count, largest=False)
        rows.append(near.gather(1, order))
        distances.append(apart)
    return torch.cat(rows).cpu().numpy(), torch.cat(distances).cpu().numpy()


def knn_labels(train: Array, train_labels: Array, test: Array, device: torch.device) -> Array:
    """Take a vote of the nearest training tiles, each weighted by 1 / its distance."""
    rows, distances = nearest(train, test, min(NEIGHBOURS, len(train)), device)
    weights = 1 / distances.astype(np.float64).clip(min=1e-30)
    votes = np.zeros((len(test), train_labels.max() + 1))
    np.add.at(votes, (np.arange(len(test))[:, None], train_labels[rows]), weights)
    return np.asarray(votes.argmax(axis=1))
