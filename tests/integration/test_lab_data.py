"""What the commands say of a dataset before hours are spent on it, and keep of each item."""

import gc
import shutil
import sys

import h5py
import numpy as np
import pandas
import pytest
from sklearn.metrics import f1_score

from tests.notices import notices
from tools.fixtures import containers
from tools.fixtures import miniatures as small
from tools.fixtures.tasks import packed


@pytest.fixture
def table(tiles):
    files = containers.files_in(tiles)
    columns = {
        "path": [file.relative_to(tiles.parent) for file in files],
        "label": [file.parent.name for file in files],
        "Patient Barcode": [file.name[:8] for file in files],
        "Hospital": ["north", "=south", "north"] * 15,
        "shift": -np.arange(45) / 2,
    }
    return pandas.DataFrame(columns)


@pytest.mark.parametrize("name", ["channel_pages", "twelve_bits", "large_icc_profile"])
def test_reported_images(cli, case, name):
    folder = case(name)
    cli("embed", folder / "model.pth", folder / "tiles", "-o", folder / "got.npz")
    expected = np.load(folder / "expected.npy")
    np.testing.assert_allclose(np.load(folder / "got.npz")["features"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "splits", "remark"),
    [
        ("wrapped_mask", {}, "144 nuclei of"),
        ("cellvit_folds", {"train": 6, "test": 3}, "fold2 is the test split"),
        ("consep_mat", {"train": 4, "test": 1}, ""),
    ],
)
def test_reported_nuclei(cli, case, name, splits, remark):
    added = cli("dataset", "add", name, case(name) / "data", "--json")
    assert (added.json["manifest"]["kind"], added.json["manifest"]["splits"]) == ("nuclei", splits)
    assert remark in added.err
    assert remark in cli("dataset", "show", name).out


@pytest.mark.parametrize("name", ["qupath_bounds", "asap_outlines"])
def test_reported_outlines(cli, case, name, tmp_path):
    manifest = cli("dataset", "add", name, case(name) / "slides", "--json").json["manifest"]
    assert manifest["classes"] == {"Stroma": 3, "Tumor": 3}
    tumour_at = 896 if name == "qupath_bounds" else 0
    assert ("scanned area's corner" in str(manifest["about"]["notes"])) == bool(tumour_at)


def test_reported_scale_and_orientation(cli, case, tmp_path):
    flags = ["--dataset", "strips", "--mpp", 0.5, "--json"]
    tiled = cli("tile", case("striped_tiff_resolution") / "slide.tif", *flags).json
    assert tiled["slides"][0]["tiles"] == 32
    case("exif_nuclei")
    turned, upright = (tiles_of(tmp_path / name, tmp_path) for name in ("turned", "upright"))
    assert np.abs(turned - upright).mean() < 6


def tiles_of(folder, scratch):
    dataset = packed(folder, scratch)
    return dataset.tiles(dataset.manifest.shards[0])[:].astype(float)


def test_columns_are_told_and_reach_the_outcomes(cli, checkpoints, table, tmp_path):
    table.to_csv(tmp_path / "tiles.csv", index=False)
    told = "the label is `label`; the group is `Patient Barcode`; the site is `Hospital`"
    assert told in cli("dataset", "add", "columns", tmp_path / "tiles.csv").err
    assert "Also kept: shift" in cli("dataset", "show", "columns").out
    result = cli(
        "evaluate", checkpoints, "--run", "columns", "--benchmark", "crc=columns", "--json"
    )
    cli("run", "download", "columns", "--epoch", 9, "-o", tmp_path / "out")

    outcomes = pandas.read_csv(tmp_path / "out/epoch9-crc-samples.csv")
    rows = table.set_index(table.path.map(str)).loc[outcomes.path]
    assert [*outcomes.label] == [*rows.label]
    assert [*outcomes.group] == [*rows["Patient Barcode"]]
    assert [*outcomes["shift"]] == [*rows["shift"]]
    assert {*outcomes.site} == {"north", "'=south"}
    f1 = [f1_score(r.label, r.predicted, average="macro") for _, r in outcomes.groupby("repeat")]
    assert np.mean(f1) == pytest.approx(result.json["table"]["crc_f1"][-1])

    table.assign(grade=1).to_csv(tmp_path / "tiles.csv", index=False)  # which changes no score
    cli("dataset", "add", "columns", tmp_path / "tiles.csv")
    cli("run", "download", "columns", "--epoch", 9, "-o", tmp_path / "out")
    assert "grade" in pandas.read_csv(tmp_path / "out/epoch9-crc-samples.csv")


