"""Train and score the semantic benchmark's layer. It is apart, since a server has no OpenCV."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import cv2
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from histopick.methods.semantic import SemanticSettings
from histopick.plugins import Chart, InputError, Outcome, Predictions, Task, repeated_splits, score

if TYPE_CHECKING:
    from histopick._utils.arrays import Array
    from histopick.datasets.splits import Partition

MOST_CLASSES = 32
PICTURES, PICTURE_SIDE = 3, 300
# The background, and then Okabe and Ito's colours.
COLOURS = np.array(
    [
        (30, 30, 30),
        (230, 159, 0),
        (86, 180, 233),
        (0, 158, 115),
        (240, 228, 66),
        (0, 114, 178),
        (213, 94, 0),
        (204, 121, 167),
    ],
    np.uint8,
)


@dataclass
class Masks:
    """With the classes numbered from 0, the background, and -1 for pixels that are ignored."""

    task: Task
    settings: SemanticSettings
    values: Array  # of each class, as its masks hold it

    @classmethod
    def of(cls, task: Task, settings: SemanticSettings, count: int) -> Masks:
        found: set[int] = set()
        for item in range(count):
            found.update(np.unique(task.masked_image(item)[1]).tolist())
        if not (found := found - {0, settings.ignore}):
            raise InputError("Its masks hold nothing but background.")
        if len(found) > MOST_CLASSES and not settings.foreground:
            raise InputError(
                f"Its masks hold {len(found):,} values, which look like nuclei and not classes. To "
                "take them as one class, set foreground = true under [semantic]."
            )
        return cls(task, settings, np.array([0, 1] if settings.foreground else [0, *sorted(found)]))

    def __getitem__(self, item: int) -> Array:
        mask = self.task.masked_image(item)[1]
        classes = np.searchsorted(self.values, mask > 0 if self.settings.foreground else mask)
        return (
            classes
            if self.settings.ignore is None
            else np.where(mask == self.settings.ignore, -1, classes)
        )

    def names(self) -> list[str]:
        """Return the names of the classes, without the background."""
        is_coloured = self.values.max() > 2**16 or 0xFF00 in self.values
        named = [f"#{value:06x}" if is_coloured else str(value) for value in self.values[1:]]
        return ["foreground"] if len(named) == 1 else named


def evaluate(task: Task, settings: SemanticSettings) -> Outcome:
    index = task.index(settings.tiles)
    masks, repeats, pictures = (
        Masks.of(task, settings, len(index.paths)),
        list[Predictions](),
        dict[str, bytes](),
    )
    # A dataset that fixes its test split needs only one fit.
    splits = {
        p.test.tobytes(): p
        for p in reversed(repeated_splits(index, settings, task.seed, validate=False))
    }
    for parts in reversed(splits.values()):
        weights, bias = _fit(task, masks, parts)
        rows = []
        for item in parts.test:
            true = masks[item]
            predicted = segment(*task.patch_tokens(item), weights, bias)[
                : true.shape[0], : true.shape[1]
            ]
            rows.append(_overlaps(true, predicted, len(masks.values)))
            if len(pictures) < PICTURES and not repeats and (true > 0).any():
                pictures[f"segments-{len(pictures) + 1}.png"] = _picture(
                    task.masked_image(item)[0], true, predicted
                )
        overlap, area = np.array(rows).swapaxes(0, 1)
        repeats.append(
            Predictions(
                parts.test, {"dice": _mean_dice(overlap, area), "overlap": overlap, "area": area}
            )
        )
    outcome = score(repeats, {"dice": _dice}, index.groups, task.seed)
    overlap, area = (outcome.samples[key].sum(axis=0) for key in ("overlap", "area"))
    by_class = {
        name: 2 * o / a for name, o, a in zip(masks.names(), overlap, area, strict=True) if a
    }
    outcome.details = {
        "by_class": by_class,
        "caption": "Each image, its true classes, and the predicted ones.",
    }
    outcome.files = pictures
    if len(masks.values) > 2:
        bars = [(name, dice, "") for name, dice in by_class.items()]
        outcome.charts = [
            Chart(kind="bars", title="By class", x="Its value in the masks", y="Dice", points=bars)
        ]
        outcome.warnings.append(
            f"A semantic benchmark takes the masks' values {', '.join(masks.names())} as classes, "
            "and 0 "
            "as the background. If they number nuclei, or one marks unlabelled pixels, set "
            "`foreground` or `ignore` under [semantic]."
        )
    return outcome


def segment(tokens: Array, patch: int, weights: Array, bias: Array) -> Array:
    logits = (tokens.astype(np.float32) @ weights.T + bias).astype(np.float32)
    large = cv2.resize(logits, None, fx=patch, fy=patch, interpolation=cv2.INTER_LINEAR)
    return np.asarray(large.argmax(axis=2))


def _fit(task: Task, masks: Masks, parts: Partition) -> tuple[Array, Array]:
    """Fit the layer. A patch counts for each class by its pixels there. `val` too is trained on."""
    items, classes = [*parts.train, *parts.validation], len(masks.values)
    random, features, shares = np.random.default_rng(parts.seed), [], []
    for item in items:
        tokens, patch = task.patch_tokens(item)
        own = _class_shares(masks[item], patch, classes)
        rows = random.permutation(len(own))[: math.ceil(masks.settings.patches / len(items))]
        features.append(tokens.reshape(len(own), -1)[rows])
        shares.append(own[rows])
    scaler, share = StandardScaler(), np.concatenate(shares)
    points = scaler.fit_transform(np.concatenate(features).astype(np.float32))
    rows, labels = share.nonzero()
    if len(trained := np.unique(labels)) < 2:
        raise InputError("Its training masks hold only one class.")
    # A rare class would never be predicted without weights, and far too often with full ones.
    counts = share[rows, labels] / np.sqrt(share.sum(axis=0))[labels]
    model = LogisticRegression(C=1 / (masks.settings.strength * len(rows)), max_iter=500)
    model.fit(points[rows], labels, sample_weight=counts / counts.mean())
    weights, bias = (
        np.zeros((classes, points.shape[1]), np.float32),
        np.full(classes, -1e9, np.float32),
    )
    bias[trained] = 0
    own = trained[-len(model.coef_) :]  # of two classes, scikit-learn gives only the second's
    weights[own] = model.coef_ / scaler.scale_
    bias[own] = model.intercept_ - weights[own] @ scaler.mean_
    return weights, bias


def _class_shares(mask: Array, patch: int, classes: int) -> Array:
    """Return each class's share of each patch, as (patches, classes)."""
    rows, columns = (np.arange(side) // patch for side in mask.shape)
    cells = (rows[:, None] * (columns[-1] + 1) + columns) * classes + mask
    counts = np.bincount(cells[mask >= 0], minlength=(rows[-1] + 1) * (columns[-1] + 1) * classes)
    return counts.reshape(-1, classes) / patch**2


def _overlaps(true: Array, predicted: Array, classes: int) -> tuple[Array, Array]:
    """Count the pixels in both maps, and the sum of the two areas, for each class but the
    background.
    """
    pairs = np.bincount((true * classes + predicted)[true >= 0], minlength=classes**2).reshape(
        classes, -1
    )
    return pairs.diagonal()[1:], (pairs.sum(axis=0) + pairs.sum(axis=1))[1:]


def _mean_dice(overlap: Array, area: Array) -> Array:
    """Average Dice over the last axis, for the classes that are true or predicted anywhere."""
    present = (area > 0).sum(axis=-1)
    return np.asarray(
        (2 * overlap / np.maximum(area, 1)).sum(axis=-1) / np.where(present, present, np.nan)
    )


def _dice(values: Mapping[str, Array]) -> Callable[[Array], float]:
    return lambda counts: float(_mean_dice(counts @ values["overlap"], counts @ values["area"]))


def _picture(image: Array, true: Array, predicted: Array) -> bytes:
    """Draw the image's top left corner."""
    maps = (
        COLOURS[np.where(m > 0, 1 + (m - 1) % (len(COLOURS) - 1), 0)] for m in (true, predicted)
    )
    corners = (
        np.pad(a[:PICTURE_SIDE, :PICTURE_SIDE], ((0, 0), (0, 4), (0, 0)), constant_values=255)
        for a in (image, *maps)
    )
    return cv2.imencode(".png", np.hstack([*corners])[:, :-4, ::-1])[1].tobytes()
