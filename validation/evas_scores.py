"""The eva method beside kaiko-eva's own command, on Kather's tiles. Its argument is that command.

The encoders are the first blocks of DINO's ViT-S, with more and more noise in their weights. Both
sides train for fewer steps than eva's default, and eva reads each embedding only once.
eva's five runs all begin from the same head, so its spread leaves out the luck of that draw, which
is about 0.01 after 800 steps.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas
import timm
import torch
import yaml

import histopick
from histopick.datasets.images import as_evas_tile, read_raw
from perf.beside_eva import configuration, made
from tools.folders import KATHER, real_data, scratch_home
from tools.targets import report

DEPTH, NOISES, STEPS, PATIENCE = 3, (0, 3, 4, 6, 12), 3000, 834
DATASETS = """
import functools, os
from eva.core.data.datasets import EmbeddingsClassificationDataset
from eva.vision.data.datasets import CRC

class AnySize(CRC):
    @property
    def class_to_idx(self):
        return {c: n for n, c in enumerate(sorted(os.listdir(self._dataset_path)))}
    def validate(self): pass

class Kept(EmbeddingsClassificationDataset):
    __getitem__ = functools.cache(EmbeddingsClassificationDataset.__getitem__)
"""


def write_inputs(folder: Path) -> list[Path]:
    for number, file in enumerate(sorted((real_data() / KATHER).glob("*/*.tif"))):
        part = (
            folder
            / "crc"
            / ("NCT-CRC-HE-100K" if number % 3 else "CRC-VAL-HE-7K")
            / file.parent.name
        )
        part.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, part / f"{number}.tif")
    (folder / "any_size.py").write_text(DATASETS)
    model = timm.create_model("vit_small_patch16_224.dino", pretrained=True)
    model.blocks = model.blocks[:DEPTH]
    torch.manual_seed(0)
    files = [folder / f"epoch{number}.pt" for number in range(len(NOISES))]
    for file, noise in zip(files, NOISES, strict=True):
        state = model.state_dict().items()
        torch.save(
            {k: t + noise * t.std() * torch.randn_like(t) * (t.ndim > 1) for k, t in state}, file
        )
    return files


def by_eva(program: Path, file: Path) -> tuple[list[float], float]:
    """Return each seed's balanced accuracy, and the seconds."""
    config, folder = configuration(file.parent / "crc", file), file.parent
    trainer, data = config["trainer"]["init_args"], config["data"]["init_args"]
    trainer |= {"n_runs": 5, "max_steps": STEPS, "enable_progress_bar": False, "logger": False}
    trainer["callbacks"][1]["init_args"]["patience"] = PATIENCE
    backbone = trainer["callbacks"][2]["init_args"]["backbone"]["init_args"]
    backbone |= {"model_name": "vit_small_patch16_224", "pretrained": False}
    backbone["model_kwargs"]["depth"] = DEPTH
    config["model"]["init_args"]["head"]["init_args"]["out_features"] = 8
    metric = made("eva.metrics.MulticlassClassificationMetrics", num_classes=8)
    config["model"]["init_args"]["metrics"] = {"evaluation": [metric]}
    pixels = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    data["datasets"]["predict"][0]["init_args"]["transforms"]["init_args"] |= pixels
    for split in ("train", "val"):
        data["datasets"][split]["class_path"] = "any_size.Kept"
        data["dataloaders"][split] |= {
            "num_workers": 0,
            "persistent_workers": False,
            "prefetch_factor": None,
        }
    (folder / "eva.yaml").write_text(yaml.safe_dump(config))
    started, command = time.monotonic(), [program, "predict_fit", "--config", "eva.yaml"]
    variables = os.environ | {"PYTHONPATH": str(folder)}
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    results = json.loads(next(file.with_suffix("").rglob("results.json")).read_text())
    return results["metrics"]["val"][0]["val/MulticlassAccuracy"][
        "values"
    ], time.monotonic() - started


def feature_error(file: Path) -> float:
    """Compare every tenth of the embeddings that eva wrote with ours."""
    written, encoder = file.with_suffix("") / "embeddings", histopick.encoders.load(file)
    names = pandas.read_csv(written / "manifest.csv")[::10]
    images = (next(file.parent.glob(f"crc/*/{origin}")) for origin in names["origin"])
    tiles = np.stack([as_evas_tile(read_raw(image, None, []).convert("RGB")) for image in images])
    theirs = torch.stack([torch.load(written / name)[0].ravel() for name in names["embeddings"]])
    with torch.no_grad():
        return float((encoder(encoder.normalise(torch.from_numpy(tiles))) - theirs).abs().max())


def by_us(files: list[Path], run: str) -> tuple[list[float], float]:
    started, config = time.monotonic(), {"eva": {"steps": STEPS, "patience": PATIENCE}}
    config["floor"] = False  # eva scores no random weights
    table = histopick.evaluate(
        files, run, None, {"k:eva": files[0].parent / "crc"}, config=config
    ).table
    return table["k_balanced_accuracy"], time.monotonic() - started


if __name__ == "__main__":
    with scratch_home() as folder:
        files = write_inputs(folder)
        theirs = [by_eva(Path(sys.argv[1]).absolute(), file) for file in files]
        report(
            "The largest difference in a feature",
            [max(map(feature_error, files))],
            "",
            at_most=1e-4,
        )
        _, for_one = by_us(files[:1], "one")
        os.environ["HISTOPICK_HOME"] = str(folder / "another")
        ours, for_five = by_us(files, "five")
    means = [np.mean(seeds) for seeds, _ in theirs]
    for noise, (seeds, _), mean, own in zip(NOISES, theirs, means, ours, strict=True):
        title, spread = (
            f"At noise {noise}, ours {own:.4f} differs from {mean:.4f} by",
            np.ptp(seeds),
        )
        report(title, [abs(own - mean)], "", at_most=max(0.005, round(spread, 4)))
    report("Encoders out of order", [(np.argsort(ours) != np.argsort(means)).sum()], "", at_most=0)
    report("eva's time over ours, for one checkpoint", [theirs[0][1] / for_one], at_least=4)
    report("For five", [sum(seconds for _, seconds in theirs) / for_five], at_least=4)
