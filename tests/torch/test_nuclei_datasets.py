import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from histopick import InputError
from histopick.datasets.decoding import Decoder
from histopick.datasets.images import as_bag
from histopick.datasets.layouts import read_dataset
from histopick.datasets.masks import read_labels, read_outlines
from histopick.scores import aji
from tools.fixtures import miniatures
from tools.fixtures.miniatures import nuclei_image, save_image, write_aperio


def decoded(path):
    sample = read_dataset(path).sample(None)
    return dict(zip(sample.items, Decoder(sample, False)(sample.items), strict=True))


@pytest.mark.parametrize(
    ("nesting", "first"),
    [
        ("Fold {n}/{what}/fold{n}", 1),
        ("Fold{n}/{what}/fold{n}", 1),
        ("fold{n}", 0),
        ("fold_{n}/Fold {n}/{what}", 1),
    ],
)
def test_pannuke_in_every_spelling(tmp_path, nesting, first):
    tiles = decoded(miniatures.write_pannuke(tmp_path, nesting, first))
    assert Counter(item.split for item in tiles) == {"train": 4, "test": 2}
    (tile,) = (tile for item, tile in tiles.items() if (item.split, item.row) == ("test", 1))
    image, labels, _ = nuclei_image([first + 2, 1], (256, 256), 30)
    np.testing.assert_array_equal(tile.images[0], image)
    assert aji(labels, tile.labels[0]) == 1


def test_pannukes_channels_may_overlap_and_share_ids(tmp_path):
    masks = np.load(
        file := miniatures.write_pannuke(tmp_path, "fold{n}", tiles=1) / "fold3/masks.npy"
    )
    masks[...] = 0
    masks[0, 0, :3, 1] = masks[0, 0, 2:5, 4] = 3517
    np.save(file, masks)
    (tile,) = (tile for item, tile in decoded(tmp_path).items() if item.split == "test")
    assert tile.labels[0, 0, :6].tolist() == [1, 1, 1, 2, 2, 0]


def test_a_damaged_pannuke_is_refused_by_name(tmp_path):
    miniatures.write_pannuke(tmp_path, "Fold {n}", tiles=1)
    file = tmp_path / "Fold 3/masks.npy"
    file.write_bytes(file.read_bytes()[:9000])
    with pytest.raises(InputError, match=r"Fold 3/masks\.npy is not a whole numpy array"):
        read_dataset(tmp_path)
    np.save(file, np.array([{}], dtype=object))
    with pytest.raises(InputError, match="not a whole numpy array of numbers"):
        read_dataset(tmp_path)
    file.unlink()
    with pytest.raises(InputError, match=r"Fold 3 has no masks\.npy"):
        read_dataset(tmp_path)
    shutil.rmtree(tmp_path / "Fold 2")
    with pytest.raises(InputError, match="lacks PanNuke's fold 2"):
        read_dataset(tmp_path)


def test_the_real_monuseg(real_data):
    images = decoded(real_data / "MoNuSeg")
    assert Counter(item.split for item in images) == {"train": 6, "test": 5}
    outlines = [read_outlines(real_data / "MoNuSeg" / item.mask) for item in images]
    assert sum(map(len, outlines)) == 4005
    assert sum(len(np.unique(image.labels)) - 1 for image in images.values()) > 3990
    for image in images.values():  # nuclei are dark, which they would not be with x and y swapped
        assert image.images[image.labels > 0].mean() < image.images[image.labels == 0].mean() - 20


def square(left, top, side):
    return [(left, top), (left + side, top), (left + side, top + side), (left, top + side)]


