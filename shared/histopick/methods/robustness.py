"""PathoROB's robustness index: whether a tile's neighbours share its class, or its site."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, NamedTuple

import numpy as np
from pydantic import Field

from histopick.plugins import (
    Chart,
    InputError,
    Method,
    Outcome,
    Predictions,
    RepeatSettings,
    Task,
    nearest,
    score,
)

if TYPE_CHECKING:
    from histopick._utils.arrays import Array
    from histopick.schemas.datasets import Index

MOST_K = 1000
LEAST_OF_A_CELL = 5  # tiles of one class at one site
KINDS = {  # of a neighbour: whether it has the same class, and the same site
    "same_class_other_site": (True, False),
    "other_class_same_site": (False, True),
    "same_class_same_site": (True, True),
    "other_class_other_site": (False, False),
}


class RobustnessSettings(RepeatSettings):
    tiles: Annotated[int, Field(ge=20)] | None = 20_000
    k: Annotated[int, Field(ge=1, le=MOST_K)] = 11


class Design(NamedTuple):
    """The classes and sites that all occur together."""

    classes: list[str]
    sites: list[str]
    cells: list[Array]  # the tiles of each class at each site
    groups: Array | None  # within which tiles are no neighbours

    @property
    def size(self) -> int:
        return min(map(len, self.cells))


def evaluate(task: Task, settings: RobustnessSettings) -> Outcome:
    features, index = task.class_tokens(settings.tiles), task.index(settings.tiles)
    design, random = design_of(index, settings.k), np.random.default_rng(task.seed)
    labels, sites = (
        np.unique(names or [], return_inverse=True)[1] for names in (index.labels, index.sites)
    )
    is_balanced = max(map(len, design.cells)) == design.size
    repeats, k = [], settings.k
    for _ in range(1 if is_balanced else settings.repeats or 1):
        items = np.sort(
            np.concatenate([random.permutation(c)[: design.size] for c in design.cells])
        )
        groups = None if design.groups is None else design.groups[items]
        while True:
            rows = nearest(features[items], k, groups)
            same_class, same_site = (
                own[items[rows]] == own[items, None] for own in (labels, sites)
            )
            if ((rows >= 0) & (same_class != same_site)).any() or k >= min(len(items), MOST_K):
                break
            k *= 2  # or the checkpoint would lose its place for having no index
        counts = {
            kind: ((rows >= 0) & (same_class == a) & (same_site == b)).sum(axis=1)
            for kind, (a, b) in KINDS.items()
        }
        repeats.append(Predictions(items, counts))
    outcome = score(repeats, {"ri": _index}, index.groups, task.seed)
    chance = _chance(labels[items], sites[items], items if groups is None else groups)
    outcome.details = {"tiles": len(items), "chance": chance}
    if k > settings.k:
        outcome.warnings.append(
            "Some robustness indices took more neighbours than `k`, because no neighbour "
            "differed in only its class or only its site. To treat all checkpoints alike, raise "
            "`k` under [robustness]."
        )
    totals = {kind: outcome.samples[kind].sum() for kind in KINDS}
    shares = [
        (kind.replace("class_", "class, ").replace("_", " "), n / sum(totals.values()), "")
        for kind, n in totals.items()
    ]
    caption = (
        "The index is the first bar divided by the sum of the first two. Chance gives about "
        f"{chance:.2f}."
    )
    outcome.charts = [
        Chart(kind="bars", title="Neighbours", caption=caption, x="", y="Share", points=shares)
    ]
    return outcome


def design_of(index: Index, k: int) -> Design:
    """Choose the tiles to compare.

    One small cell would shrink all the others, so larger minimums are tried too.
    """
    designs = [_design(index, LEAST_OF_A_CELL)]
    for least in (k + 1, 4 * k):
        with suppress(InputError):
            designs.append(_design(index, max(least, LEAST_OF_A_CELL)))
    # To leave out more must at least double the sample.
    return max(designs, key=lambda d: d.size * len(d.cells) * (2 if d is designs[0] else 1))


def _design(index: Index, least: int) -> Design:
    """Leave out the class or site with the most gaps, until every class occurs at every site."""
    if not (index.sites and index.labels):
        raise InputError("robustness needs each tile's site. Give a table with a `site` column.")
    classes, label = np.unique(index.labels, return_inverse=True)
    sites, site = np.unique(np.where(index.left_out or False, "", index.sites), return_inverse=True)
    counts = np.zeros((len(classes), len(sites)), int)
    np.add.at(counts, (label, site), 1)
    rows, columns = [*range(len(classes))], [*np.flatnonzero(sites != "")]
    groups = None if index.groups is None else np.array(index.groups)
    if groups is not None:  # a site of one slide would have no neighbours of its own
        varied = [column for column in columns if len({*groups[site == column]}) > 1]
        columns = varied if len(varied) > 1 else columns
    while (
        min(len(rows), len(columns)) >= 2 and (gaps := counts[np.ix_(rows, columns)] < least).any()
    ):
        of_class, of_site = gaps.mean(axis=1), gaps.mean(axis=0)
        if len(columns) == 2 or (len(rows) > 2 and of_class.max() >= of_site.max()):
            rows.pop(of_class.argmax())
        else:
            columns.pop(of_site.argmax())
    if min(len(rows), len(columns)) < 2:
        raise InputError(
            "its classes cannot be told from its sites. Robustness needs 2 classes that both occur "
            f"at 2 sites, with {LEAST_OF_A_CELL} tiles of each at each."
        )
    cells = [
        np.flatnonzero((label == row) & (site == column)) for row in rows for column in columns
    ]
    # Without its own group, a tile could have no neighbour of its site, and the index would be 1.
    if groups is not None and any(
        len({*groups[np.concatenate(cells[n :: len(columns)])]}) < 2 for n in range(len(columns))
    ):
        groups = None
    return Design(classes[rows].tolist(), sites[columns].tolist(), cells, groups)


def check(index: Index, settings: RobustnessSettings, seed: int) -> list[str]:
    design, warnings = design_of(index, settings.k), []
    used = design.size * len(design.cells)
    if used <= 2 * settings.k:
        raise InputError(
            f"its balanced sample has {used} tiles, and k = {settings.k} needs "
            f"{2 * settings.k + 1}."
        )
    left_out = {
        "classes": sorted({*(index.labels or ())} - {*design.classes}),
        "sites": sorted({*(index.sites or ())} - {*design.sites, ""}),
    }
    parts = [
        f"the {what} {', '.join(own[:10])}{', ...' * (len(own) > 10)}"
        for what, own in left_out.items()
        if own
    ]
    if parts:
        warnings.append(
            f"the robustness index leaves out {' and '.join(parts)}. "
            f"Each class needs {min(design.size, 4 * settings.k)} tiles at each site, and each "
            "site two slides."
        )
    if design.size <= settings.k:
        warnings.append(
            f"with only {design.size} tiles of some class at some site, the robustness index is "
            f"rough. It wants more than k = {settings.k} of each."
        )
    if used < len(index.paths):
        warnings.append(
            f"to be balanced, the robustness index takes {design.size:,} tiles of each of "
            f"{len(design.classes)} classes at each of {len(design.sites)} sites: {used:,} of "
            f"{len(index.paths):,}."
        )
    if design.groups is None:
        cause = (
            "a site has only one patient or slide"
            if index.groups
            else "it names no patients or slides"
        )
        warnings.append(
            f"{cause}, so tiles of one slide count as neighbours, which can bring the index down "
            "to 0."
        )
    return warnings


def _chance(labels: Array, sites: Array, groups: Array) -> float:
    """Return the index of random features: that of all pairs from different groups."""

    def pairs(*alike: Array) -> int:
        every, within = (Counter(zip(*keys, strict=True)) for keys in (alike, (*alike, groups)))
        return sum(n * n for n in every.values()) - sum(n * n for n in within.values())

    both = pairs(labels, sites)
    return (pairs(labels) - both) / max(1, pairs(labels) + pairs(sites) - 2 * both)


def _index(values: Mapping[str, Array]) -> Callable[[Array], float]:
    by_class = values["same_class_other_site"]
    either = by_class + values["other_class_same_site"]
    return lambda counts: (
        float(by_class @ counts / total) if (total := either @ counts) else math.nan
    )


robustness = Method(
    "other",
    evaluate,
    "ri",
    reads_columns=True,
    settings=RobustnessSettings,
    quick={"tiles": 5_000},
    check=check,
)
