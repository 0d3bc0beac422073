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
import timm
import torch
import typer
from torch import nn

import histopick
from histopick.evaluation.methods import resolve, settings_model
from histopick.schemas import miso, settings, training
from histopick_cli.__main__ import app
from tools.fixtures import miniatures as small

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# A page may use the tutorial's run, and the manual's others. The last one prunes that run.
FIRST, LAST = ["README.md", "tutorial.md", "training-loop.md", "datasets.md"], ["export.md"]
NEED_SERVERS = ["operations.md"]
# For what would be downloaded, take long, or need a GPU.
STAND_INS = {
    "hf:facebook/dinov2-small": "reference.pth",
    "DINOv2=hf:facebook/dinov2-small": "DINOv2=reference.pth",
    "timm:resnet18": "timm:test_resnet",
    "all": "cpu",
}
JEPA_KEYS = ["encoder", "target_encoder"]
UNATTENDED = {"--watch": ["--idle", "0"], "prune": ["--yes"]}
SMALL = small.SMALL_SAMPLES | {
    "nuclei": {"decoder": "light", "light": {"steps": 2, "width": 4, "zoom": 1}},
    "slide": {"splits": 1, "epochs": 1, "weight_decays": [0.1]},
    "benchmark_slides": {"outlines_mpp": 0.5},
}


def fenced(page):
    """Each block's language, title and text. A title is a file's name, or says `output`."""
    fence = r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```'
    return re.findall(fence, (ROOT / page).read_text(), re.S | re.M)


def blocks(page, language):
    return [text for own, _, text in fenced(page) if own == language]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A working folder with every path that the manual names."""
    folder = tmp_path_factory.mktemp("lab")
    small.write_dino_run(folder / "runs/luad", [1, 2])
    torch.save(small.dino_checkpoint(96), folder / "reference.pth")
    for seed, name in enumerate(["unlabelled", "crc", "lung"]):
        small.write_class_folders(folder / "data" / name, seed=seed)
    tiles = sorted(path.relative_to(folder / "data") for path in folder.glob("data/lung/*/*"))
    rows = (f"{tile},{tile.parent.name},p{n % 10}\n" for n, tile in enumerate(tiles))
    (folder / "data/lung.csv").write_text("path,label,patient\n" + "".join(rows))
    for seed, name in enumerate(["1e-3", "3e-4"], start=10):
        small.write_dino_run(folder / "sweep" / name, [1], seed=seed)
    exec(blocks("docs/checkpoints.md", "python")[0], own := {})
    for name, state in {
        "jepa": {key: small.timm_vit(n).state_dict() for n, key in enumerate(JEPA_KEYS)},
        "resnet": timm.create_model("test_resnet", num_classes=0).state_dict(),
        "mine": own["build"]().state_dict(),
    }.items():
        (folder / "runs" / name).mkdir()
        torch.save(state, folder / "runs" / name / "epoch1.pth")
    shutil.copytree(ROOT / "examples", folder / "examples")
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
    shapeless = {name: value for name, value in small.TINY_TRAINING.items() if name != "model"}
    crops = {"global_size": 32, "local_count": 0}
    small.write_toml(
        folder / "continued.toml", train=shapeless | {"epochs": 2, "crops": crops}, **SMALL
    )
    small.write_toml(
        folder / "small.toml",
        train=small.TINY_TRAINING | {"epochs": 2},
        miso=small.TINY_MISO | {"epochs": 0},
        **SMALL,
    )
    return folder


def run_commands(cli, block):
    """Gives the last one's output."""
    output = None
    for line in block.replace("\\\n", "").splitlines():
        if line.startswith("histopick "):
            words = [STAND_INS.get(word, word) for word in shlex.split(line, comments=True)[1:]]
            words += [flag for word in words for flag in UNATTENDED.get(word, ())]
            if words[0] in ("evaluate", "train", "miso") and "--config" not in words:
                words += ["--config", "continued.toml" if "--init" in words else "small.toml"]
            output = cli(*words).out
    return output


def test_every_page_works_as_it_is_printed(cli, client, lab, monkeypatch):
    monkeypatch.chdir(lab)
    monkeypatch.setattr(histopick, "Client", lambda: client, raising=False)
    monkeypatch.setitem(settings.PROFILES, "paper", small.SMALL_SAMPLES)
    monkeypatch.setattr(histopick.miso, "run", partial(histopick.miso.run, config=small.TINY_MISO))
    model = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4, 2))
    readers_own = {"model": model, "table": {"epoch": [1], "rankme": [1], "crc_f1": [0.9]}}
    readers_own |= {"backbone": small.timm_vit(), "epochs": 2, "train_one_epoch": float}
    by_name = {page.name: page for page in PAGES}
    ran = set()
    for name in [*FIRST, *(n for n in by_name if n not in FIRST + LAST + NEED_SERVERS), *LAST]:
        names, output = dict(readers_own), None
        if name not in FIRST:  # the reference is brief
            names |= {"histopick": histopick, "run": client.run("luad-loop")}
        for language, title, text in fenced(by_name[name]):
            if title == "output":
                assert " ".join(text.split()) in " ".join(output.split()), name
            elif title:
                Path(title).write_text(text)
            elif language == "python":
                exec(text, names)
            elif language == "sh":
                output = run_commands(cli, text)
                ran |= set(re.findall(r"^histopick (\w+)", text, re.M))
    assert ran >= {"evaluate", "select", "export", "compare", "tile", "train", "miso", "prune"}
    assert None not in client.run("luad-loop").metrics()["crc_f1"]
    assert client.run("luad-cluster").metrics() == client.run("luad-large").metrics()
    assert (lab / "winner/model.safetensors").exists()


def test_every_flag_has_help():
    def without_help(command):
        flags = [p for p in command.params if p.param_type_name == "option" and not p.help]
        below = getattr(command, "commands", {}).values()
        return [(command.name, p.name) for p in flags] + [f for c in below for f in without_help(c)]

    assert without_help(typer.main.get_command(app)) == []


def test_the_printed_settings_are_the_defaults():
    [evaluation], [dino], [card] = (
        map(tomllib.loads, blocks(f"docs/{page}.md", "toml"))
        for page in ("commands", "training", "miso")
    )
    assert resolve("paper", evaluation) == settings_model()()
    assert (
        resolve("paper", tomllib.loads(blocks("docs/benchmarks.md", "toml")[0]))
        == settings_model()()
    )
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
