"""Training, validation and test parts: the same for every checkpoint, so scores are paired."""

from dataclasses import dataclass, replace

import numpy as np

from histopick.arrays import Array
from histopick.errors import InputError
from histopick.schemas.datasets import EXAMPLE, Index
from histopick.schemas.settings import SlideSettings, SplitSettings
from histopick.text import counted, truncated_list

GROUP_DRAWS = 200
MOST_SITE_FOLDS = 10
_LEFT_OUT = "unused"  # in place of a split
NAME_THE_SITES = "Give a table with a `site` column."
SEED_STRIDE = 0x9E3779B1  # between repeats; large, so that neighbouring seeds share none


@dataclass(frozen=True)
class Partition:
    classes: list[str]
    labels: Array  # the class number of every item
    train: Array  # positions of items
    validation: Array
    test: Array
    warnings: list[str]
    seed: int  # for the head that is trained on it


def partition(
    index: Index,
    seed: int,
    test_share: float,
    validation_share: float | None,
    unit: str = "tile",
    tested: Array | None = None,
) -> Partition:
    """Keep the dataset's own splits, and draw the others: by group, if there are groups.

    `tested` says how often each item has been, so that other groups get their turn.
    """
    names, labels = np.unique(index.labels or [""] * len(index.paths), return_inverse=True)
    classes = names.tolist()
    if index.labels and len(classes) < 2:
        raise InputError("it has fewer than two classes. Give a folder per class, or a manifest.")
    groups = None if index.groups is None else np.unique(index.groups, return_inverse=True)[1]
    splits = np.array(index.splits or ["train"] * len(labels), dtype=object)
    random = np.random.default_rng(seed)
    warnings, before = [], np.zeros(len(labels)) if tested is None else tested

    def draw(name: str, share: float, by: Array | None) -> bool:
        pool = np.flatnonzero(splits == "train")
        drawn = (
            _by_class(labels[pool], share, random)
            if by is None
            else _by_group(labels[pool], by[pool], share, random, before[pool] * (name == "test"))
        )
        splits[pool[drawn]] = name
        return bool(drawn.any())

    if "test" not in splits and "val" in splits:
        splits[splits == "val"] = "test"
        warnings.append("it has no test split, so its validation split serves as one.")
    _require_training_items(index, classes, labels, splits, 1 if "test" in splits else 2, unit)
    if "test" not in splits:
        if not draw("test", test_share, groups):
            raise InputError(
                "no group can be set aside for testing while every class is still trained on. "
                "Use finer groups, such as slides."
            )
        if groups is None:
            warnings.append(
                "it is split by tile, so one patient's tiles may be in both the training and the "
                "test split, which inflates the score. Name the patients with --group-regex, or "
                "in a manifest."
            )
    elif leak := groups_on_both_sides(index):
        warnings.append(leak)
    if (
        validation_share
        and "val" not in splits
        and not (draw("val", validation_share, groups) or draw("val", validation_share, None))
    ):
        raise InputError(
            "it has too few images for a validation part. Give 3 or more of each class."
        )
    if untested := sorted(set(range(len(classes))) - set(labels[splits == "test"])):
        warnings.append(f"its test split has no {truncated_list(classes[c] for c in untested)}.")

    train, validation, test = (np.flatnonzero(splits == name) for name in ("train", "val", "test"))
    return Partition(classes, labels, train, validation, test, warnings, seed)


def groups_on_both_sides(index: Index) -> str | None:
    """A warning, if its own split has any."""
    sides: dict[bool, set[str]] = {True: set(), False: set()}
    tested = "test" if "test" in (index.splits or ()) else "val"
    for group, split in zip(index.groups or (), index.splits or (), strict=False):
        if split != _LEFT_OUT:
            sides[split == tested].add(group)
    if both := sorted(sides[True] & sides[False]):
        return (
            "its own split has tiles of one group on both sides, and a patient who is both trained "
            f"and tested on inflates the scores.{EXAMPLE}see {truncated_list(both, 3)}."
        )
    return None


def repeated_splits(
    index: Index, settings: SplitSettings, seed: int, *, validate: bool = True
) -> list[Partition]:
    """A split for each repeat. What the dataset fixes, such as an official test set, is in all.

    Each has the rows `train`, `validation` and `test`, every item's class number in `labels`, and a
    `seed` for its head. Without `validate`, no validation part is drawn. With the setting
    `unseen_sites`, there is a split for each site instead, which tests on that site alone.

    >>> settings = histopick.plugins.SplitSettings(repeats=2)
    >>> [len(parts.test) for parts in histopick.plugins.repeated_splits(index, settings, seed=0)]
    [4, 4]
    """
    indexes = _by_site(index) if settings.unseen_sites else [index] * (settings.repeats or 1)
    shares = settings.test_share, settings.validation_share if validate else None
    splits, tested = [], np.zeros(len(index.paths))
    for number, each in enumerate(indexes):
        splits.append(
            partition(each, (seed + number * SEED_STRIDE) % 2**32, *shares, tested=tested)
        )
        tested[splits[-1].test] += bool(index.sites)  # so that each site comes to be tested
    distinct = len({parts.test.tobytes() for parts in splits})
    if index.groups and not index.splits and distinct <= len(splits) / 2:
        splits[0].warnings.append(
            f"it has so few groups that its {len(splits)} repeats have only "
            f"{counted(distinct, 'test split')}, so the spread between repeats understates the "
            "noise."
        )
    return splits


