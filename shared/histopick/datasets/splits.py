"""Training, validation and test parts: the same for every checkpoint, so scores are paired."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from histopick._utils.arrays import Array
from histopick._utils.text import truncated_list
from histopick.datasets.groups import known_group
from histopick.datasets.leaks import folds_of
from histopick.errors import InputError
from histopick.schemas.datasets import Index, Manifest
from histopick.schemas.settings import SampleSettings, SlideSettings, SplitSettings

GROUP_DRAWS = 200
MANY_GROUPS = 30  # fewer are dealt into folds, since draws of so few would repeat one another
MOST_SITE_FOLDS = 10
VALIDATION_IS_TESTED = "it has no test split, so its validation split serves as one."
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

    @property
    def tuning(self) -> Array:
        """Return the items that choose a head's settings: `validation` or, if that is empty,
        `train`.
        """
        return self.validation if len(self.validation) else self.train


def has_folds(manifest: Manifest, settings: SampleSettings) -> bool:
    """Tell whether a method's parts of that dataset may be folds, and not independent draws."""
    draws_some = isinstance(settings, SplitSettings) and (
        settings.unseen_sites or not manifest.splits.keys() >= {"val", "test"}
    )
    is_a_sample = manifest.sample_size(settings.tiles) < manifest.count
    return bool(draws_some and manifest.groups and (manifest.groups < MANY_GROUPS or is_a_sample))


def partition(
    index: Index,
    seed: int,
    test_share: float,
    validation_share: float | None,
    unit: str = "tile",
    earlier: Sequence[Partition] = (),
) -> Partition:
    """Keep the dataset's own splits, and draw the others: by group, if there are groups.

    `earlier` are the splits of the repeats before, so that other groups get their turn.
    """
    names, labels = np.unique(index.labels or [""] * len(index.paths), return_inverse=True)
    classes = names.tolist()
    if index.labels and len(classes) < 2:
        raise InputError("it has fewer than two classes. Give a folder per class, or a manifest.")
    groups = None if index.groups is None else np.unique(index.groups, return_inverse=True)[1]
    copies = np.array(index.copies or range(len(labels)))
    splits = np.array(index.splits or ["train"] * len(labels), dtype=object)
    splits[np.array(index.left_out or False)] = _LEFT_OUT
    random, warnings = np.random.default_rng(seed), []

    def draw(name: str, share: float, before: list[Array]) -> bool:
        pool = np.flatnonzero(splits == "train")
        turns = np.array([np.isin(pool, part) for part in before]).reshape(-1, len(pool))
        if groups is None:  # an image's copies go where it goes
            _, firsts, own = np.unique(copies[pool], return_index=True, return_inverse=True)
            drawn = _by_class(labels[pool][firsts], share, random)[own]
        elif groups.max() + 1 < MANY_GROUPS:
            drawn = _next_fold(labels[pool], groups[pool], share, random, turns)
        else:
            tested = turns.sum(axis=0) * bool(index.sites and name == "test")  # each site in turn
            drawn = _by_group(labels[pool], groups[pool], share, random, tested)
        splits[pool[drawn]] = name
        return bool(drawn.any())

    def leave_out_copies(part: str, of: str) -> None:
        splits[(splits == part) & np.isin(copies, copies[splits == of])] = _LEFT_OUT

    if "test" not in splits and "val" in splits:
        splits[splits == "val"] = "test"
        warnings.append(VALIDATION_IS_TESTED)
    _require_training_items(index, classes, labels, splits, 1 if "test" in splits else 2, unit)
    if "test" not in splits:
        if not draw("test", test_share, [parts.test for parts in earlier]):
            raise InputError(
                "no patient or slide can be set aside for testing while every class is still "
                "trained on. Add some or, if its images are independent, pass --no-groups."
            )
        if groups is None and not known_group(index.paths[0]):
            warnings.append(
                "it is split by tile. If one patient has several tiles, that inflates the score. "
                "Name the patients with --group-regex, or in a manifest."
            )
    leave_out_copies("train", of="test")
    if validation_share and "val" not in splits:
        tested = np.flatnonzero(splits == "test")
        alike = [parts.validation for parts in earlier if np.array_equal(parts.test, tested)]
        is_drawn = draw("val", validation_share, alike)
        if not is_drawn and groups is None:
            raise InputError(
                "it has too few images for a validation part. Give 3 or more of each class."
            )
    leave_out_copies("val", of="train")
    _require_training_items(index, classes, labels, splits, 1, unit)
    train, validation, test = (np.flatnonzero(splits == name) for name in ("train", "val", "test"))
    if validation_share and not len(validation):
        warnings.append(
            "no group is left for validation, so heads are tuned on their training part."
        )
    return Partition(classes, labels, train, validation, test, warnings, seed)


