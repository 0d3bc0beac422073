from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import v2

from histopick import InputError
from histopick._utils.files import Memo
from histopick._utils.reporting import Reporter
from histopick.datasets import packing
from histopick.datasets.layouts import read_dataset
from histopick.datasets.packed import PackedDataset
from histopick.datasets.packing import Packer
from histopick.datasets.splits import partition, repeated_splits
from histopick.schemas.datasets import Index
from histopick.schemas.settings import SplitSettings
from tools.fixtures.miniatures import write_class_folders, write_tile
from tools.fixtures.tasks import FolderUploads, read_tile


def items(path):
    return sorted(read_dataset(path).sample(None).items)


def test_class_folders_as_archives_leave_them(tmp_path):
    top = write_class_folders(tmp_path / "set" / "set", {"Tumör cells": 2, "fat": 1}, suffix=".TIF")
    write_tile(tmp_path / "elsewhere" / "a.tif_Row_1.tif")
    (top / "linked").symlink_to(tmp_path / "elsewhere")
    (top / "fat" / "loop").symlink_to(top / "fat")
    for clutter in [
        "__MACOSX/fat/._a.png",
        "fat/._b.png",
        "fat/Thumbs.db",
        ".ipynb_checkpoints/c.png",
    ]:
        (top / clutter).parent.mkdir(parents=True, exist_ok=True)
        (top / clutter).write_text("not an image")
    assert [(item.path, item.label) for item in items(tmp_path / "set")] == [
        ("set/Tumör cells/patient0_0.TIF", "Tumör cells"),
        ("set/Tumör cells/patient1_1.TIF", "Tumör cells"),
        ("set/fat/patient0_0.TIF", "fat"),
        ("set/linked/a.tif_Row_1.tif", "linked"),
    ]


@pytest.mark.parametrize(
    ("train", "test", "given"),
    [
        ("Train", "TEST", "."),
        ("train_set", "crc test", "."),
        ("NCT-CRC-HE-100K-NONORM", "CRC-VAL-HE-7K", "."),
        ("NCT-CRC-HE-100K", "CRC-VAL-HE-7K", "."),
        ("NCT-CRC-HE-100K", "CRC-VAL-HE-7K", "NCT-CRC-HE-100K"),
    ],
)
def test_split_folders(tmp_path, train, test, given):
    write_class_folders(tmp_path / train, {"ADI": 2, "TUM": 2})
    write_class_folders(tmp_path / test, {"adi": 1, "tum": 1})
    assert Counter((item.split, item.label) for item in items(tmp_path / given)) == {
        ("train", "ADI"): 2,
        ("train", "TUM"): 2,
        ("test", "ADI"): 1,
        ("test", "TUM"): 1,
    }


def test_mhist(tmp_path):
    for name in "ab":
        write_tile(tmp_path / "mhist" / "images" / f"MHIST_{name}.png")
    (tmp_path / "mhist" / "annotations.csv").write_text(
        "Image Name,Majority Vote Label,Number of Annotators who Selected SSA (Out of 7),"
        "Partition\n"
        "MHIST_a.png,SSA,6,train\nMHIST_b.png,HP,0,test\n"
    )
    for folder in (tmp_path, tmp_path / "mhist"):
        assert [item[:3] for item in items(folder)] == [
            ("images/MHIST_a.png", "SSA", "train"),
            ("images/MHIST_b.png", "HP", "test"),
        ]
        assert read_dataset(folder).mpp == 2


def test_a_manifest_as_a_spreadsheet_saves_it(tmp_path):
    write_tile(tmp_path / "t" / "é.png")
    other = write_tile(tmp_path / "other.png")
    text = "My tiles\r\n\r\nPath;Label;Split;Patient\r\n"
    text += f"t\\é.png;Tumour;Training;P1\r\n;;;\r\n{other};tumour ;val;p1\r\n"
    (tmp_path / "tiles.csv").write_bytes(text.encode("cp1252"))
    assert [item[:4] for item in items(tmp_path / "tiles.csv")] == [
        (str(other), "Tumour", "val", "p1"),
        ("t/é.png", "Tumour", "train", "p1"),
    ]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("b.png,x,train", "line 2: there is no file b.png"),
        ("a.png,,train", "line 2 has no label"),
        ("a.png,NA,train", "line 2 has no label, only 'NA'"),
        ("a.png,x,trian", "line 2: the split 'trian'"),
        ("a.png,x,train\n./a.png,x,test", "line 3: a.png is listed above"),
        ("", "holds no images"),
    ],
)
def test_bad_manifests(tmp_path, rows, message):
    write_tile(tmp_path / "a.png")
    (tmp_path / "manifest.csv").write_text(f"path,label,split\n{rows}\n")
    with pytest.raises(InputError, match=message):
        items(tmp_path)


def test_groups_from_names(tmp_path):
    sample = read_dataset(write_class_folders(tmp_path)).sample(None)
    assert {item.group for item in sample.grouped_by(r"patient(\d)").items} == set("01234")
    assert sample.grouped_by("slide") is None
    with pytest.raises(InputError, match=r"does not match .*patient4"):
        sample.grouped_by("patient[0-3]")


@pytest.mark.parametrize("size", [(150, 150), (224, 224), (300, 450), (448, 224)])
def test_tiles_are_resized_and_cropped_as_torchvision_does(tmp_path, size):
    path = write_tile(tmp_path / "a.png", size=size)
    transform = v2.Compose([v2.Resize(224, v2.InterpolationMode.BICUBIC), v2.CenterCrop(224)])
    np.testing.assert_allclose(
        read_tile(path), np.asarray(transform(Image.open(path)), int), atol=1
    )