def test_a_split_that_leaks_throughout_is_refused(cli, table, tiles, tmp_path):
    table.assign(split=["train", "train", "test"] * 15).to_csv(tmp_path / "leak.csv", index=False)
    for split in ("train", "test"):
        shutil.copytree(tiles, tmp_path / "same" / split)
    for data in ([tmp_path / "leak.csv"], [tmp_path / "same", "--no-groups"]):
        assert "too little is left" in cli("dataset", "add", "leak", *data, status=2).err


def test_labels_that_are_no_classes_or_would_be_lost(cli, table, tiles, tmp_path):
    def added(changed, status=0):
        changed.to_csv(tmp_path / "a.csv", index=False)
        name = f"labels {len(list(tmp_path.iterdir()))} {hash(str(changed))}"
        return cli("dataset", "add", name, tmp_path / "a.csv", status=status).err

    assert "is on a scale" in added(table.assign(label=np.arange(45) % 21 / 10))
    assert "`regression`" in added(table.assign(label=np.arange(45) % 15))
    assert "`regression`" not in added(table.assign(label=np.arange(45) % 5))
    assert "only `diagnosis`" in added(table.rename(columns={"label": "diagnosis"}))
    shutil.copy(tmp_path / "a.csv", tiles / "fat/labels.csv")
    assert "labels.csv is not read" in cli("dataset", "add", "flat", tiles / "fat").err
    for name in ("batch_1", "batch_2"):
        shutil.copytree(tiles / "stroma", tmp_path / "batches" / name)
    assert "not classes" in cli("dataset", "add", "batches", tmp_path / "batches", status=2).err


def test_an_uploaded_shard_is_freed_without_the_collector(client):
    shard = np.random.default_rng(0).bytes(3 * 2**20)
    references = sys.getrefcount(shard)
    gc.disable()
    try:
        client.api.transfers.put(shard)
        assert sys.getrefcount(shard) == references
    finally:
        gc.enable()


def test_a_folder_that_changed(cli, checkpoints, tiles):
    again = ["evaluate", checkpoints / "checkpoint0000.pth", "--run", "changed", "--json"]
    given = [*again, "--benchmark", f"crc={tiles}"]
    cli(*given, "--group-regex", r"patient\d")
    assert "has changed" not in cli(*again).err
    small.write_tile(tiles / "fat/patient0_0.png", seed=99)
    result = cli(*again)
    assert f"{tiles} has changed" in result.err
    assert "data_changed" in notices(result.json)
    cli(*given)
    assert "has changed" not in cli(*again).err


def test_a_slide_tables_own_split_and_coordinates(cli, checkpoints, tmp_path):
    folder, splits = tmp_path / "study", ["train"] * 6 + ["test"] * 2
    for number in range(8):
        small.write_slide(folder / f"s{number}.svs", small.tissue_on_glass(number, (448, 672)))
        with h5py.File(folder / f"s{number}.h5", "w") as file:
            file["coords"] = [[0, 0], [100, 50], [300, 200]]
            file["coords"].attrs.update(patch_size=112, patch_level=0)
    names = [f"s{number}" for number in range(8)]
    table = pandas.DataFrame({"slide_id": names, "subtype": ["a", "b"] * 4, "split": splits})
    table.assign(split=["trian", *splits[1:]]).to_csv(folder / "labels.csv", index=False)
    assert "line 2: the split 'trian'" in cli("dataset", "add", "study", folder, status=2).err
    table.to_csv(folder / "labels.csv", index=False)
    manifest = cli("dataset", "add", "study", folder, "--json").json["manifest"]
    assert ([slide["tiles"] for slide in manifest["slides"]], manifest["mpp"]) == ([3] * 8, 0.25)
    config = small.write_toml(tmp_path / "few.toml", slide={"splits": 2, "epochs": 2})
    flags = ["--run", "study", "--benchmark", "s=study", "--config", config, "--profile", "quick"]
    assert "has changed" not in cli("evaluate", checkpoints / "checkpoint0000.pth", *flags).err
    cli("run", "download", "study", "--epoch", 1, "-o", tmp_path / "out")
    assert {*pandas.read_csv(tmp_path / "out/epoch1-s-samples.csv").path} == {"s6.svs", "s7.svs"}