def test_outlines_that_overlap_stick_out_or_have_no_area(tmp_path):
    outlines = [square(0.5, -3.5, 5), square(3.5, -0.5, 9), [(1, 1), (2, 2)], square(50, 50, 5), []]
    labels = read_labels(write_aperio(tmp_path / "a.xml", outlines), (3, 8, 3), notes := [], [])
    (note,) = notes
    assert labels.tolist() == [[0, 1, 1, 1, 1, 1, 2, 2]] * 2 + [[0, 0, 0, 0, 2, 2, 2, 2]]
    assert "a.xml: left out 3 of 5 outlines" in note


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('<!DOCTYPE a [<!ENTITY e "5">]><Annotations>&e;</Annotations>', "never expanded"),
        ("<Annotations><Region>", "not an Aperio XML file"),
        ("<svg/>", "begins with <svg>"),
        ('<Annotations><Region><Vertex X="nan" Y="1"/></Region></Annotations>', "finite"),
        ('<Annotations><Region><Vertex X="1"/></Region></Annotations>', "not an Aperio XML file"),
        ('<Annotations><Region><Vertex X="1" Y="1"/></Region></Annotations>', "covers a pixel"),
    ],
)
def test_bad_xml(tmp_path, content, message):
    (tmp_path / "a.xml").write_text(content)
    with pytest.raises(InputError, match=rf"a\.xml.*{message}"):
        read_labels(tmp_path / "a.xml", (9, 9, 3), [], [])


@pytest.mark.parametrize(
    ("removed", "named"), [("xml", "tif: no .xml file"), ("tif", "xml: no image")]
)
def test_half_of_a_pair_is_refused_by_name(tmp_path, removed, named):
    (miniatures.write_monuseg(tmp_path) / f"MoNuSegTestData/TCGA-4.{removed}").unlink()
    with pytest.raises(InputError, match=f"TCGA-4.{named}"):
        read_dataset(tmp_path)


def test_masks_as_labs_save_them(tmp_path):
    image, labels, _ = nuclei_image(0)
    for name in "abcd":
        save_image(tmp_path / f"Images/{name}.jpg", image)
    save_image(tmp_path / "Masks/A_mask.PNG", (labels * 300).astype(np.uint16))
    save_image(tmp_path / "Masks/b.tif", labels * 70_000)
    save_image(
        tmp_path / "Masks/c.png", np.dstack([labels % 2, labels // 2, labels * 0]).astype(np.uint8)
    )
    np.save(tmp_path / "Masks/d.npy", labels.astype(float))
    assert [aji(labels, pair.labels[0]) for pair in decoded(tmp_path).values()] == [1] * 4
    assert len(list(read_dataset(tmp_path, labelled=False).items)) == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda labels: labels[:50], r"has the shape \(50, 96\)"),
        (lambda labels: (labels > 0) * 255, "looks like a binary or class mask"),
        (lambda labels: labels > 0, "looks like a binary or class mask"),
        (lambda labels: labels - 1, "one nucleus covers"),
        (lambda labels: labels / 10, "not whole numbers"),
    ],
)
def test_bad_masks(tmp_path, change, message):
    np.save(tmp_path / "m.npy", change(nuclei_image(0)[1]))
    with pytest.raises(InputError, match=f"m.npy.*{message}"):
        read_labels(tmp_path / "m.npy", (96, 96, 3), [], [])


def test_bach(tmp_path):
    listing = read_dataset(miniatures.write_bach(tmp_path))
    assert (listing.kind, listing.as_kind(["classes"]).kind) == ("bags", "classes")
    assert set(Counter(item.label for item in listing.items).values()) == {4}

    photo = np.random.default_rng(0).integers(256, size=(1536, 2048, 3), dtype=np.uint8)
    tiles = as_bag(Image.open(save_image(tmp_path / "photo.tif", photo)))
    assert tiles.shape == (54, 224, 224, 3)
    np.testing.assert_array_equal(tiles[9 + 2], photo[96 + 224 :, 16 + 448 :][:224, :224])


def test_a_split_nucleus_and_a_transparent_background_are_fine_but_two_masks_are_not(tmp_path):
    np.save(tmp_path / "m.npy", [[1, 0, 1]])
    assert read_labels(tmp_path / "m.npy", (1, 3), [], []).tolist() == [[1, 0, 1]]
    mask = save_image(tmp_path / "m.png", np.uint8([[[9, 9, 9, 255], [255, 255, 255, 0]]]))
    assert read_labels(mask, (1, 2), [], []).tolist() == [[1, 0]]
    shutil.copy(mask, miniatures.write_images_and_masks(tmp_path / "data") / "masks/0_mask.png")
    with pytest.raises(InputError, match="belong to the same image"):
        read_dataset(tmp_path / "data")
