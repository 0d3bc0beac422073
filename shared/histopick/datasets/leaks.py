"""Keep what is tested apart from what is trained on: patients, slides and copies of an image."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from histopick._utils.arrays import Array
from histopick._utils.text import counted, truncated_list
from histopick.datasets import public
from histopick.datasets.groups import (
    SLIDE_KEYS,
    groups_in_names,
    known_group,
    patient_column,
    public_id,
)
from histopick.errors import InputError
from histopick.schemas.datasets import FOLD_LETTERS, ColumnRole, Index, Split
from histopick.tables.names import key

LEAST_SHARE = 0.2  # of a part's items, that must remain once the shared ones are left out
_OFFICIAL = re.compile(
    "|".join(d.paths for d in public.DATASETS.values() if d.keeps_its_split), re.I
)


@dataclass(frozen=True)
class Separated:
    index: Index
    notes: list[str]


def separated(
    index: Index,
    name: str,
    columns: dict[str, ColumnRole],
    fingerprints: Sequence[str] | None = None,
    *,
    no_groups: bool = False,
) -> Separated:
    """Give the index all that a split without leaks needs, and say what was found.

    `fingerprints` are of the items' pixels. With `no_groups`, their names are not looked at.
    """
    if is_official(index):
        return Separated(index, [])
    index, notes = index.model_copy(), list[str]()
    _prefer_patients(index, columns, notes, no_groups)
    has_patients = patient_column(column for column, role in columns.items() if role == "group")
    if not (no_groups or has_patients):
        _group_by_names(index, notes)
    if fingerprints and len({*fingerprints}) < len(fingerprints):
        firsts: dict[str, int] = {}
        index.copies = [firsts.setdefault(each, n) for n, each in enumerate(fingerprints)]
        notes.append(
            f"{counted(len(fingerprints) - len(firsts), 'image')} repeat another one. No image is "
            "both trained and tested on."
        )
    if index.splits:
        _mend_own_split(index, name, notes)
    elif index.folds:
        _mend_own_folds(index, name, notes)
    return Separated(index, [f"{name}: {note}" for note in notes])


def fingerprint_of(pixels: Array) -> str:
    return hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()[:16]


def is_official(index: Index) -> bool:
    is_beside_crcs_test_set = any(path.upper().startswith("../CRC-VAL") for path in index.paths)
    return bool(index.splits) and (
        is_beside_crcs_test_set or all(map(_OFFICIAL.search, index.paths))
    )


def joined(groups: Sequence[str], links: Iterable[str | None]) -> list[str]:
    """Merge the groups that have a link, such as a patient, in common."""
    leaders: dict[str, str] = {}
    linked: dict[str, str] = {}

    def leader(group: str) -> str:
        while group in leaders:
            group = leaders[group]
        return group

    for group, link in dict.fromkeys(zip(groups, links, strict=True)):
        pair = sorted({leader(group), leader(linked.setdefault(link, group) if link else group)})
        leaders |= dict.fromkeys(pair[1:], pair[0])
    return [leader(group) for group in groups]


def identities(index: Index, fingerprints: Sequence[str] | None) -> list[set[str]]:
    """List what each item would have in common with one of its patient in another dataset."""
    blank = [""] * len(index.paths)
    slides = next((cells for c, cells in index.attributes.items() if key(c) in SLIDE_KEYS), blank)
    every = []
    for path, group, slide, pixels in zip(
        index.paths, index.groups or blank, slides, fingerprints or blank, strict=True
    ):
        slide = "" if re.fullmatch(r"\d{1,3}", slide) else slide  # which any cohort may have
        names = group.casefold(), slide.casefold(), *map(public_id, (group, slide, path)), pixels
        every.append({*filter(None, names)})
    return every


def leaving_out(index: Index, shared: Sequence[bool], part: Sequence[bool]) -> Index | None:
    """Leave out the `shared` items, or give None if too little of that part would remain."""
    left_out = [a or b for a, b in zip(shared, index.left_out or shared, strict=True)]
    labels = index.labels or [""] * len(part)
    before = Counter(label for label, is_in in zip(labels, part, strict=True) if is_in)
    after = Counter(label for n, label in enumerate(labels) if part[n] and not left_out[n])
    if len(after) < len(before) or after.total() < LEAST_SHARE * before.total():
        return None
    return index.model_copy(update={"left_out": left_out})


def named(index: Index, items: Collection[int]) -> str:
    """Name the groups of some items or, lacking those, the items."""
    return truncated_list(sorted({(index.groups or index.paths)[item] for item in items}), 10)


def _prefer_patients(
    index: Index, columns: dict[str, ColumnRole], notes: list[str], no_groups: bool
) -> None:
    """Group by patient, since a column named `group` may be a treatment arm or a kind of tissue."""
    own = next((column for column, role in columns.items() if role == "group"), "")
    if key(own) != "group" or not index.groups:
        return
    # A column of two values may say who is a case, and who a control.
    units = {c: cells for c, cells in index.attributes.items() if all(cells) and len({*cells}) > 2}
    patient = patient_column(units)
    column = patient or next((column for column in units if key(column) in SLIDE_KEYS), None)
    found = units.get(column or "") or (
        None if no_groups else groups_in_names(index.paths, index.labels)
    )
    if found and (patient or joined(index.groups, found) != index.groups):
        index.groups = [group.casefold() for group in found]
        by = f"`{column}`" if column else "the slides in its names"
        notes.append(f"it is split by {by}, and not by `{own}`.")


def _group_by_names(index: Index, notes: list[str]) -> None:
    opt_out = "If its images really are independent, pass --no-groups."
    if index.groups:
        pairs = zip(index.paths, index.groups, strict=True)
        groups = joined(index.groups, [known_group(group) or known_group(p) for p, group in pairs])
        if groups != index.groups:
            notes.append(
                f"the names show that its {len({*index.groups}):,} groups are of "
                f"{counted(len({*groups}), 'patient')}, each of whom stays in one split."
            )
        index.groups = groups
    elif splits := _split_of_bach(index):
        index.splits = splits
        notes.append("it is BACH, and is split by patient, as eva splits it.")
    elif found := groups_in_names(index.paths, index.labels):
        index.groups = found
        notes.append(
            f"its names give {len({*found}):,} patients or slides, such as {min(found)}, and each "
            f"stays in one split. {opt_out}"
        )


def _split_of_bach(index: Index) -> list[Split] | None:
    """Return a published split that keeps BACH's patients apart, which its names do not give."""
    found = [*filter(None, map(public.of_bach, index.paths))]
    if index.splits or len(found) < len(index.paths):
        return None
    trained, splits = {f.label for f in found if f.split == "train"}, [f.split for f in found]
    return splits if "test" in splits and trained == {f.label for f in found} else None