def repeated_splits(
    index: Index, settings: SplitSettings, seed: int, *, validate: bool = True
) -> list[Partition]:
    """Draw a split for each repeat.

    What the dataset fixes, such as an official test set, is in all.

    Each has the rows `train`, `validation` and `test`, every item's class number in `labels`, and a
    `seed` for its head. Without `validate`, or with too few groups, `validation` is empty. `tuning`
    is then `train`, and otherwise `validation`. With the setting `unseen_sites`, there is a split
    for each site instead, which tests on that site alone. Otherwise, if the dataset has folds of
    its own, there is one for each of those.

    >>> settings = histopick.plugins.SplitSettings(repeats=2)
    >>> [len(parts.test) for parts in histopick.plugins.repeated_splits(index, settings, seed=0)]
    [4, 4]
    """
    indexes = _fixed_splits(index, settings, validate) or [index] * (settings.repeats or 1)
    shares = settings.test_share, settings.validation_share if validate else None
    splits: list[Partition] = []
    for number, each in enumerate(indexes):
        splits.append(
            partition(each, (seed + number * SEED_STRIDE) % 2**32, *shares, earlier=splits)
        )
    tested = {label for parts in splits for label in parts.labels[parts.test]}
    if untested := [name for label, name in enumerate(splits[0].classes) if label not in tested]:
        splits[0].warnings.append(f"its test splits have no {truncated_list(untested)}.")
    return splits


def warnings_of(splits: list[Partition]) -> list[str]:
    return list(dict.fromkeys(warning for parts in splits for warning in parts.warnings))


def slide_splits(index: Index, settings: SlideSettings, seed: int) -> list[Partition]:
    """Draw the splits of a set of slides, in each of which every class is tested."""
    shares = settings.test_share, settings.validation_share
    if fixed := _fixed_splits(index, settings, validate=True):
        return [partition(each, seed + n, *shares, "slide") for n, each in enumerate(fixed)]
    splits: list[Partition] = []
    for n in range(settings.splits):
        earlier = splits if len({*(index.groups or ())}) < MANY_GROUPS else []
        parts = partition(index, seed * 100 + n, *shares, "slide", earlier)
        splits.append(replace(parts, seed=seed + n))
    for number, parts in enumerate(splits, start=1):
        if untested := set(parts.classes) - {parts.classes[c] for c in parts.labels[parts.test]}:
            raise InputError(
                f"its split {number} would test no {truncated_list(sorted(untested))} slide. "
                "Give that class more patients."
            )
    return splits


def _fixed_splits(index: Index, settings: SplitSettings, validate: bool) -> list[Index]:
    """Return the index as each of its sites, or else of its own folds, splits it."""
    if settings.unseen_sites:
        return _by_site(index)
    folds = None if validate else [own.replace("v", "t") for own in index.folds or ()]
    return folds_of(index.model_copy(update={"folds": folds or index.folds}))


def _by_site(index: Index) -> list[Index]:
    """Make each site the test split in turn or, of very many sites, each share of them."""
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
    """Draw a mask with `share` of each class, that leaves at least one item of each."""
    drawn = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        members = random.permutation(np.flatnonzero(labels == label))
        drawn[members[: min(len(members) - 1, max(1, round(share * len(members))))]] = True
    return drawn


def _next_fold(
    labels: Array, groups: Array, share: float, random: np.random.Generator, turns: Array
) -> Array:
    """Give a mask of the whole groups whose turn it is, which leaves some of each class.

    `turns` has the masks of the earlier folds. No group comes twice before all have come once.
    The fold is the first of the most even dealing of the groups that are still due.
    """
    _, firsts, groups = np.unique(groups, return_index=True, return_inverse=True)
    counts = np.zeros((len(firsts), labels.max() + 1))
    np.add.at(counts, (groups, labels), 1)
    counts, earlier = counts[:, counts.any(axis=0)], turns[:, firsts]
    shares, holders = counts / counts.sum(axis=0), (counts > 0).sum(axis=0)
    spare = np.flatnonzero(~(counts[:, holders == 1] > 0).any(axis=1))
    if not len(spare):
        return np.zeros(len(labels), bool)
    folds = min(len(spare), max(2, round(1 / share)))
    if (counts > 0).sum(axis=1).max() == 1:  # each fold needs a patient of every class
        folds = min(folds, holders[holders > 1].min())
    times = earlier.sum(axis=0)[spare]
    due = spare[times == times.min()]
    folds_left = min(len(due), folds - len(turns) % folds)
    best, best_cost = due[:1], np.inf
    for _ in range(GROUP_DRAWS):
        order = random.permutation(due)
        order = order[np.argsort(counts[order].argmax(axis=1), kind="stable")]
        dealt = [order[first::folds_left] for first in random.permutation(folds_left)]
        taken = np.array([shares[fold].sum(axis=0) for fold in dealt])
        is_a_repeat = (earlier == np.isin(np.arange(len(firsts)), dealt[0])).all(axis=1)
        cost = np.abs(taken - 1 / folds).mean() + is_a_repeat.sum() + (taken > 1 - 1e-9).sum()
        if cost < best_cost and taken[0].max() < 1 - 1e-9:
            best, best_cost = dealt[0], cost
    return np.isin(groups, best)


def _by_group(
    labels: Array, groups: Array, share: float, random: np.random.Generator, tested: Array
) -> Array:
    """Draw a mask of whole groups that is near `share` of each class, and leaves some of each.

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
