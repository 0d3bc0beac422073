"""HEST's probe of measurements such as gene expression: a ridge fit on principal components."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field, PositiveFloat

from histopick.methods.components import principal_components
from histopick.plugins import (
    Chart,
    InputError,
    Method,
    Outcome,
    Predictions,
    SplitSettings,
    Task,
    numbers,
    repeated_splits,
    score,
)

if TYPE_CHECKING:
    from histopick._utils.arrays import Array
    from histopick.datasets.splits import Partition
    from histopick.schemas.datasets import Index

LEAST_TESTED = 3  # any two points correlate perfectly
MOST_CLASSES = 10  # labels with more distinct numbers are a measurement
MOST_BARS, MOST_DOTS = 30, 500
# Columns whose names are made of these words alone say where or which a tile is.
_BOOKKEEPING = re.compile(
    r"[xyzwhijn]\d?|[xy](min|max|ini|pos|coord)|rows?|col(umn)?s?|image(row|col)|array|pxl|px|pixel"
    r"|fullres|in|tissue|coords?|coordinate|pos|position|loc|location|spatial|center|centre|centroid"
    r"|left|top|right|bottom|min|max|start|end|offset|width|height|size|level|mpp|mag(nification)?"
    r"|[uμ]m|c[xy]|grid|tile|patch|spot|slide|image|case|patient|sample|index|number|num|no|unnamed"
    r"|\d+|(level|fold|seed|batch|split)\d*"
)
# These describe a patient or a scan. They may be what is to be predicted, or only lie beside it.
_CLINICAL = re.compile(
    r"age|sex|gender|year|date|days?|months?|time|event|status|stage|grade|os|pfs|dfs|survival"
    r"|censor(ed|ship)|bmi|weight|total|counts?|qc|blur|(tissue|background)(percent|fraction|ratio)"
)


class RegressionSettings(SplitSettings):
    targets: Annotated[tuple[str, ...], Field(min_length=1)] | None = (
        None  # None: every measurement
    )
    components: Annotated[int, Field(ge=1, le=4096)] = 256
    strengths: Annotated[tuple[PositiveFloat, ...], Field(min_length=1, max_length=100)] = (
        1e-3,
        1e-2,
        1e-1,
        1,
        1e1,
        1e2,
    )


def evaluate(task: Task, settings: RegressionSettings) -> Outcome:
    features, index = task.class_tokens(settings.tiles), task.index(settings.tiles)
    targets, _ = targets_of(index, settings)
    truth, repeats = np.column_stack([*targets.values()]), []
    for parts in _splits(index, settings, task.seed):
        predicted, strength = predict(features, truth, parts, settings)
        values = {f"true_{name}": column[parts.test] for name, column in targets.items()}
        values |= {
            f"predicted_{name}": column for name, column in zip(targets, predicted.T, strict=True)
        }
        repeats.append(Predictions(parts.test, values, {"strength": strength}))

    def mean_r(values: Mapping[str, Array]) -> Callable[[Array], float]:
        each = _correlations([*targets], values)
        return lambda counts: float(_mean_of_known(each(counts)))

    outcome = score(repeats, {"pearson": mean_r}, index.groups, task.seed, sites=index.sites)
    by_repeat = [_correlations([*targets], r.values)(np.ones(len(r.items))) for r in repeats]
    by_target = {
        n: float(r)
        for n, r in zip(targets, _mean_of_known(np.array(by_repeat)), strict=True)
        if not np.isnan(r)
    }
    outcome.details["targets"] = by_target
    outcome.charts = _charts(by_target, repeats[0].values) if by_target else []
    return outcome


def predict(
    features: Array, truth: Array, parts: Partition, settings: RegressionSettings
) -> tuple[Array, float]:
    """Predict the test items.

    The validation part chooses the strength, and is then trained on too.
    """
    fitted = np.concatenate([parts.train, parts.validation])
    points = principal_components(features, fitted, settings.components)
    spread = np.sqrt(_mean_of_known((truth[fitted] - _mean_of_known(truth[fitted])) ** 2))
    tried = _ridge(points, truth, parts.train, parts.tuning, settings.strengths)
    errors = np.nansum(
        ((tried - truth[parts.tuning]) / np.where(spread > 0, spread, 1)) ** 2, axis=(1, 2)
    )
    strength = settings.strengths[errors.argmin()]
    return _ridge(points, truth, fitted, parts.test, [strength])[0], strength


def targets_of(index: Index, settings: RegressionSettings) -> tuple[dict[str, Array], list[str]]:
    """Return the targets, with NaN for gaps, and the other columns that hold some numbers."""
    columns, labels = dict(index.attributes), index.labels or []
    named = {name.casefold() for name in index.columns_named("target") or settings.targets or ()}
    if labels and (len({*labels}) > MOST_CLASSES or "label" in named or not columns):
        columns.setdefault("label", labels)
    if unknown := named - {name.casefold() for name in columns}:
        raise InputError(f"it has no column {min(unknown)!r}, which `targets` names.")
    targets, mixed = {}, []
    for name, cells in columns.items():
        is_wanted = name.casefold() in named if named else not _is_bookkeeping(name)
        if not is_wanted:
            continue
        try:
            values = numbers(cells)
        except InputError as error:
            if named:
                raise InputError(f"in its column {name!r}, {error}.") from None
            if sum(map(_is_a_number, cells[:100])) > len(cells[:100]) / 2:
                mixed.append(name)
            continue
        if len(np.unique(values[~np.isnan(values)])) > 1:
            targets[name] = values
        elif named:
            raise InputError(f"its column {name!r} does not vary.")
    if not targets:
        near = f" Not every cell of {', '.join(mixed[:5])} is a number." if mixed else ""
        raise InputError(
            "regression needs a table with a column of numbers that vary, apart from coordinates "
            f"and IDs.{near} To choose, set `targets` under [regression]."
        )
    unclear = [name for name in targets if _is_clinical(name)]
    if unclear and len(targets) > 1 and not named:
        raise InputError(
            f"it is unclear whether {_some(unclear)} should be predicted, among "
            f"{_some([*targets])}. Give --column target=NAME for each column to predict, or list "
            "them as `targets` under [regression]."
        )
    return targets, mixed


def check(index: Index, settings: RegressionSettings, seed: int) -> list[str]:
    (targets, mixed), splits = targets_of(index, settings), _splits(index, settings, seed)
    if (tested := min(len(parts.test) for parts in splits)) < LEAST_TESTED:
        needed = math.ceil(LEAST_TESTED / settings.test_share)
        raise InputError(
            f"a split would test only {tested} of its items. It needs {needed} or more."
        )
    warnings = list(dict.fromkeys(warning for parts in splits for warning in parts.warnings))
    if not (settings.targets or index.columns_named("target")):
        warnings.append(
            f"its targets are {_some([*targets])}. To choose, set `targets` under [regression]."
        )
    if (
        index.labels
        and not settings.targets
        and "label" not in targets
        and _is_a_number(index.labels[0])
    ):
        warnings.append(
            "its label has so few values that it is no target. To predict it anyway, list "
            "`label` in `targets`."
        )
    if mixed:
        warnings.append(f"not every cell of {_some(mixed)} is a number, so that is no target.")
    if gapped := [name for name, values in targets.items() if np.isnan(values).any()]:
        warnings.append(f"some items have no {_some(gapped)}, and are left out for that target.")
    return warnings


def _splits(index: Index, settings: RegressionSettings, seed: int) -> list[Partition]:
    return repeated_splits(index.model_copy(update={"labels": None}), settings, seed)


def _ridge(
    points: Array, truth: Array, train: Array, test: Array, strengths: Sequence[float]
) -> Array:
    """Predict (strengths, test, targets), minimising mean square error + strength × |weights|²."""
    from sklearn.linear_model import Ridge  # which the API, where this module is read too, lacks

    predicted = np.full((len(strengths), len(test), truth.shape[1]), np.nan)
    alike: dict[bytes, list[int]] = {}  # targets that the same items have are fitted together
    for target, is_known in enumerate(~np.isnan(truth[train]).T):
        alike.setdefault(is_known.tobytes(), []).append(target)
    for is_known, targets in alike.items():
        if len(rows := train[np.frombuffer(is_known, bool)]):
            wanted = truth[np.ix_(rows, targets)]
            for each, strength in zip(predicted, strengths, strict=True):
                model = Ridge(strength * len(rows)).fit(points[rows], wanted)
                each[:, targets] = model.predict(points[test]).reshape(len(test), -1)
    return predicted


def _correlations(names: list[str], values: Mapping[str, Array]) -> Callable[[Array], Array]:
    """Return each target's r: NaN if its true values do not vary, and else 0 if the predictions do
    not.
    """
    true, predicted = (
        np.column_stack([values[f"{side}_{name}"] for name in names])
        for side in ("true", "predicted")
    )
    is_known = ~np.isnan(true + predicted)
    x, y = (np.where(is_known, side - _mean_of_known(side), 0) for side in (true, predicted))
    terms, floors = (
        np.hstack([is_known, x, y, x * x, y * y, x * y]),
        (1e-20 * _mean_of_known(s**2) for s in (true, predicted)),
    )
    least_x, least_y = floors

    def correlations(counts: Array) -> Array:
        total, *sums = (counts @ terms).reshape(6, -1)
        mx, my, xx, yy, xy = np.array(sums) / np.maximum(total, 1)
        vx, vy = xx - mx**2, yy - my**2
        has_x, has_y = vx > least_x + 1e-12 * xx, vy > least_y + 1e-12 * yy
        r = np.where(has_y, (xy - mx * my) / np.sqrt(np.where(has_x & has_y, vx * vy, 1)), 0)
        return np.where(has_x & (total >= LEAST_TESTED), r, np.nan)

    return correlations


def _charts(by_target: dict[str, float], values: Mapping[str, Array]) -> list[Chart]:
    ranked = sorted(by_target, key=by_target.__getitem__, reverse=True)
    middle = ranked[len(ranked) // 2]
    pairs = np.column_stack([values[f"true_{middle}"], values[f"predicted_{middle}"]])
    dots = [(x, y, "") for x, y in pairs[~np.isnan(pairs).any(axis=1)][:MOST_DOTS].tolist()]
    caption = "Test items of the first split"
    if len(ranked) > 1:
        caption += ", for the target with the median r"
    charts = [
        Chart(
            kind="dots", title=middle, caption=f"{caption}.", x="True", y="Predicted", points=dots
        )
    ]
    if len(ranked) > 1:
        bars = [
            (name, by_target[name], "") for name in ranked[:: math.ceil(len(ranked) / MOST_BARS)]
        ]
        caption = (
            f"{len(bars)} of {len(ranked):,}, evenly spread." if len(bars) < len(ranked) else ""
        )
        charts.append(
            Chart(
                kind="bars", title="By target", caption=caption, x="", y="Pearson's r", points=bars
            )
        )
    return charts


def _mean_of_known(values: Array) -> Array:
    known = (~np.isnan(values)).sum(axis=0)
    return np.asarray(np.nansum(values, axis=0) / np.where(known, known, np.nan))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def _is_bookkeeping(name: str) -> bool:
    words = _words(name)
    is_an_id = not {"id", "idx", "barcode"}.isdisjoint(words[-1:])
    return name != "MAX" and (is_an_id or all(map(_BOOKKEEPING.fullmatch, words)))  # MAX is a gene


def _is_clinical(name: str) -> bool:
    return any(map(_CLINICAL.fullmatch, [*_words(name), "".join(_words(name))]))


def _is_a_number(cell: str) -> bool:
    return bool(cell) and cell.lstrip("+-").replace(".", "").replace(",", "").isdecimal()


def _some(names: list[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10:,} more" if len(names) > 10 else "")


regression = Method(
    "other",
    evaluate,
    "pearson",
    by_site=True,
    reads_columns=True,
    version=2,
    settings=RegressionSettings,
    quick={"tiles": 5_000},
    kinds=("tiles", "classes", "slides"),
    check=check,
    outcomes=lambda index, settings: targets_of(index, settings)[0],
    splits=_splits,
)
