"""The other tasks, from a lab's table to the recommendation."""

import numpy as np
import pandas
import pytest
from sklearn.metrics import f1_score

import histopick
from histopick.datasets.images import read_image
from tools.fixtures import miniatures as small

METHODS = {"robustness": "ri", "few_shot": "f1", "regression": "pearson", "survival": "cindex"}


@pytest.fixture
def table(tmp_path):
    """30 patients at two sites. A tile's hue gives its class, and its brightness its risk."""
    rows = []
    for n in range(90):
        patient, label = n // 3, n % 2
        tint = np.roll([90, 30, 30], label) + 5 * patient
        small.write_tile(tmp_path / f"lab/{n}.png", tint, n)
        site = ["North", "south"][patient % 2]
        rows.append(
            [f"{n}.png", "ab"[label], f"p{patient}", site, 40 - patient, int(patient % 4 > 0)]
        )
    table = pandas.DataFrame(
        rows, columns=["path", "label", "patient", "hospital", "time", "event"]
    )
    table.to_csv(tmp_path / "lab/tiles.csv", index=False)
    return table


def test_every_task_votes_or_is_held_out_and_follows_its_columns(cli, checkpoints, table, tmp_path):
    data, config = tmp_path / "lab/tiles.csv", {"repeats": 2, "regression": {"targets": ["time"]}}
    flags = [f"--benchmark={method}:{method}={data}" for method in METHODS]
    others = table.assign(path="other/" + table.path, patient="q" + table.patient)
    others.to_csv(held_out := tmp_path / "lab/others.csv", index=False)
    for path in table.path:
        small.save_image(
            tmp_path / "lab/other" / path, np.flipud(read_image(tmp_path / "lab" / path))
        )
    flags += [f"--benchmark=crc={data}", f"--held-out=os:survival={held_out}", "--tiles", data]
    flags += ["--rank-metrics", "rankme,stain_stability,patch_locality"]
    command = ["evaluate", checkpoints, "--run", "lab", *flags]
    command += ["--config", small.write_toml(tmp_path / "c.toml", **config)]
    first = (done := cli(*command, "--json")).json
    assert {name: role for name, role in first["columns"].items() if role != "ignored"} == {
        "rankme": "rank",
        "crc_f1": "classification",
        "few_shot_f1": "classification",
        **dict.fromkeys(["robustness_ri", "regression_pearson", "survival_cindex"], "other"),
    }
    last = {name: values[-1] for name, values in first["table"].items()}
    assert min(last[n] for n in ("robustness_ri", "regression_pearson", "survival_cindex")) > 0.65
    assert last["held_out_os_cindex"] > 0.65
    assert {"stain_stability", "patch_locality"} < last.keys()
    assert "only 22 events" in done.err, "which is said before the work"

    best = first["recommended"]
    cli("run", "download", "lab", "--epoch", best["epoch"], "-o", tmp_path / "out")
    outcomes = {
        n: pandas.read_csv(tmp_path / f"out/epoch{best['epoch']}-{n}-samples.csv")
        for n in [*METHODS, "crc"]
    }
    assert all({"path", "site", "repeat"} < {*rows} for rows in outcomes.values())
    north = outcomes["crc"].query("site == 'North'").groupby("repeat")
    expected = np.mean([f1_score(r.label, r.predicted, average="weighted") for _, r in north])
    assert best["sites"]["crc_f1"]["North"] == pytest.approx(expected)
    row = first["table"]["epoch"].index(best["epoch"])
    assert first["table"]["extra_crc_worst_site"][row] == min(best["sites"]["crc_f1"].values())
    assert "crc_f1 by site, worst first" in cli("select", "lab").out

    measured = histopick.measure(
        checkpoints / "checkpoint0008.pth", None, {f"{m}:{m}": data for m in METHODS}, config=config
    )
    assert [measured[f"{m}_{s}"] for m, s in METHODS.items()] == pytest.approx(
        [last[f"{m}_{s}"] for m, s in METHODS.items()], abs=1e-4
    )

    shuffled = np.random.default_rng(0).permutation(30).repeat(3)
    table.assign(time=shuffled).to_csv(data, index=False)
    again = cli(*command, "--json").json["table"]
    assert again["regression_pearson"][-1] < 0.5, "the scores of the old column were kept"
    assert again["crc_f1"] == first["table"]["crc_f1"]
    table.rename(columns={"patient": "slide_id"}).to_csv(data, index=False)
    assert "it is grouped by `slide_id`" in cli(*command).err


def test_slides_with_outcomes_and_no_label(cli, checkpoints, tmp_path):
    for n in range(15):
        pixels = small.tissue_on_glass(n, (224, 672), (120 + 6 * n, 90, 170))
        small.write_slide(tmp_path / f"study/s{n}.tif", pixels)
    rows = [f"s{n};{n},5;dead" for n in range(15)]
    (table := tmp_path / "study/outcomes.csv").write_text("\n".join(["Slide;Time;Event", *rows]))
    command = ["evaluate", checkpoints / "checkpoint0000.pth", "--run", "outcomes"]
    assert "`survival`" in cli(*command, f"--benchmark=os={table}", status=2).err
    flags = [f"--benchmark={name}:{name}={table}" for name in ("survival", "regression")]
    found = cli(*command, *flags, "--json").json
    assert found["table"]["survival_cindex"][0] > 0.8 < found["table"]["regression_pearson"][0]
    assert "only 15 slides, so even a high score may be luck. It needs 40" in str(found["warnings"])


def test_masks_of_classes_and_of_nuclei(cli, checkpoints, tmp_path):
    for n in range(6):
        classes = np.random.default_rng(n).integers(3, size=(3, 4)).repeat(64, 0).repeat(64, 1)
        colours = np.array([(240, 240, 240), (200, 90, 150), (70, 40, 120)], np.uint8)
        small.save_image(tmp_path / f"regions/images/{n}.png", colours[classes])
        small.save_image(tmp_path / f"regions/masks/{n}.png", (classes * 7).astype(np.uint8))
    assert "--class-masks" in cli("dataset", "add", "regions", tmp_path / "regions", status=2).err
    cli("dataset", "add", "regions", tmp_path / "regions", "--class-masks")
    flags = ["--benchmark=named=regions", f"--benchmark=given:semantic={tmp_path / 'regions'}"]
    flags += [f"--benchmark=nuclei:semantic={small.write_monuseg(tmp_path / 'monuseg')}"]
    found = cli(
        "evaluate", checkpoints / "checkpoint0000.pth", "--run", "dense", *flags, "--json"
    ).json
    assert found["table"]["named_dice"] == found["table"]["given_dice"] > [0.85]
    assert found["columns"]["nuclei_dice"] == "segmentation"
    assert "values 7, 14 as classes" in str(found["warnings"])
    files = cli("run", "download", "dense", "--epoch", 1, "-o", tmp_path / "out", "--json").json
    assert any(file.endswith("given-segments-1.png") for file in files)
