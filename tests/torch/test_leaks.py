"""Nothing that is tested is trained on."""

import shutil
from itertools import combinations

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from histopick import InputError
from histopick.datasets.layouts import read_dataset
from histopick.datasets.leaks import separated
from histopick.datasets.splits import repeated_splits
from histopick.schemas.datasets import Index
from histopick.schemas.settings import SplitSettings
from tools.fixtures.miniatures import write_tile
from tools.fixtures.tasks import packed

FIVE = SplitSettings(repeats=5)


def parts_of(split):
    return split.train, split.validation, split.test


def assert_apart(index, units):
    for split in repeated_splits(index, FIVE, 0):
        for first, second in combinations(parts_of(split), 2):
            assert not {*np.array(units)[first]} & {*np.array(units)[second]}


def table(folder, header, rows):
    """Each row gets a tile of its own, and then its class."""
    lines = [f"path,label,{header}"]
    for number, row in enumerate(rows):
        write_tile(folder / f"{number}.png", seed=number)
        lines.append(f"{number}.png,{'ab'[number % 2]},{row}")
    (folder / "table.csv").write_text("\n".join(lines))
    return folder / "table.csv"


@given(st.integers(2, 12), st.integers(2, 4), st.booleans(), st.integers(0, 99))
@settings(max_examples=40)
def test_few_groups_are_tested_in_turn_and_never_lie_in_two_parts(count, classes, pure, seed):
    groups = np.random.default_rng(seed).integers(count, size=40 * count)
    labels = groups % classes if pure else np.arange(len(groups)) % classes
    assume(not pure or count >= 2 * classes)
    index = Index(paths=[""] * len(groups), labels=[*map(str, labels)], groups=[*map(str, groups)])
    assert_apart(index, groups)
    splits = repeated_splits(index, FIVE, seed)
    assert np.ptp(np.sum([np.isin(range(count), groups[s.test]) for s in splits], axis=0)) <= 1
    assert {group for split in splits for group in groups[split.test]} == {*range(count)}
    assert all({*labels[split.train]} == {*labels} for split in splits)


@pytest.mark.parametrize(
    "patient", ["patient_id", "Patient ID", "bcr_patient_barcode", "donor_id", "case"]
)
def test_a_patient_beats_a_column_named_group(tmp_path, patient):
    rows = [f"{'treated' if n % 3 else 'control'},P{n // 4}" for n in range(32)]
    index = packed(table(tmp_path, f"group,{patient}", rows), tmp_path).index
    assert {*index.groups} == {f"p{n}" for n in range(8)}


def test_slides_beat_a_group_that_cuts_through_them(tmp_path):
    rows = [f"{'edge' if n % 3 else 'core'},S{n // 4}" for n in range(32)]
    assert len({*packed(table(tmp_path, "group,slide", rows), tmp_path).index.groups}) == 8


def test_the_slides_in_the_names_beat_a_group_that_cuts_through_them():
    paths = [f"S21-810{n // 4}_{256 * n}_512.png" for n in range(32)]
    index = Index(paths=paths, labels=["a", "b"] * 16, groups=[f"arm{n % 3}" for n in range(32)])
    assert len({*separated(index, "arms", {"group": "group"}).index.groups}) == 8


def test_slides_and_a_regex_never_part_a_patient(tmp_path):
    rows = [f"TCGA-AB-000{n // 8}-01Z-00-DX{n // 4 % 2}" for n in range(32)]
    assert len({*packed(table(tmp_path, "slide", rows), tmp_path).index.groups}) == 4
    by_table = read_dataset(table(tmp_path, "patient", [n // 8 for n in range(32)])).sample(None)
    assert len({*by_table.grouped_by(r"\d+").separated.index.groups}) == 4


def test_a_patient_in_both_parts_of_an_own_split_is_only_tested(tmp_path):
    rows = [f"{'test' if n < 10 else 'val' if n % 8 == 7 else 'train'},{n // 4}" for n in range(40)]
    index = packed(table(tmp_path, "split,patient", rows), tmp_path).index
    assert_apart(index, index.groups)
    for split in repeated_splits(index, FIVE, 0):
        assert {index.paths[n] for n in split.test} == {f"{n}.png" for n in range(10)}
        assert sum(map(len, parts_of(split))) == 38


def test_a_split_that_leaves_too_little_is_refused_by_name(tmp_path):
    rows = [f"{'test' if n % 8 < 2 else 'train'},P{n // 8}" for n in range(32)]
    with pytest.raises(InputError, match=r"too little is left.*p0, p1, p2, p3"):
        packed(table(tmp_path, "split,patient", rows), tmp_path)


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        ("x", lambda n: n),
        ("patient", lambda n: n // 4),
        ("split", lambda n: ["train", "test"][n > 29]),
    ],
)
def test_copies_of_an_image_stay_on_one_side(tmp_path, header, cell):
    file = table(tmp_path, header, map(cell, range(40)))
    for number in range(8):
        shutil.copy(tmp_path / f"{number}.png", tmp_path / f"{number + 30}.png")
    index = packed(file, tmp_path).index
    numbers = [int(path.removesuffix(".png")) for path in index.paths]
    assert_apart(index, [n - 30 if 30 <= n < 38 else n for n in numbers])


def test_an_official_split_stays_as_published():
    paths = [f"{top}/ADI/ADI-{n}.tif" for top in ("NCT-CRC-HE-100K", "CRC-VAL-HE-7K") for n in "AB"]
    index = Index(paths=paths, labels=["ADI"] * 4, splits=["train"] * 2 + ["test"] * 2)
    assert separated(index, "crc", {}, ["a", "b", "a", "b"]).index == index


def test_bach_is_split_by_patient_as_eva_splits_it():
    prefixes = {"Benign": "b", "InSitu": "is", "Invasive": "iv", "Normal": "n"}
    paths = [f"Photos/{c}/{p}{n:03}.tif" for c, p in prefixes.items() for n in range(1, 101)]
    index = Index(paths=paths, labels=[path.split("/")[1] for path in paths])
    splits = separated(index, "bach", {}).index.splits
    assert (splits.count("train"), splits.count("test")) == (268, 132)
    assert splits[40:42] + splits[58:61] == ["train", "test", "test", "train", "test"]
