import math
from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components
from scipy.spatial import ConvexHull, Delaunay, distance
from scipy.stats import rankdata
from sklearn import metrics

from histopick.miso import statistics
from histopick.miso.statistics import hexagonal_bins, scagnostic_distance, scagnostics

seeds, densities = st.integers(0, 10**6), st.sampled_from([0, 0.05, 0.5, 1])


@given(seeds, densities, densities)
def test_binary_statistics_equal_scikit_learns(seed, first, second):
    a, b = np.random.default_rng(seed).random((2, 8, 9)) < np.reshape([first, second], (2, 1, 1))
    x, y = a.ravel(), b.ravel()
    offsets = zip(x - x.mean(), y - y.mean(), strict=True)
    expected = {
        "dice": metrics.f1_score(y, x, zero_division=1),
        "f_beta": metrics.fbeta_score(y, x, beta=0.3**0.5, zero_division=1),
        "jaccard": metrics.jaccard_score(y, x) if (x | y).any() else math.nan,
        "overlap": max(
            f(y, x, zero_division=0) for f in (metrics.precision_score, metrics.recall_score)
        ),
        "sensitivity": metrics.recall_score(y, x, zero_division=1),
        "specificity": metrics.recall_score(~y, ~x, zero_division=1),
        "mae": metrics.zero_one_loss(y, x),
        "e_measure": sum((1 + 2 * p * q / (p * p + q * q + 1e-20)) ** 2 for p, q in offsets)
        / (4 * 71),
    }
    found = statistics.binary_statistics(a, b)
    assert found.pop("scagnostics") == 1 or a.any()
    assert found == pytest.approx(expected, nan_ok=True)


def literal_ssim(a, b):
    values = []
    for top, left in product(range(a.shape[0] - 6), range(a.shape[1] - 6)):
        x, y = (m[top : top + 7, left : left + 7].ravel() for m in (a, b))
        (vx, cov), (_, vy) = np.cov(x, y)
        light = (2 * x.mean() * y.mean() + 1e-4) / (x.mean() ** 2 + y.mean() ** 2 + 1e-4)
        values.append(light * (2 * cov + 9e-4) / (vx + vy + 9e-4))
    return np.mean(values)


def literal_s_measure(a, b):
    if not b.any() or b.all():
        return a.mean() if b.all() else 1 - a.mean()
    objects = sum(
        len(x) / b.size * 2 * x.mean() / (x.mean() ** 2 + 1 + x.std()) for x in (a[b], 1 - a[~b])
    )
    rows, columns = np.indices(b.shape)
    quadrant = 2 * (rows > round(rows[b].mean())) + (columns > round(columns[b].mean()))
    regions = 0
    for x, y in ((a[quadrant == q], b[quadrant == q] * 1.0) for q in np.unique(quadrant)):
        below = (x.mean() ** 2 + y.mean() ** 2) * (x.var() + y.var())
        above = 4 * x.mean() * y.mean() * ((x * y).mean() - x.mean() * y.mean())
        regions += len(x) / b.size * (above / below if below else 1)
    return max(0, (objects + regions) / 2)


@given(seeds, densities, densities)
def test_continuous_statistics_equal_literal_versions(seed, first, second):
    random = np.random.default_rng(seed)
    a, b = (random.random((8, 9)) * (random.random((8, 9)) < share) for share in (first, second))
    on, common = b > 0, (a * (b > 0)).sum()
    level = common / (on * (a > 0)).sum() if common else 1
    assert statistics.continuous_statistics(a, b) == pytest.approx(
        {
            "mae": metrics.mean_absolute_error(a, b),
            "ssim": literal_ssim(a, b),
            "s_measure": literal_s_measure(a, on),
            "continuous_dice": 2 * common / (level * on.sum() + a.sum())
            if on.any() or a.any()
            else 1,
        }
    )
    assert math.isnan(statistics.continuous_statistics(a[:6], b[:6])["ssim"])


def test_a_perfect_ranking_is_never_above_1():
    for count in range(2, 60):
        scores = np.linspace(0, 1, count + 7).round(1 + count % 2)
        ranking = statistics.ranking(scores >= 0.5, scores)
        assert all(1 - 1e-12 < area <= 1 for area in dict(ranking).values())


def test_summaries_and_rankings():
    assert dict(statistics.summary([0, 1, math.nan])) == {
        "mean": 0.5,
        "interval": 0.98 / 2**0.5,
        "images": 2,
    }
    assert statistics.summary([math.nan]).mean is None
    ranking = statistics.ranking(np.array([0, 0, 1, 1]), np.array([0.1, 0.5, 0.35, 0.8]))
    trapezoids = 0.5 * 1 + 0.5 * (1 / 2 + 2 / 3) / 2
    assert dict(ranking) == pytest.approx(
        {"auroc": 0.75, "auprc": trapezoids, "ap": 5 / 6, "accuracy": 0.5}
    )


