"""How well a model's maps match their truth, and how well its scores rank the classes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial import Delaunay, QhullError
from scipy.spatial.distance import pdist, squareform
from scipy.stats import spearmanr
from skimage.metrics import structural_similarity
from sklearn import metrics

from histopick._utils.arrays import Array
from histopick.miso.patches import Patches
from histopick.schemas.miso import Ranking, Summary

BETA_SQUARED = 0.3
SSIM_WINDOW = 7
RULES = ("top_20", "mil", "majority", "weighted", "caucus_max", "caucus_majority")
TOP, CAUCUS_CELLS = 20, 10
FIRST_BINS, MOST_POINTS = 50, 250
STRAIGHT = -0.7  # the cosine between a point's two edges
DIGITS = 9  # a map's cells lie on a grid, so many lengths are equal but for rounding


def binary_statistics(found: Array, truth: Array) -> dict[str, float]:
    hits, marked, true = (int(cells.sum()) for cells in (found & truth, found, truth))
    union = marked + true - hits
    a, b = found - found.mean(), truth - truth.mean()
    alignment = 2 * a * b / (a**2 + b**2 + 1e-20)
    return {
        "dice": _ratio(2 * hits, marked + true, 1),
        "f_beta": _ratio((1 + BETA_SQUARED) * hits, BETA_SQUARED * true + marked, 1),
        "jaccard": _ratio(hits, union, math.nan),
        "overlap": _ratio(hits, min(marked, true), 0),
        "sensitivity": _ratio(hits, true, 1),
        "specificity": _ratio(truth.size - union, truth.size - true, 1),
        "mae": (union - hits) / truth.size,
        "e_measure": float(np.square(1 + alignment).sum() / (4 * (truth.size - 1))),
        "scagnostics": scagnostic_distance(found, truth),
    }


def continuous_statistics(found: Array, truth: Array) -> dict[str, float]:
    fits_window = min(truth.shape) >= SSIM_WINDOW
    return {
        "mae": float(np.abs(found - truth).mean()),
        "ssim": structural_similarity(found, truth, data_range=1) if fits_window else math.nan,
        "s_measure": s_measure(found, truth > 0),
        "continuous_dice": continuous_dice(found, truth > 0),
    }


def continuous_dice(found: Array, truth: Array) -> float:
    common = found[truth].sum()
    level = _ratio(common, (found[truth] > 0).sum(), 1)
    return _ratio(2 * common, level * truth.sum() + found.sum(), 1)


def s_measure(found: Array, truth: Array) -> float:
    """Return the structure measure (Fan et al., 2017)."""
    if (share := truth.mean()) in (0, 1):
        return float(found.mean() if share else 1 - found.mean())

    def of_object(values: Array) -> float:
        return float(2 * values.mean() / (values.mean() ** 2 + 1 + values.std()))

    def of_region(x: Array, y: Array) -> float:
        covariance = ((x - x.mean()) * (y - y.mean())).mean()
        spread = (x.mean() ** 2 + y.mean() ** 2) * (x.var() + y.var())
        return _ratio(4 * x.mean() * y.mean() * covariance, spread, 1)

    objects = share * of_object(found[truth]) + (1 - share) * of_object(1 - found[~truth])
    row, column = np.argwhere(truth).mean(axis=0).round().astype(int) + 1
    quadrants = [(r, c) for r in np.s_[:row, row:] for c in np.s_[:column, column:]]
    regions = sum(truth[q].size * of_region(found[q], truth[q]) for q in quadrants if truth[q].size)
    return max(0.0, float(objects + regions / truth.size) / 2)


def summary(values: Sequence[float]) -> Summary:
    if not (known := [value for value in values if not math.isnan(value)]):
        return Summary(mean=None, interval=None, images=0)
    interval = 1.96 * np.std(known) / math.sqrt(len(known))
    return Summary(mean=np.mean(known), interval=interval, images=len(known))


def ranking(labels: Array, scores: Array) -> Ranking:
    if len(set(labels)) < 2:
        return Ranking(auroc=None, auprc=None, ap=None, accuracy=None)
    precision, recall, _ = metrics.precision_recall_curve(labels, scores)
    return Ranking(
        # A perfect ranking's areas may sum to a rounding error above 1.
        auroc=min(1, metrics.roc_auc_score(labels, scores)),
        auprc=min(1, metrics.auc(recall, precision)),
        ap=min(1, metrics.average_precision_score(labels, scores)),
        accuracy=((scores >= 0.5) == labels).mean(),
    )


def _ratio(part: float, whole: float, of_nothing: float) -> float:
    return float(part / whole) if whole else of_nothing


def image_scores(patches: Patches, p: Array) -> dict[str, float]:
    if not len(p):
        return dict.fromkeys(RULES, 0.0)
    votes = p > 0.5
    block = patches.rows // CAUCUS_CELLS * patches.shape[1] + patches.columns // CAUCUS_CELLS
    _, caucus = np.unique(block, return_inverse=True)
    maxima = np.zeros(caucus.max() + 1)
    np.maximum.at(maxima, caucus, p)
    scores = (
        votes[np.argsort(-np.abs(p - 0.5), kind="stable")[:TOP]].mean(),
        p.max(),
        votes.mean(),
        (votes * p).mean(),
        maxima.mean(),
        (np.bincount(caucus, votes) / np.bincount(caucus)).mean(),
    )
    return dict(zip(RULES, map(float, scores), strict=True))


def scagnostic_distance(found: Array, truth: Array) -> float:
    """Return the cosine distance between the measures of two maps' cells; NaN if either has no
    shape.
    """
    if not found.any():
        return 1.0
    first, second = (scagnostics(np.argwhere(cells)) for cells in (found, truth))
    if first is None or second is None:
        return math.nan
    a, b = np.array([*first.values()]), np.array([*second.values()])
    return max(0.0, float(1 - a @ b / np.linalg.norm(a) / np.linalg.norm(b)))


def scagnostics(cells: Array) -> dict[str, float] | None:
    """Measure (n, 2) points, or return None if they are too few, or lie on a line."""
    if len(cells) < 3 or not np.ptp(cells, axis=0).all():
        return None
    whole = Tree(*hexagonal_bins((cells - cells.min(axis=0)) / np.ptp(cells, axis=0)))
    tree, peeled = whole.without_outliers()
    try:
        triangles = tree.points[Delaunay(tree.points).simplices]
    except QhullError:
        return None
    q10, q50, q90 = np.quantile(tree.lengths, [0.1, 0.5, 0.9])
    skew = (q90 - q50) / (q90 - q10) if q90 > q10 else 0.5  # equal edges are not skewed
    weight = 0.7 + 0.3 / (1 + (len(cells) / 500) ** 2)
    hull, area, perimeter = alpha_shape(triangles, min(q90, 0.1))
    return {
        "outlying": min(1, peeled / whole.lengths.sum()),
        "skewed": 1 - weight * (1 - skew),
        "clumpy": tree.clumpy(),
        "sparse": weight * q90,
        "striated": tree.striated(),
        "convex": weight * area / hull,
        "skinny": 1 - math.sqrt(4 * math.pi * area) / perimeter if area else 1,
        "stringy": ((tree.degrees == 2).sum() / (tree.degrees > 1).sum()) ** 3,
        "monotonic": spearmanr(tree.points).statistic ** 2,
    }


def hexagonal_bins(points: Array) -> tuple[Array, Array]:
    """Return the centroids and counts of the occupied hexagons, made coarser until they are few."""
    bins = FIRST_BINS
    while True:
        # The hexagons' centres are two rectangular lattices, half a step apart.
        steps = points * [bins, bins / math.sqrt(3)]
        centres = np.stack([steps.round(), np.floor(steps) + 0.5])
        nearer = (np.square(steps - centres) @ [1, 3]).argmin(axis=0)
        keys = centres[nearer, np.arange(len(points))] @ [4 * FIRST_BINS + 4, 2]
        _, member, counts = np.unique(keys, return_inverse=True, return_counts=True)
        if len(counts) <= MOST_POINTS:
            return np.column_stack([np.bincount(member, x) / counts for x in points.T]), counts
        bins = bins * 2 // 3


@dataclass(frozen=True)
class Tree:
    """The minimum spanning tree of points, each of which stands for some cells."""

    points: Array
    counts: Array

    @cached_property
    def edges(self) -> Array:
        distances = squareform(pdist(self.points).round(DIGITS))
        return np.transpose(minimum_spanning_tree(distances).nonzero())

    @cached_property
    def lengths(self) -> Array:
        start, end = self.points[self.edges.T]
        return np.asarray(np.linalg.norm(end - start, axis=1).round(DIGITS))

    @cached_property
    def degrees(self) -> Array:
        return np.bincount(self.edges.ravel(), minlength=len(self.points))

    def without_outliers(self) -> tuple["Tree", float]:
        """Peel off the outliers, and return the tree with the length of the edges that went."""
        q25, q75 = np.quantile(self.lengths, [0.25, 0.75])
        tree, peeled = self, 0.0
        for _ in self.points:
            kept = np.zeros(len(tree.points), bool)
            kept[tree.edges[tree.lengths <= q75 + 1.5 * (q75 - q25)]] = True
            if kept.all() or kept.sum() < 3:
                break
            peeled += tree.lengths[~kept[tree.edges].all(axis=1)].sum()
            tree = Tree(tree.points[kept], tree.counts[kept])
        return tree, peeled

    def clumpy(self) -> float:
        """Measure clumpiness.

        An edge's clusters are what shorter edges join to each of its ends.
        """
        clusters, best = DisjointSet(range(len(self.points))), 0.0
        facts = [(count, 0.0) for count in self.counts.tolist()]  # cells and longest edge, by root
        ordered = sorted(zip(self.lengths.tolist(), self.edges.tolist(), strict=True))
        for length, group in groupby(ordered, key=lambda edge: edge[0]):
            edges = [ends for _, ends in group]
            for ends in edges:
                count, longest = min(facts[clusters[end]] for end in ends)
                best = max(best, count * (1 - longest / length) if longest else 0)
            for start, end in edges:
                count = facts[clusters[start]][0] + facts[clusters[end]][0]
                clusters.merge(start, end)
                facts[clusters[start]] = (count, length)
        return float(2 * best / self.counts.sum())

    def striated(self) -> float:
        start, end = self.points[self.edges.T]
        directions = (end - start) / self.lengths[:, None]
        pulls = np.zeros_like(self.points)
        np.add.at(pulls, self.edges, np.stack([directions, -directions], axis=1))
        cosines = np.square(pulls).sum(axis=1) / 2 - 1  # since |u + v|² = 2 + 2 cos
        return float(((self.degrees == 2) & (cosines < STRAIGHT))[self.edges].all(axis=1).mean())


def alpha_shape(triangles: Array, alpha: float) -> tuple[float, float, float]:
    """Return the area of all (n, 3, 2) triangles, and the area and perimeter of those within α."""
    ends = np.roll(triangles, 1, axis=1)
    sides = ends - triangles
    areas = np.abs(np.linalg.det(sides[:, :2])) / 2
    lengths = np.linalg.norm(sides, axis=2)
    kept = lengths.prod(axis=1) <= 4 * areas * alpha  # the circumradius is abc / 4A
    midpoints = (ends + triangles)[kept].reshape(-1, 2) @ [1, 1j]
    _, first, uses = np.unique(midpoints, return_index=True, return_counts=True)
    return areas.sum(), areas[kept].sum(), lengths[kept].ravel()[first[uses == 1]].sum()