def _mend_own_folds(index: Index, name: str, notes: list[str]) -> None:
    mended, folds = [], folds_of(index)
    for number, fold in enumerate(folds, start=1):
        if not {"train", "test"} <= {*(fold.splits or ())}:
            raise InputError(f"{name}: its fold {number} needs both train and test rows.")
        _mend_own_split(fold, f"{name}, fold {number}", found := list[str]())
        notes += (f"in fold {number}, {note}" for note in found)
        parts = zip(fold.splits or (), fold.left_out or repeat(False), strict=False)
        mended.append([FOLD_LETTERS["unused" if is_out else part] for part, is_out in parts])
    index.folds = [*map("".join, zip(*mended, strict=True))]
    notes.append(f"it is tested on its own {counted(len(folds), 'fold')}, in place of repeats.")


def folds_of(index: Index) -> list[Index]:
    """Return the index as each of its own folds splits it."""
    parts = {letter: part for part, letter in FOLD_LETTERS.items()}
    return [
        index.model_copy(update={"splits": [parts[letter] for letter in letters], "folds": None})
        for letters in zip(*index.folds or (), strict=True)
    ]


def _mend_own_split(index: Index, name: str, notes: list[str]) -> None:
    """Remove the leaks of a user's own split.

    The test part stays whole. Validation gives way to training, since it can be drawn anew.
    """
    splits = list(index.splits or ())
    tested = "test" if "test" in splits else "val"

    def shared_with(part: str) -> list[bool]:
        found = [False] * len(splits)
        for units in filter(None, [index.groups, index.copies]):
            pairs = list(zip(units, splits, strict=True))
            there = {unit for unit, split in pairs if split == part}
            found = [
                f or (s not in (part, "unused") and u in there)
                for f, (u, s) in zip(found, pairs, strict=True)
            ]
        return found

    if tested == "test" and "val" in splits:
        moved = [
            n for n, shared in enumerate(shared_with("train")) if shared and splits[n] == "val"
        ]
        for item in moved:
            splits[item] = "train"
        if moved:
            index.splits = splits
            notes.append(
                f"{counted(len(moved), 'validation item')} share a patient or an image with the "
                "training split, and have joined it."
            )
    shared = shared_with(tested)
    if not (items := [number for number, is_shared in enumerate(shared) if is_shared]):
        return
    if (rest := leaving_out(index, shared, [split == "train" for split in splits])) is None:
        raise InputError(
            f"{name}: too little is left to train on, once the {counted(len(items), 'item')} that "
            f"share a patient, a slide or an image with its {tested} split are left out: "
            f"{named(index, items)}. Give it a split that keeps those apart, or give it none. If "
            "its groups come from names that only look alike, pass --no-groups."
        )
    index.left_out = rest.left_out
    notes.append(
        f"{counted(len(items), 'item')} share a patient, a slide or an image with its {tested} "
        f"split, and are left out of training: {named(index, items)}."
    )
