"""Continue the encoder on some of Kather's slides, and score each checkpoint on all of them."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pandas

from tools.folders import KATHER, real_data

START = "hf:facebook/dinov2-small"
RUN = "study"
EVERY_SCORE = "study-all"  # the same checkpoints; `RUN` has its held-out tasks only at its picks
CONFIG = Path(__file__).with_name("study.toml")
TEST_SLIDES = {"05", "07", "08"}
AVERAGED = 3


def histopick(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "histopick_cli", *map(str, arguments)], check=True)


def tile_tables(folder: Path) -> tuple[Path, Path]:
    """Of the training slides and of the test slides. A slide stands for a site."""
    files = sorted((real_data() / KATHER).resolve().rglob("*.tif"))
    tiles = pandas.DataFrame({"path": files, "label": [file.parent.name for file in files]})
    tiles["site"] = [re.search(r"HE-(\d+)", file.name)[1] for file in files]
    tiles = tiles[tiles.label != "08_EMPTY"]  # bare glass, and all from one slide
    is_test = tiles.site.isin(TEST_SLIDES)
    tables = {folder / "training.csv": tiles[~is_test], folder / "test.csv": tiles[is_test]}
    for path, table in tables.items():
        if not path.exists():  # a newer file would be packed again
            table.to_csv(path, index=False)
    return tuple(tables)


def train(training: Path, test: Path) -> None:
    held_out = {
        "test_linear:linear": test,
        "test_few_shot:few_shot": test,
        "test_robustness:robustness": test,
    }
    histopick(
        *("train", "--run", RUN, "--init", START, "--config", CONFIG),
        *("--tiles", training, "--rank-tiles", training),
        *("--rank-metrics", "rankme,lidar,alpha_req,stain_stability,patch_locality"),
        *("--benchmark", f"linear={training}", "--benchmark", f"monuseg={real_data() / 'MoNuSeg'}"),
        *(f"--held-out={name}={table}" for name, table in held_out.items()),
    )
    histopick("evaluate", f"{RUN}@final", "--run", RUN, "--average", AVERAGED)

    settings = tomllib.loads(CONFIG.read_text())["train"]
    epochs = range(0, settings["epochs"] + 1, settings["save_every"])
    histopick(
        *("evaluate", *(f"{RUN}@{epoch}" for epoch in epochs), "--run", EVERY_SCORE),
        f"--benchmark=logistic:logistic={training}",
        *(f"--benchmark={name}={table}" for name, table in held_out.items()),
    )
