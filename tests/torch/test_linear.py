import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from histopick.methods.linear import batch_size, fit_linear_head, linear_probe
from histopick.schemas.datasets import Index
from histopick.schemas.settings import LinearSettings
from histopick.scores import classification


def blobs(count, classes, seed=0, width=12):
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=count)
    features = random.normal(size=(count, width)) + 1.5 * np.eye(classes, width)[labels]
    return features.astype(np.float32), labels


def torch_head(train, validation, classes, decay, settings):
    """The same batches through autograd and torch's Adam. Gives (loss, epoch, probabilities)."""
    (x, y), (held_x, held_y) = ([torch.from_numpy(a) for a in part] for part in (train, validation))
    layer = torch.nn.Linear(x.shape[1], classes)
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    optimiser = torch.optim.Adam(layer.parameters(), settings.learning_rate, weight_decay=decay)
    random, history = np.random.default_rng(0), []
    for epoch in range(1, settings.epochs + 1):
        for batch in torch.from_numpy(random.permutation(len(x))).split(batch_size(len(x))):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(layer(x[batch]), y[batch]).backward()
            optimiser.step()
        logits = layer(held_x).detach()
        loss = torch.nn.functional.cross_entropy(logits, held_y).item()
        history.append((loss, epoch, logits.softmax(dim=1).tolist()))
        if epoch - min(history)[1] >= settings.patience:
            break
    return min(history)


def test_the_search_equals_separate_torch_heads():
    train, validation = blobs(300, 3, width=60), blobs(80, 3, seed=1, width=60)
    settings = LinearSettings(weight_decays=(0, 0.03, 3), learning_rate=5e-3, epochs=20, patience=2)
    heads = {d: torch_head(train, validation, 3, d, settings) for d in settings.weight_decays}
    decay = min(heads, key=heads.get)
    assert len({epoch for _, epoch, _ in heads.values()}) > 1, (
        "heads should stop at different times"
    )

    head = fit_linear_head(train, validation, 3, settings, seed=0)
    assert (head.weight_decay, head.epochs) == (decay, heads[decay][1])
    np.testing.assert_allclose(head.probabilities(validation[0]), heads[decay][2], atol=1e-4)


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 10)), min_size=2))
def test_the_threshold_maximises_youdens_index(samples):
    labels, scores = np.array([*samples, (0, 0), (1, 10)]).T
    scores = scores / 10

    def index(threshold):
        return (
            (scores[labels == 1] >= threshold).mean() + (scores[labels == 0] < threshold).mean() - 1
        )

    best = max(map(index, scores))
    assert index(classification.youden_threshold(labels, scores)) == pytest.approx(best)


def test_scores_of_a_worked_example():
    labels = np.array([0, 0, 0, 1])
    probabilities = np.array([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [0.45, 0.55]])
    values = {"labels": labels, "decided": probabilities.argmax(1), "probabilities": probabilities}
    scores = {name: metric(values)(np.ones(4)) for name, metric in classification.METRICS.items()}
    assert scores == pytest.approx(
        {
            "f1": 3 / 4 * 0.8 + 1 / 4 * 2 / 3,
            "balanced_accuracy": (2 / 3 + 1) / 2,
            "auc": 2 / 3,
            "ece": (2 * 0.1 + 0.7 + 0.45) / 4,
        }
    )


@pytest.mark.parametrize("classes", [2, 4])
def test_the_test_split_influences_nothing_that_is_fitted(classes):
    features, labels = blobs(300, classes)

    def probe(features, labels):
        splits = ["train"] * 200 + ["test"] * 100
        index = Index(paths=[""] * 300, labels=labels.astype(str).tolist(), splits=splits)
        return linear_probe(features, index, LinearSettings(epochs=10), seed=0)

    honest = probe(features, labels)
    features[201:] *= 100
    labels[200:] = labels[200:][::-1].copy()
    tampered = probe(features, labels)
    assert honest.scores["f1"] > 0.6 > tampered.scores["f1"]
    assert (honest.details["threshold"] is None) == (classes > 2)
    assert honest.details["threshold"] == tampered.details["threshold"]
    np.testing.assert_array_equal(*(o.samples["probabilities"][0] for o in (honest, tampered)))
