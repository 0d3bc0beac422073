"""Archives, Parquet, HDF5, WebDataset and slides with coordinates."""

import shutil
import tarfile
import zipfile

import h5py
import numpy as np
import pandas
import pytest
import scipy.io
from PIL import Image

import histopick
from histopick import InputError
from histopick.datasets.layouts import read_dataset
from histopick.datasets.masks import read_labels
from tests.torch.test_containers import Payload
from tools.fixtures import containers
from tools.fixtures import miniatures as small
from tools.fixtures.tasks import packed


def labelled_pixels(dataset):
    tiles = np.concatenate([dataset.tiles(shard)[:] for shard in dataset.manifest.shards])
    return sorted(zip(dataset.index.labels, map(np.ndarray.tobytes, tiles), strict=True))


@pytest.fixture(scope="module")
def kather(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kather") / "Kather"
    for source in (real_data / "Kather_texture_2016_image_tiles_5000").iterdir():
        (folder / source.name).mkdir(parents=True)
        for file in sorted(source.iterdir())[:15]:
            shutil.copy(file, folder / source.name)
    return folder


@pytest.mark.parametrize("container", containers.WRITERS)
def test_kathers_tiles_are_the_same_in_every_container(kather, tmp_path, container):
    (place := tmp_path / "data").mkdir()
    path = containers.WRITERS[container](kather, place)
    found, expected = packed(path, tmp_path), packed(kather, tmp_path)
    assert labelled_pixels(found) == labelled_pixels(expected)
    assert packed(path, tmp_path, labelled=False).manifest.count == 120
    if path.name.startswith("tiles.") and "hdf5" not in container:  # the same splits too
        assert found.manifest.identity() == expected.manifest.identity()


@pytest.mark.parametrize(
    "write", [small.write_monuseg, small.write_pannuke, small.write_mhist, small.write_bach]
)
@pytest.mark.parametrize("form", ["zip", "tar"])
def test_any_layout_is_read_in_an_archive(tmp_path, write, form):
    write(folder := tmp_path / "data")
    archive = containers.WRITERS[form](folder, tmp_path)
    found, expected = (packed(path, tmp_path).manifest for path in (archive, folder))
    assert found.identity() == expected.identity()


def test_a_folder_of_archives_is_read_as_if_they_were_unpacked(tmp_path):
    for name in ("NCT-CRC-HE-100K", "NCT-CRC-HE-100K-NONORM", "CRC-VAL-HE-7K"):
        small.write_class_folders(tmp_path / name, {"ADI": 3, "TUM": 3}, seed=len(name))
        shutil.make_archive(tmp_path / "downloads" / name, "zip", tmp_path, name)
    manifest = packed(tmp_path / "downloads", tmp_path).manifest
    assert (manifest.splits, manifest.mpp) == ({"train": 6, "test": 6}, 0.5)
    assert "NONORM twin" in str(manifest.about.notes)
    twin = packed(tmp_path / "NCT-CRC-HE-100K-NONORM", tmp_path)
    assert twin.manifest.splits == {"train": 6, "test": 6}


def test_archives_that_lead_outside_or_are_cut_short(tmp_path):
    with zipfile.ZipFile(tmp_path / "up.zip", "w") as archive:
        archive.writestr("a/../../escaped.csv", "path")
    with pytest.raises(InputError, match="leads out of it"):
        read_dataset(tmp_path / "up.zip")
    with tarfile.open(tmp_path / "link.tar", "w") as archive:
        link = tarfile.TarInfo("a/1.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "up.zip")
        archive.addfile(link)
    with pytest.raises(InputError, match="links to no file in it"):
        read_dataset(tmp_path / "link.tar")
    folder = small.write_class_folders(tmp_path / "tiles")
    for name in ("zip", "tar", "tar.gz", "hdf5", "parquet"):
        (place := tmp_path / name).mkdir()
        containers.WRITERS[name](folder, place)
        (file,) = containers.files_in(place)
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2 + 100])
        with pytest.raises(InputError, match="is not a whole"):
            packed(file, tmp_path)


