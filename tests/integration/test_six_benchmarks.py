import pytest
from PIL import Image

from tools.fixtures import miniatures

CONFIG = """
repeats = 1
lidar = { tiles = 8, views = 3 }
attention = { epochs = 3 }
nuclei.paper = { width = 2, epochs = 1 }
nuclei.light = { width = 8, steps = 20, batch = 2 }
"""
SEGMENTATION = ["pannuke_20x_aji", "pannuke_40x_aji", "monuseg_aji"]


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("six")
    (folder / "small.toml").write_text(CONFIG)
    datasets = {
        "crc": miniatures.write_class_folders(folder / "NCT-CRC-HE-100K", suffix=".tif"),
        "mhist": miniatures.write_mhist(folder / "mhist"),
        "bach": miniatures.write_bach(folder / "bach"),
        "pannuke": miniatures.write_pannuke(folder / "pannuke"),
        "monuseg": miniatures.write_monuseg(folder / "monuseg"),
    }
    return [
        *("evaluate", miniatures.write_dino_run(folder / "run", [1, 5]), "--json"),
        *("--config", folder / "small.toml", "--tiles", datasets["monuseg"]),
        *(f"--benchmark={name}={path}" for name, path in datasets.items()),
    ]


def having(role, selection):
    return [name for name, own in selection["columns"].items() if own == role]


@pytest.mark.parametrize(("profile", "decoder"), [("quick", "light"), ("paper", "paper")])
def test_six_benchmarks_give_three_picks(cli, command, tmp_path, profile, decoder):
    command = [*command, "--run", profile, "--profile", profile]
    assert len(cli(*command, "--dry-run").json["jobs"]) >= 2 * 3
    selection = cli(*command).json
    assert having("classification", selection) == ["crc_f1", "mhist_f1", "bach_f1"]
    assert having("segmentation", selection) == SEGMENTATION
    assert all(selection["picks"].values())
    assert selection["excluded"] == cli(*command, "--dry-run").json["jobs"] == []

    protocols = {
        e["name"]: e["protocol"] for e in cli("run", "show", profile, "--json").json["evaluations"]
    }
    assert protocols["bach"]["method"] == "attention"
    assert protocols["monuseg"]["settings"]["decoder"] == decoder
    cli("run", "download", profile, "--epoch", 5, "-o", tmp_path)
    assert Image.open(tmp_path / "epoch5-monuseg-overlay-2.png").size == (192, 192)


@pytest.mark.parametrize(
    ("mpps", "silent"),
    [
        ([0.5], {"mhist_f1", "pannuke_40x_aji", "monuseg_aji"}),
        ([0.23, 0.26], {"crc_f1", "mhist_f1", "bach_f1", "pannuke_20x_aji"}),
        ([0.25, 0.5], set()),
    ],
)
def test_other_magnifications_have_no_vote(cli, command, tmp_path, mpps, silent):
    flags = [f"--mpp={mpp}" for mpp in mpps]
    selection = cli(*command, "--run", "quick", "--profile", "quick", *flags).json
    everything = {"crc_f1", "mhist_f1", "bach_f1", *SEGMENTATION}
    assert set(selection["picks"]["all_round"]["gain"]) == everything - silent
    assert all(None not in selection["table"][f"extra_{name}"] for name in silent)
    assert sum("has no vote: it is at" in warning for warning in selection["warnings"]) == len(
        silent
    )


def test_the_method_can_be_chosen(cli, checkpoints, tmp_path):
    bach = miniatures.write_bach(tmp_path / "bach")
    flags = ["--run", "methods", f"--benchmark=crop:linear={bach}", f"--benchmark=bags={bach}"]
    cli("evaluate", checkpoints / "checkpoint0000.pth", *flags)
    evaluations = cli("run", "show", "methods", "--json").json["evaluations"]
    assert [(e["protocol"]["method"], *e["work"].values()) for e in evaluations] == [
        ("linear", 16),
        ("attention", 32),
    ]
    refusal = cli(
        "evaluate", checkpoints, "--run", "methods", f"--benchmark=b:nuclei={bach}", status=2
    )
    assert "does not suit the nuclei method" in refusal.err