@pytest.mark.parametrize(
    ("image", "colour"),
    [
        (Image.new("L", (9, 9), 100), (100, 100, 100)),
        (Image.new("I;16", (9, 9), 100 * 257), (100, 100, 100)),
        (Image.new("RGBA", (9, 9), (1, 2, 3, 255)), (1, 2, 3)),
        (Image.new("RGBA", (9, 9), (1, 2, 3, 0)), (255, 255, 255)),
        (Image.new("RGB", (9, 9), (1, 2, 3)).quantize(), (1, 2, 3)),
    ],
)
def test_pixel_formats(tmp_path, image, colour):
    image.save(tmp_path / "a.png")
    assert (read_tile(tmp_path / "a.png") == colour).all()


def test_an_image_past_the_limit_is_refused(tmp_path, set_limit):
    set_limit("max_image_pixels", 100)
    with pytest.raises(InputError, match=r"a\.png is over the limit of 100 pixels"):
        read_tile(write_tile(tmp_path / "a.png"))


def test_packing(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "SHARD_TILES", 10)
    folder, uploads = write_class_folders(tmp_path / "tiles"), FolderUploads(tmp_path)
    (folder / "fat" / "patient3_3.png").write_bytes(b"\x89PNG")

    def pack(most=None, skip_corrupt=True):
        packer = Packer(uploads, Memo(tmp_path / "memo"), Reporter(), skip_corrupt)
        return packer.pack(read_dataset(folder).sample(most))

    with pytest.raises(InputError, match=r"patient3_3.png is not a readable image.*--skip-corrupt"):
        pack(skip_corrupt=False)
    manifest = pack()
    assert manifest.classes == {"fat": 14, "stroma": 15, "tumour": 15}
    dataset = PackedDataset("tiles", manifest, tmp_path.joinpath)
    tiles = np.concatenate([dataset.tiles(shard) for shard in manifest.shards])
    np.testing.assert_array_equal(tiles, [read_tile(folder / path) for path in dataset.index.paths])
    assert dataset.index.labels == [path.split("/")[0] for path in dataset.index.paths]

    uploads.puts = 0
    sample = pack(most=20)
    assert (sample.shards, sample.unpacked, uploads.puts) == (
        manifest.shards[:2],
        25,
        2,
    )  # its index and fingerprints
    write_tile(folder / dataset.index.paths[0], seed=99)
    assert [a == b for a, b in zip(pack(most=20).shards, sample.shards, strict=True)] == [
        False,
        True,
    ]


def index(labels, **columns):
    return Index(paths=[f"{i}.png" for i in range(len(labels))], labels=list(labels), **columns)


@given(st.lists(st.integers(3, 60), min_size=2, max_size=5), st.integers(0, 99))
def test_drawn_splits_are_disjoint_and_stratified(counts, seed):
    parts = partition(
        index([str(c) for c, n in enumerate(counts) for _ in range(n)]), seed, 0.2, 0.2
    )
    assert sorted([*parts.train, *parts.validation, *parts.test]) == list(range(sum(counts)))
    assert np.bincount(parts.labels[parts.test]).tolist() == [round(0.2 * n) for n in counts]
    assert (
        len({*parts.labels[parts.train]}) == len({*parts.labels[parts.validation]}) == len(counts)
    )


@given(st.integers(0, 99))
def test_grouped_splits_keep_groups_whole_and_train_on_every_class(seed):
    random = np.random.default_rng(seed)
    groups = np.array([*random.integers(10, size=300), *[0] * 20]).astype(str)
    labels = [*random.choice(["a", "b"], 300), *["only in group 0"] * 20]
    [parts] = repeated_splits(index(labels, groups=groups.tolist()), SplitSettings(), seed)
    sides = [set(groups[part]) for part in (parts.train, parts.validation, parts.test)]
    assert sum(map(len, sides)) == 10
    assert "0" in sides[0]
    assert 0.05 < len(parts.test) / 320 < 0.3
    assert parts.warnings == ["its test splits have no only in group 0."]


def test_given_splits_are_kept_and_validation_comes_out_of_training():
    parts = partition(index("ab" * 10, splits=["train"] * 14 + ["test"] * 6), 0, 0.2, 0.2)
    assert parts.test.tolist() == list(range(14, 20))
    assert sorted([*parts.train, *parts.validation]) == list(range(14))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (index("aaaaab"), r"the class 'b' has only one tile .*5\.png"),
        (index("aaaa"), "fewer than two classes"),
        (index("aabb"), "too few images for a validation part"),
        (index("aaabbb", groups=list("111222")), "no patient or slide can be set aside"),
        (index("aaab", splits=["train"] * 3 + ["test"]), "'b' has no training tile"),
    ],
)
def test_data_that_cannot_be_split(data, message):
    with pytest.raises(InputError, match=message):
        partition(data, 0, 0.2, 0.2)


def test_splits_without_a_training_folder_are_not_classes(tmp_path):
    for split in ("val", "test"):
        write_class_folders(tmp_path / split, {"a": 1, "b": 1})
    with pytest.raises(InputError, match="nothing to train on"):
        items(tmp_path)


def test_a_manifest_of_paths_alone_chooses_the_rank_tiles(tmp_path):
    write_class_folders(tmp_path)
    (tmp_path / "manifest.csv").write_text("path\nfat/patient0_0.png\n")
    assert [item.path for item in read_dataset(tmp_path, labelled=False).items] == [
        "fat/patient0_0.png"
    ]


def test_whole_numbers_in_a_manifest_have_one_spelling(tmp_path):
    write_tile(tmp_path / "a.png")
    (tmp_path / "manifest.csv").write_text("path,label,subject_id\na.png,1.0,7.0\n")
    assert items(tmp_path)[0][:4] == ("a.png", "1", None, "7")
