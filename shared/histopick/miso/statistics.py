"""How well a map matches its truth, and how well scores rank the classes."""

import math
from collections.abc import Sequence

import numpy as np
from skimage.metrics import structural_similarity
from sklearn import metrics

from histopick._utils.arrays import Array
from histopick.miso.scagnostics import scagnostic_distance
from histopick.schemas.miso import Ranking, Summary

BETA_SQUARED = 0.3
SSIM_WINDOW = 7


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
        auroc=metrics.roc_auc_score(labels, scores),
        auprc=metrics.auc(recall, precision),
        ap=metrics.average_precision_score(labels, scores),
        accuracy=((scores >= 0.5) == labels).mean(),
    )


def _ratio(part: float, whole: float, of_nothing: float) -> float:
    return float(part / whole) if whole else of_nothing
