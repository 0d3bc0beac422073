"""The manual's commands, code and settings, run as they are printed, on miniatures.

Its curl and deployment commands are run in tests/platform and tests/deployment.
"""

import re
import shlex
import shutil
import tomllib
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import histopick
from histopick.evaluation.config import resolve, settings_model
from histopick.schemas import miso, settings, training
from tests import miniatures as small

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Models that would be downloaded, or take long.
STAND_INS = {"hf:paige-ai/Virchow2": "reference.pth", "random:vit_small": "random:vit_tiny"}
SMALL = small.SMALL_SAMPLES | {
    "nuclei": {"decoder": "light", "light": {"steps": 2, "width": 4, "zoom": 1}},
    "slide": {"splits": 1, "epochs": 1, "weight_decays": [0.1]},
    "benchmark_slides": {"outlines_mpp": 0.5},
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A working folder with every path that the manual names."""
    folder = tmp_path_factory.mktemp("lab")
    small.write_dino_run(folder / "runs/luad", [1, 2])
    torch.save(small.dino_checkpoint(96), folder / "reference.pth")
    for seed, name in enumerate(["held-out", "NCT-CRC-HE-100K"]):
        small.write_class_folders(folder / "data" / name, seed=seed)
    for n in range(6):
        small.write_tile(
            folder / f"Kather_texture_2016_image_tiles_5000/{n % 2}/HE-{n}.tif", seed=n
        )
    small.write_monuseg(folder / "data/MoNuSeg")
    for n in range(8):
        slide = small.write_slide(
            folder / f"data/outlined/{n}.tif", small.tissue_on_glass(n, (448, 672))
        )
        halves = [("a", [small.box(0, 0, 224, 448)]), ("b", [small.box(224, 0, 448, 448)])]
        small.write_geojson(slide.with_suffix(".geojson"), halves)
    shutil.copytree(folder / "data/outlined", folder / "slides")
    (folder / "data/egfr.csv").write_text(
        "slide,label\n" + "\n".join(f"{n},{'ab'[n % 2]}" for n in range(8))
    )
    (folder / "my-own-metrics.csv").write_text(blocks("docs/tables.md", "csv")[0])
    small.write_toml(
        folder / "small.toml",
        train=small.TINY_TRAINING | {"epochs": 2},
        miso=small.TINY_MISO | {"epochs": 0},
        **SMALL,
    )
    return folder


def test_the_commands(cli, lab, monkeypatch):
    monkeypatch.chdir(lab)
    pages = [
        "README.md",
        *(f"docs/{name}.md" for name in ("datasets", "held-out", "training", "miso", "dashboard")),
    ]
    ran = set()
    for line in (
        line
        for page in pages
        for block in blocks(page, "sh")
        for line in block.replace("\\\n", "").splitlines()
    ):
        program, *words = [STAND_INS.get(word, word) for word in shlex.split(line, comments=True)]
        if program == "histopick":
            cli(*words, *["--config", "small.toml"] * (words[0] in ("evaluate", "train", "miso")))
            ran.add(words[0])
    assert ran == {"evaluate", "select", "dataset", "compare", "tile", "train", "miso", "report"}


def test_the_python(client, lab, monkeypatch):
    monkeypatch.chdir(lab)
    monkeypatch.setattr(histopick, "Client", lambda: client, raising=False)
    monkeypatch.setitem(settings.PROFILES, "paper", small.SMALL_SAMPLES)
    monkeypatch.setattr(histopick.miso, "run", partial(histopick.miso.run, config=small.TINY_MISO))
    model = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4, 2))
    names = {"model": model, "table": {"epoch": [1], "rankme": [1], "crc_f1": [0.9]}}
    names |= {"torch": torch, "backbone": small.timm_vit(), "epochs": 1, "train_one_epoch": float}
    for page in sorted(PAGES, key=lambda page: page.name != "api.md"):  # it makes the export
        for block in blocks(page, "python"):
            exec(block.replace("luad-vits", "from-python"), names)
    assert names["run"].metrics()["epoch"] == [1]
    assert "silhouette" in names["scores"]


def test_the_printed_settings_are_the_defaults():
    [evaluation], [dino], [card] = (
        map(tomllib.loads, blocks(f"docs/{page}.md", "toml"))
        for page in ("commands", "training", "miso")
    )
    assert resolve("paper", evaluation) == settings_model()()
    assert resolve("paper", tomllib.loads(blocks("docs/tasks.md", "toml")[0])) == settings_model()()
    assert training.TrainSettings(**dino["train"]) == training.TrainSettings()
    assert miso.miso_settings("EVP", "paper", card["miso"]) == miso.miso_settings(
        "EVP", "paper", {}
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", page.read_text())
    ):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
