import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from histopick import InputError, rank
from histopick.rank import alpha_req, lidar, rankme

pytestmark = pytest.mark.filterwarnings("ignore:α-ReQ is biased")


def erank(values):
    p = [value / sum(values) for value in values if value > 0]
    return math.exp(-sum(share * math.log(share) for share in p))


def literal_rankme(z):
    return erank(np.linalg.svd(z.astype(np.float64), compute_uv=False))


def literal_alpha_req(z):
    z = z.astype(np.float64)
    eigenvalues = (np.linalg.svd(z - z.mean(axis=0), compute_uv=False) ** 2)[: min(z.shape) - 1]
    y = np.log(eigenvalues[eigenvalues >= 1e-10 * eigenvalues[0]])
    x = np.log(np.arange(1, len(y) + 1))
    return (
        -((x - x.mean()) @ (y - y.mean())) / ((x - x.mean()) ** 2).sum() if len(y) > 1 else math.nan
    )


def literal_lidar(views):
    views = views.astype(np.float64)
    n, q, d = views.shape
    means = views.mean(axis=1)
    between = sum(np.outer(m - means.mean(axis=0), m - means.mean(axis=0)) for m in means) / (n - 1)
    residuals = [view - mean for tile, mean in zip(views, means, strict=True) for view in tile]
    within = sum(np.outer(r, r) for r in residuals) / (n * (q - 1)) + 1e-6 * np.eye(d)
    values, vectors = np.linalg.eigh(within)
    whitening = vectors @ np.diag(values**-0.5) @ vectors.T
    return erank(np.linalg.eigvalsh(whitening @ between @ whitening))


@st.composite
def embeddings(draw, views=None):
    """From healthy to collapsed onto a line, far from the origin, with or without LayerNorm."""
    random = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    n, d = draw(st.integers(3, 200)), draw(st.integers(3, 40))
    rank = draw(st.integers(1, d))
    scales = np.arange(1, rank + 1) ** -draw(st.floats(0, 3))
    z = (random.normal(size=(n, rank)) * scales) @ random.normal(size=(rank, d))
    if views:
        z = z[:, None] + draw(st.sampled_from([0, 1e-3, 1])) * random.normal(size=(n, views, d))
    z += draw(st.sampled_from([0, 1e-6, 1e-3])) * random.normal(size=z.shape)
    z += draw(st.sampled_from([0, 30])) * random.normal(size=d)
    if draw(st.booleans()):
        z = (z - z.mean(axis=-1, keepdims=True)) / z.std(axis=-1, keepdims=True)
    return z.astype(draw(st.sampled_from([np.float32, np.float64])))


@given(embeddings())
def test_rankme_equals_its_formula(z):
    assert rankme(z) == pytest.approx(literal_rankme(z), rel=1e-7)


@given(embeddings())
def test_alpha_req_equals_its_formula(z):
    assert alpha_req(z) == pytest.approx(literal_alpha_req(z), rel=1e-5, abs=1e-7, nan_ok=True)


@given(embeddings(views=4))
def test_lidar_equals_its_formula(views):
    assert lidar(views) == pytest.approx(literal_lidar(views), rel=1e-5)


def test_blocks_do_not_change_the_result(monkeypatch):
    views = np.random.default_rng(0).normal(size=(50, 3, 8))
    monkeypatch.setattr(rank, "BLOCK_VALUES", 56)
    assert rankme(views[:, 0]) == pytest.approx(literal_rankme(views[:, 0]))
    assert alpha_req(views[:, 0]) == pytest.approx(literal_alpha_req(views[:, 0]))
    assert lidar(views) == pytest.approx(literal_lidar(views))


def test_known_values():
    assert rankme(np.eye(7)) == pytest.approx(7)
    assert rankme(np.ones((100, 384), np.float32)) == pytest.approx(1, abs=1e-9)
    assert rankme(np.zeros((5, 3))) == lidar(np.zeros((5, 2, 3))) == 0
    assert math.isnan(alpha_req(np.full((50, 4), 0.1)))
    axes = np.diag(np.arange(1, 9) ** -0.75)
    assert alpha_req(np.vstack([axes, -axes])) == pytest.approx(1.5)


def test_tensors():
    z = torch.randn(30, 5).bfloat16().requires_grad_()
    assert rankme(z) == pytest.approx(literal_rankme(z.detach().float().numpy()))


def test_alpha_req_warns_of_a_small_sample():
    with pytest.warns(UserWarning, match="80 tiles or more"):
        alpha_req(np.random.default_rng(0).normal(size=(79, 8)))


@pytest.mark.parametrize(
    ("metric", "values", "message"),
    [
        (rankme, np.ones(5), r"shape \(n, d\)"),
        (rankme, np.ones((0, 5)), "n >= 1"),
        (rankme, [[1, 2], [3]], "differ in length"),
        (lidar, np.ones((5, 1, 3)), "q >= 2"),
        (rankme, [[1, math.nan], [1, 2]], "NaN"),
        (alpha_req, [[1, math.nan], [1, 2]], "NaN"),
    ],
)
def test_bad_input(metric, values, message):
    with pytest.raises(InputError, match=message):
        metric(values)
