import numpy as np
import pytest
import torch

from histopick.methods.attention import AttentionHead, attention_probe
from histopick.methods.linear import linear_probe
from histopick.schemas.datasets import Index
from histopick.schemas.settings import AttentionSettings
from tools.fixtures.miniatures import shaken


@pytest.mark.parametrize("count", [1, 7])
def test_a_bag_is_pooled_by_the_formula(count):
    mean, std, bag = torch.randn(5), torch.rand(5) + 1, torch.randn(count, 5)
    head, tiles = shaken(AttentionHead(mean, std, hidden=3, heads=2, classes=2)), (bag - mean) / std
    scores = [head.attention(head.content(h).tanh() * head.gate(h).sigmoid()).exp() for h in tiles]
    pooled = [
        sum(a[k] * h for a, h in zip(scores, tiles, strict=True)) / sum(scores)[k] for k in range(2)
    ]
    torch.testing.assert_close(head(bag)[0], head.classifier(torch.cat(pooled)))


def test_attention_finds_the_one_tile_that_a_mean_drowns():
    random = np.random.default_rng(0)
    labels = np.arange(150) % 3
    bags = random.normal(size=(150, 30, 8)).astype(np.float32)
    bags[np.arange(150), random.integers(30, size=150), labels] += 6
    index = Index(paths=[""] * 150, labels=labels.astype(str).tolist())
    settings = AttentionSettings(weight_decays=[1e-4], epochs=15)
    assert attention_probe(list(bags), index, settings, seed=0).scores["f1"] > 0.9
    assert linear_probe(bags.mean(axis=1), index, settings, seed=0).scores["f1"] < 0.8