@pytest.mark.parametrize("form", ["zip", "tar"])
def test_an_archives_name_gives_its_split(tmp_path, form):
    for seed, split in enumerate(("train", "test")):
        small.write_class_folders(tmp_path / split, {"a": 2, "b": 2}, seed, patient="tile")
        (tmp_path / split / ".DS_Store").write_text(split)
        shutil.make_archive(tmp_path / "both" / split, form, tmp_path / split)
        shutil.make_archive(tmp_path / "alike" / f"part{seed}", form, tmp_path / split)
    assert packed(tmp_path / "both", tmp_path).manifest.splits == {"train": 4, "test": 4}
    with pytest.raises(InputError, match="as something beside it does"):
        packed(tmp_path / "alike", tmp_path)


def test_a_tar_that_ends_between_two_members(tmp_path):
    whole = containers.WRITERS["tar"](small.write_class_folders(tmp_path / "tiles"), tmp_path)
    with tarfile.open(whole) as archive:
        cut = archive.getmembers()[-3].offset
    whole.write_bytes(whole.read_bytes()[:cut])
    with pytest.raises(InputError, match="lacks its end"):
        packed(whole, tmp_path)


def test_what_only_looks_like_a_label_or_an_image(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["images"], file["x"], file["y"] = pixels, [0, 0, 9, 9], [0, 9, 0, 9]
    assert read_dataset(tmp_path / "a.h5").kind == "tiles"
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["label"], file["normalised"] = [0, 0, 1, 1], pixels
    with pytest.raises(InputError, match="may show the same tiles"):
        read_dataset(tmp_path / "a.h5")

    image = small.write_tile(tmp_path / "a.png").read_bytes()
    table = {
        "mask": [b"?"] * 2,
        "img": [image] * 2,
        "label": [*"ab"],
        "meta": [{"PatientID": 1}] * 2,
    }
    pandas.DataFrame(table).to_parquet(tmp_path / "a.parquet")
    roles = packed(tmp_path / "a.parquet", tmp_path).manifest.about.columns
    assert roles == {"img": "image", "label": "label", "meta/PatientID": "group"}


def test_patchcamelyon(tmp_path):
    random, stem = np.random.default_rng(0), "camelyonpatch_level_2_split_{}_{}"
    (folder := tmp_path / "pcam").mkdir()
    for split in ("train", "valid", "test"):
        labels = np.arange(6) % 2
        with h5py.File(folder / stem.format(split, "x.h5"), "w") as file:
            file["x"] = (random.integers(99, size=(6, 96, 96, 3)).T + 150 * labels).T.astype("u1")
        with h5py.File(folder / stem.format(split, "y.h5"), "w") as file:
            file["y"] = labels.reshape(6, 1, 1, 1).astype("u1")
        meta = {"coord_x": range(6), "center_tumor_patch": labels > 0, "wsi": f"{split}_001"}
        pandas.DataFrame(meta).to_csv(folder / stem.format(split, "meta.csv"))
    dataset = packed(folder, tmp_path)
    manifest, index = dataset.manifest, dataset.index
    assert (manifest.splits, manifest.groups) == (dict.fromkeys(["train", "val", "test"], 6), 3)
    bright = dataset.tiles(manifest.shards[0])[:].mean(axis=(1, 2, 3)) > 120
    assert index.labels == [str(int(each)) for each in bright]
    assert index.attributes["coord_x"] == [path[-1] for path in index.paths]

    with h5py.File(folder / stem.format("test", "y.h5"), "w") as file:
        file["y"] = np.zeros(5)
    with pytest.raises(InputError, match="one value for each of the 6 images"):
        packed(folder, tmp_path)


def test_parquets_splits_columns_and_withheld_labels(tmp_path):
    folder, data = small.write_class_folders(tmp_path / "tiles", {"a": 2, "b": 2}), tmp_path / "hub"
    more = {"hospital": ["A", "a ", "B", None], "age": [1.5, 2, 3, 4]}
    containers.parquet(folder, data, "data/train-00000-of-00001.parquet", **more)
    folder = small.write_class_folders(tmp_path / "others", {"a": 2, "b": 2}, 1, patient="donor")
    containers.parquet(folder, data, "data/validation-00000-of-00001.parquet", **more)
    containers.parquet(folder, data, "data/test-0.parquet", label=[-1] * 4, **more)
    dataset = packed(data, tmp_path)
    about = dataset.manifest.about
    assert (dataset.manifest.splits, about.sites) == ({"train": 4, "val": 4}, 2)
    assert about.columns == {
        "image": "image",
        "label": "label",
        "hospital": "site",
        "age": "unused",
    }
    assert {*dataset.index.attributes["age"]} == {"1.5", "2", "3", "4"}
    assert "4 rows have no label" in str(about.notes)


def test_parquet_manifests_and_metric_tables(tmp_path):
    files = containers.files_in(small.write_class_folders(tmp_path / "tiles"))
    table = pandas.DataFrame({"path": map(str, files), "label": [f.parent.name for f in files]})
    table.to_csv(tmp_path / "a.csv", index=False)
    table.sample(frac=1, random_state=0).to_parquet(tmp_path / "a.parquet")
    found, expected = (packed(tmp_path / n, tmp_path).manifest for n in ("a.parquet", "a.csv"))
    assert found.identity() == expected.identity()
    scores = pandas.DataFrame({"epoch": [1, 2, 3], "rankme": [5, 9, 7], "crc_f1": [0.5, 0.9, None]})
    scores.set_index("epoch").to_parquet(tmp_path / "scores.parquet")
    assert histopick.select(tmp_path / "scores.parquet").table == histopick.select(scores).table


def test_webdatasets_json_and_dotted_names(tmp_path):
    folder = small.write_class_folders(tmp_path / "tiles", {"a": 3, "b": 3})
    (data := tmp_path / "shards").mkdir()
    containers.shards(folder, data, lambda n: {"meta": {"patient_id": n // 2}, "scanner": "x"})
    manifest = packed(data, tmp_path).manifest
    assert (manifest.classes, manifest.groups, manifest.about.sites) == ({"a": 3, "b": 3}, 3, 1)

    with tarfile.open(tmp_path / "dotted.tar", "w") as archive:
        for number, file in enumerate(containers.files_in(folder)):
            archive.add(file, f"TCGA-01.svs_{number}.png")
    assert packed(tmp_path / "dotted.tar", tmp_path).manifest.count == 6


@pytest.mark.parametrize(
    "stated",
    [
        {"patch_size": 224, "patch_level": 1},  # CLAM
        {"patch_size": 224, "level0_magnification": 20, "target_magnification": 10},
        {"patch_size": 224, "patch_size_level0": 448},
    ],
)
def test_tiles_are_cut_where_the_coordinates_say(tmp_path, stated):
    pixels, data = small.tissue_on_glass(), tmp_path / "study"
    small.write_slide(data / "wsis/a.tif", pixels)
    small.write_tile(data / "thumbnails/a.jpg")
    (data / "patches").mkdir()
    with h5py.File(data / "patches/a_patches.h5", "w") as file:
        file["coords"] = [[400, 200]]
        file["coords"].attrs.update(stated)
    dataset = packed(data, tmp_path)
    assert dataset.index.paths == ["wsis/a.tif/448/400_200"]
    expected = np.asarray(Image.fromarray(pixels[200:648, 400:848]).reduce(2), float)
    assert np.abs(dataset.tiles(dataset.manifest.shards[0])[0] - expected).mean() < 8
    with pytest.raises(InputError, match="holds their slides too"):
        read_dataset(data / "patches")


def test_masks_of_matlab_and_cellvit(tmp_path):
    _, labels, *_ = small.nuclei_image(0, (64, 96))
    np.save(tmp_path / "plain.npy", labels)
    expected = read_labels(tmp_path / "plain.npy", labels.shape, [], [])
    maps = {"type_map": np.ones_like(labels), "inst_map": np.asfortranarray(labels)}
    np.save(tmp_path / "cellvit.npy", maps | {"other": Payload(tmp_path / "ran")})
    np.savez(tmp_path / "both.npz", **maps)
    scipy.io.savemat(tmp_path / "consep.mat", {k: v.astype(float) for k, v in maps.items()})
    with h5py.File(tmp_path / "newer.mat", "w", userblock_size=512) as file:
        file["inst_map"] = labels.T
    for name in ("cellvit.npy", "both.npz", "consep.mat", "newer.mat"):
        assert (read_labels(tmp_path / name, labels.shape, [], []) == expected).all()
    assert not (tmp_path / "ran").exists()
    scipy.io.savemat(tmp_path / "other.mat", {"a": labels, "b": labels})
    with pytest.raises(InputError, match=r"nor an `inst_map`.*a, b"):
        read_labels(tmp_path / "other.mat", labels.shape, [], [])
