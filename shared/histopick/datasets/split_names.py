"""The splits that the names of folders and files state."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from histopick._utils.files import subfolders
from histopick._utils.text import listed, truncated_list
from histopick.errors import InputError
from histopick.schemas.datasets import Split

SPLIT_SPELLINGS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
CRC_TRAIN = re.compile(r"nct[-_]crc[-_]he[-_]100k", re.I)
CRC_TWIN = re.compile(rf"{CRC_TRAIN.pattern}[-_]nonorm", re.I)  # the same, not colour-normalised
CRC_TEST = re.compile(r"crc[-_]val[-_]he[-_]7k", re.I)
FOLD = re.compile(r"fold[ _-]?(\d+)", re.I)


def split_in(name: str) -> Split | None:
    name = CRC_TEST.sub(" test ", CRC_TRAIN.sub(" train ", name)).lower()
    name = re.sub(r"train[ _-]?val(id(ation)?)?", "train", name)
    said = {SPLIT_SPELLINGS[word] for word in re.findall("[a-z]+", name) if word in SPLIT_SPELLINGS}
    return said.pop() if len(said) == 1 else None


def split_folders(parent: Path, notes: list[str]) -> dict[Path, Split]:
    """Find folders like `train` and `test_set`; or folds, of which the last is the test split."""
    names = [folder.name for folder in subfolders(parent)]
    folds = sorted((int(match[1]), name) for name in names if (match := FOLD.fullmatch(name)))
    if not (found := _splits_among(parent, names, notes)) and len(folds) > 1:
        found = {name: "test" if name == folds[-1][1] else "train" for _, name in folds}
        notes.append(f"{parent}: {folds[-1][1]} is the test split, and the other folds train.")
    alike = defaultdict(list)
    for name, split in found.items() if len(folds) < 2 else ():
        alike[split].append(name)
    notes += [f"{parent}: {listed(n)} are all its {s} split." for s, n in alike.items() if n[1:]]
    _note_strays(parent, names, found, notes)
    return {parent / name: split for name, split in found.items()}


def split_files(root: Path, names: list[str], notes: list[str]) -> dict[str, Split | None]:
    """Return the files to read, such as `data/train-00000.parquet`, each with its split."""
    if len({*map(split_in, names)} - {None}) < 2:
        if len({*map(split_in, names)}) == 2:
            unnamed = truncated_list((name for name in names if not split_in(name)), 3)
            notes.append(
                f"{root}: {unnamed} names no split, so all its files are pooled and split anew. "
                "To keep them apart, put train and test in their names."
            )
        return dict.fromkeys(_without_twin(root, names, notes))
    _note_strays(root, names, found := _splits_among(root, names, notes), notes)
    return dict(found)


def _splits_among(parent: Path, names: list[str], notes: list[str]) -> dict[str, Split]:
    found = {n: split for n in _without_twin(parent, names, notes) if (split := split_in(n))}
    if "train" not in found.values() and len(set(found.values())) > 1:
        raise InputError(f"{parent} has {truncated_list(found)}, but nothing to train on.")
    return found if "train" in found.values() else {}


def _without_twin(parent: Path, names: list[str], notes: list[str]) -> list[str]:
    kept = [name for name in names if not CRC_TWIN.search(name)]
    if len(kept) == len(names) or not any(map(CRC_TRAIN.search, kept)):
        return names
    notes.append(
        f"{parent}: the NONORM twin of NCT-CRC-HE-100K is not used, since it shows the same "
        "tissue. To use it instead, give it alone."
    )
    return kept


def _note_strays(
    parent: Path, names: Iterable[str], found: dict[str, Split], notes: list[str]
) -> None:
    if found and (strays := [n for n in names if n not in found and not CRC_TWIN.search(n)]):
        notes.append(f"{parent}: {truncated_list(strays)} is no split, and is not used.")