def warnings_of(splits: list[Partition]) -> list[str]:
    return list(dict.fromkeys(warning for parts in splits for warning in parts.warnings))


def slide_splits(index: Index, settings: SlideSettings, seed: int) -> list[Partition]:
    """Independent draws, in each of which every class is tested."""
    shares = settings.test_share, settings.validation_share
    if settings.unseen_sites:
        return [
            partition(each, seed + n, *shares, "slide") for n, each in enumerate(_by_site(index))
        ]
    splits = [
        replace(partition(index, seed * 100 + n, *shares, "slide"), seed=seed + n)
        for n in range(settings.splits)
    ]
    for number, parts in enumerate(splits, start=1):
        if untested := set(parts.classes) - {parts.classes[c] for c in parts.labels[parts.test]}:
            raise InputError(
                f"its split {number} would test no {truncated_list(sorted(untested))} slide. "
                "Give that class more patients."
            )
    return splits


def _by_site(index: Index) -> list[Index]:
    """With each site as the test split in turn or, of very many, each share of them."""
    names = sorted({*(index.sites or ())} - {""})
    if not index.sites or len(names) < 2:
        raise InputError(f"unseen_sites needs two sites or more. {NAME_THE_SITES}")
    if "" in index.sites:
        unplaced = index.paths[index.sites.index("")]
        raise InputError(f"unseen_sites needs every item's site, and {unplaced} has none.")
    folds = []
    for first in range(min(len(names), MOST_SITE_FOLDS)):
        tested = {*names[first::MOST_SITE_FOLDS]}
        splits = ["test" if site in tested else "train" for site in index.sites]
        seen = {g for g, s in zip(index.groups or (), splits, strict=False) if s == "test"}
        for item, group in enumerate(index.groups or ()):
            if splits[item] == "train" and group in seen:
                splits[item] = _LEFT_OUT  # the tested patient, on another scanner
        if "train" not in splits:
            raise InputError(
                f"all its patients are also at {truncated_list(sorted(tested))}, so none is left "
                "to "
                "train on. unseen_sites needs sites with patients of their own."
            )
        trained = {
            label for label, s in zip(index.labels or (), splits, strict=False) if s == "train"
        }
        if lacking := {*(index.labels or ())} - trained:
            raise InputError(
                f"only {truncated_list(sorted(tested))} has {truncated_list(sorted(lacking))}, so "
                "it cannot be an unseen site. Each class needs two sites or more."
            )
        folds.append(index.model_copy(update={"splits": splits}))
    return folds


def _require_training_items(
    index: Index, classes: list[str], labels: Array, splits: Array, least: int, unit: str
) -> None:
    counts = np.bincount(labels[splits == "train"], minlength=len(classes))
    for label in np.flatnonzero(counts < least):
        if index.labels is None:
            raise InputError("it has too few images to both train and test on. Add some.")
        example = index.paths[int(np.argmax(labels == label))]
        problem = f"only one {unit}" if counts[label] else f"no training {unit}"
        raise InputError(
            f"the class {classes[label]!r} has {problem} among the {len(labels):,} in use "
            f"(see {example}). Add {unit}s to the class, or remove it."
        )


def _by_class(labels: Array, share: float, random: np.random.Generator) -> Array:
    """A mask with `share` of each class, that leaves at least one item of each."""
    drawn = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        members = random.permutation(np.flatnonzero(labels == label))
        drawn[members[: min(len(members) - 1, max(1, round(share * len(members))))]] = True
    return drawn


def _by_group(
    labels: Array, groups: Array, share: float, random: np.random.Generator, tested: Array
) -> Array:
    """A mask of whole groups that is near `share` of each class, and leaves some of each.

    scikit-learn's `StratifiedGroupKFold` does not promise the second.
    """
    _, groups = np.unique(groups, return_inverse=True)
    counts = np.zeros((groups.max() + 1, labels.max() + 1))
    np.add.at(counts, (groups, labels), 1)
    shares = counts / counts.sum(axis=0)
    best, best_cost = np.empty(0, int), np.inf
    turns = np.bincount(groups, tested) / np.bincount(groups)
    for draw in range(GROUP_DRAWS):
        order = random.permutation(len(shares))
        order = order[np.argsort(turns[order] * (draw % 2), kind="stable")]
        taken = shares[order].cumsum(axis=0)  # a row for each prefix of the order
        cost = np.where(taken.max(axis=1) < 1 - 1e-9, np.abs(taken - share).sum(axis=1), np.inf)
        cost += shares.shape[1] * turns[order].cumsum() / np.arange(1, len(order) + 1)
        if cost.min() < best_cost:
            best, best_cost = order[: cost.argmin() + 1], cost.min()
    return np.isin(groups, best)