def prim(points):
    lengths, inside, edges = distance.cdist(points, points), [0], {}
    while len(inside) < len(points):
        a, b = min(product(inside, set(range(len(points))) - {*inside}), key=lambda e: lengths[e])
        inside.append(b)
        edges[a, b] = lengths[a, b]
    return edges


def literal_scagnostics(cells):
    points, counts = hexagonal_bins((cells - cells.min(0)) / np.ptp(cells, axis=0))
    edges = prim(points)
    q25, q75 = np.percentile([*edges.values()], [25, 75])
    total, peeled = sum(edges.values()), 0
    while lone := [
        p
        for p in range(len(points))
        if all(d > q75 + 1.5 * (q75 - q25) for e, d in edges.items() if p in e)
    ]:
        peeled += sum(d for e, d in edges.items() if {*e} & {*lone})
        points, counts = np.delete(points, lone, 0), np.delete(counts, lone)
        edges = prim(points)
    q10, q50, q90 = np.percentile([*edges.values()], [10, 50, 90])
    w = 0.7 + 0.3 / (1 + (len(cells) / 500) ** 2)
    neighbours = [[a + b - p for a, b in edges if p in (a, b)] for p in range(len(points))]

    def is_straight(p):
        return (
            len(neighbours[p]) == 2
            and 1 - distance.cosine(*(points[neighbours[p]] - points[p])) < -0.7
        )

    clumps = [0]
    for ends, length in edges.items():
        shorter = np.zeros((len(points),) * 2)
        for edge, other in edges.items():
            shorter[edge] = other * (other < length)
        part = connected_components(shorter, directed=False)[1]
        size, longest = min(
            (counts[part == part[p]].sum(), shorter[part == part[p]].max()) for p in ends
        )
        clumps += [2 * size * (1 - longest / length) / counts.sum()] if longest else []

    area, rim = 0, set()
    for corners in Delaunay(points).simplices:
        a, b, c = distance.pdist(points[corners])
        heron = math.sqrt((a + b + c) * (b + c - a) * (a + c - b) * (a + b - c)) / 4
        if a * b * c / (4 * heron) <= min(q90, 0.1):
            area, rim = area + heron, rim ^ set(combinations(sorted(corners), 2))
    perimeter = sum(math.dist(*points[list(edge)]) for edge in rim)
    degrees = [len(others) for others in neighbours]
    return {
        "outlying": peeled / total,
        "skewed": 1 - w * (1 - (q90 - q50) / (q90 - q10)),
        "clumpy": max(clumps),
        "sparse": w * q90,
        "striated": np.mean([is_straight(a) and is_straight(b) for a, b in edges]),
        "convex": w * area / ConvexHull(points).volume,
        "skinny": 1 - math.sqrt(4 * math.pi * area) / perimeter if area else 1,
        "stringy": (degrees.count(2) / (len(degrees) - degrees.count(1))) ** 3,
        "monotonic": np.corrcoef(rankdata(points, axis=0).T)[0, 1] ** 2,
    }


@settings(max_examples=25)
@given(seeds)
def test_scagnostics_equal_a_literal_version(seed):
    random = np.random.default_rng(seed)
    cells = random.normal(size=(50, 2)) + random.normal(0, 4, (3, 2))[random.integers(3, size=50)]
    assert scagnostics(cells) == pytest.approx(literal_scagnostics(cells), abs=1e-6)


def test_points_go_to_the_nearest_of_few_hexagons():
    points = np.random.default_rng(0).random((3000, 2)) * [1, 0.8]
    centroids, counts = hexagonal_bins(points)
    centres = np.array(
        [((i + j % 2 / 2) / 14, j * 3**0.5 / 28) for i in range(16) for j in range(18)]
    )
    nearest = distance.cdist(points, centres).argmin(axis=1)
    assert len(counts) <= 250
    np.testing.assert_allclose(counts @ centroids / 3000, points.mean(axis=0))
    expected = np.unique(nearest, return_counts=True)[1]
    assert sorted(counts) == sorted(expected)


def test_the_distance_between_shapes():
    rows, columns = np.indices((40, 40))
    disc, line = np.hypot(rows - 20, columns - 20) < 12, rows == 5
    assert scagnostic_distance(disc, np.roll(disc, 3, 0)) == pytest.approx(0, abs=1e-9)
    assert scagnostic_distance(disc, np.abs(rows - columns) < 2) > 0.2
    assert scagnostic_distance(line & disc, disc) == 1
    assert math.isnan(scagnostic_distance(line, disc))
    assert math.isnan(scagnostic_distance(rows == columns, disc))
