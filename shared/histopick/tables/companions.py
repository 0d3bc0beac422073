"""The columns that say how noisy a score is, and which other scores share its dataset.

The recommendation reads nothing but a table's columns. So it is the same from a run, from the
run's exported table, and from a tracker.
"""

import re
from collections.abc import Mapping

import numpy as np

from histopick._utils.arrays import Array

STDERR, PAIRED, CORRELATION = "_stderr", "_stderr_paired", "_stderr_correlation"
MOST_CORRELATION, FITTING_ROUNDS = 0.999, 8
NAMES = re.compile(r".+_stderr(_paired|_correlation)?|extra_.+_(dataset|in_(seed|fold)_.+)")
_REPLICATE = re.compile(r"extra_(.+?)_in_((?:seed|fold)_.+)", re.S)


def dataset_column(name: str) -> str:
    """Name the column in which the scores of one dataset have the same number."""
    return f"extra_{name}_dataset"


def replicate_column(name: str, kind: str, label: str) -> str:
    """Name the column that holds a score of one seed or fold."""
    return f"extra_{name}_in_{kind}_{label}"


def replicates_in(columns: Mapping[str, Array]) -> dict[str, dict[str, Array]]:
    """Find each score's values in the single seeds or folds, by labels such as `seed_0`."""
    found: dict[str, dict[str, Array]] = {}
    for name in sorted(columns):
        if match := _REPLICATE.fullmatch(name):
            found.setdefault(match[1], {})[match[2]] = columns[name]
    return {name: own for name, own in found.items() if len(own) > 1}


def stderr_of_mean(replicates: Mapping[str, Array]) -> Array:
    stack = np.array([*replicates.values()])
    return np.asarray(stack.std(axis=0, ddof=1) / np.sqrt(len(stack)))


def noise_columns(
    name: str, values: Array, resampled: Array | None, repeated: Array | None
) -> dict[str, Array]:
    """Summarise a computed score's resamples and repeats, each of shape (draws, rows).

    The paired error leaves out the luck of the test set, as far as that moves every checkpoint
    alike. The correlation is that of a checkpoint's paired error with the previous one's.
    """
    rows = np.isfinite(values)
    if not rows.any() or (resampled is None and repeated is None):
        return {}
    shared, own = np.zeros((rows.sum(), 0)), 0.0
    if resampled is not None:
        shared = deviations(resampled[:, rows], values[rows])
    if repeated is not None:
        by_seed = paired_variance(deviations(repeated[:, rows], values[rows])) / len(repeated)
        # Resampling already shows as much of it as falls on single test items.
        own = max(0, by_seed - paired_variance(shared))
    found = {STDERR: np.sqrt(np.square(shared).sum(axis=1) + own)}
    if len(shared) > 1:
        found[PAIRED], found[CORRELATION] = _as_a_chain(shared, own)
    columns = {name + suffix: np.full(len(values), np.nan) for suffix in found}
    for suffix, column in found.items():
        columns[name + suffix][rows] = column
    return columns


def deviations(draws: Array, measured: Array) -> Array:
    """Give (points, draws) deviations from the mean, whose product is the covariance."""
    filled = np.where(np.isfinite(draws), draws, measured)
    return np.asarray((filled - filled.mean(axis=0)).T / np.sqrt(len(draws) - 1))


def paired_variance(deviations: Array) -> float:
    """Give the variance of a typical point, less what moves all points alike."""
    return float(deviations.var(axis=0, ddof=1).sum()) if len(deviations) > 1 else 0


def _as_a_chain(shared: Array, own: float) -> tuple[Array, Array]:
    """Fit a Markov chain to the paired noise, and give its errors and correlations.

    The difference of two neighbours keeps its variance, and so does that of an average pair.
    """
    count = len(shared)
    variance = np.square(shared - shared.mean(axis=0)).sum(axis=1) * count / (count - 1) + own
    of_steps, wanted = np.square(np.diff(shared, axis=0)).sum(axis=1) + 2 * own, variance.mean()
    for _ in range(FITTING_ROUNDS):
        error = np.sqrt(variance)
        covariance = (variance[1:] + variance[:-1] - of_steps) / 2
        correlation = covariance / (error[1:] * error[:-1]).clip(min=1e-300)
        correlation = np.concatenate([[0], correlation.clip(0, MOST_CORRELATION)])
        carried = of_pairs = 0.0  # the covariance with all earlier points, and its sum
        for point in range(1, count):
            carried = correlation[point] * (carried + error[point - 1])
            of_pairs += error[point] * carried
        if (reached := variance.mean() - 2 * of_pairs / (count * (count - 1))) > 0:
            variance = variance * wanted / reached
    return error, correlation
