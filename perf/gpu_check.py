"""Prove and time every CUDA path on generated data, and write the figures to one file.

`--small` is for the pretend GPU of the tests, where the times mean nothing.
"""

import argparse
import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import timm
import torch
import torch.nn.functional as F

import histopick
from histopick.datasets import synthetic
from histopick.encoders.embedding import CPU, Embedder, best_device
from histopick.methods.classifier import knn_labels
from histopick.methods.slide import slide_probe
from histopick.schemas.datasets import Index
from histopick.schemas.settings import SlideSettings
from histopick.schemas.training import TrainSettings
from histopick.training.learner import Learner
from perf.timing import seconds
from tools.fixtures.miniatures import TINY_MISO, TINY_TRAINING, write_class_folders, write_toml

T = TypeVar("T")
Figures = dict[str, Any]

HISTOPICK = [sys.executable, "-m", "histopick_cli"]


@dataclass
class Checks:
    """Each gives figures, and raises if a result is wrong. `met` is of a target for an H100."""

    folder: Path
    small: bool

    def sweep(self) -> Figures:
        """It comes first, while this process holds nothing on the GPU."""
        tiles = dict.fromkeys("abcd", self.sized(5000, 10))
        tiles = write_class_folders(self.folder / "many", tiles)
        self.command("dataset", "add", "many", tiles)
        state = self.large_model().state_dict()
        for epoch in range(self.sized(4, 2)):
            state["cls_token"] += 0.01
            torch.save(state, self.made("run") / f"epoch{epoch}.pth")
        config = write_toml(
            self.folder / "sweep.toml", lidar=self.sized({}, {"tiles": 4, "views": 2})
        )
        sweep = ["evaluate", self.folder / "run", "--tiles", "many", "--benchmark", "b=many"]
        query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms", "200"]
        first = (os.environ.get("CUDA_VISIBLE_DEVICES") or "0").split(",")[0]
        sampler = self.sized(["nvidia-smi", "-i", first, *query], ["echo", "1"])
        with subprocess.Popen(sampler, stdout=subprocess.PIPE, text=True) as sampling:
            try:
                taken = seconds(
                    lambda: self.command(*sweep, "--config", config, "--in-place", "--devices", "0")
                )
            finally:
                sampling.terminate()
            load = np.array(sampling.stdout.read().split(), float) / 100
        used = np.flatnonzero(load)
        busy = float(load[used[0] : used[-1] + 1].mean())
        return {
            "seconds": taken,
            "busy": busy,
            "busy_with_start": float(load.mean()),
            "met": busy >= 0.85,
        }

    def embedding(self) -> Figures:
        model, count = self.large_model(), self.sized(2000, 4)
        torch.save(model.state_dict(), file := self.folder / "large.pth")
        embedder = Embedder(histopick.encoders.load(file), "float16")
        tiles = np.random.default_rng(0).integers(256, size=(count, 224, 224, 3), dtype=np.uint8)
        images = embedder.encoder.normalise(torch.from_numpy(tiles)).half().to(best_device())
        model.half().to(best_device())

        @torch.no_grad()
        def bare() -> torch.Tensor:
            return torch.cat([model(batch) for batch in images.split(250)]).float().cpu()

        def ours() -> torch.Tensor:
            return torch.from_numpy(embedder.class_tokens(tiles))

        likeness = F.cosine_similarity(ours(), bare()).min().item()
        assert likeness > 0.999, likeness
        ratio = statistics.median(seconds(ours) / seconds(bare) for _ in range(3))
        figures = {"tiles_a_second": count / seconds(ours), "time_over_timms": ratio}
        return figures | {"least_cosine": likeness, "met": ratio <= 1.1}

    def full_memory(self) -> Figures:
        embedder = Embedder(histopick.encoders.load(self.weights), "float32")
        tiles = np.random.default_rng(0).integers(
            256, size=(self.sized(250, 2), 224, 224, 3), dtype=np.uint8
        )
        expected = embedder.class_tokens(tiles)
        torch.cuda.empty_cache()
        room = torch.cuda.memory_reserved() + 300 * 2**20
        torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
        try:
            np.testing.assert_allclose(embedder.class_tokens(tiles), expected, atol=1e-3)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert self.small or embedder.batch_tiles < 250, "the batch was not halved"
        return {"batch_in_300_mb": embedder.batch_tiles}

    def float16_scores(self) -> Figures:
        """The noise is the spread of float32's scores over the seed of the splits and views."""
        tiles = synthetic.write_class_folders(self.folder / "tissues", self.sized(150, 5), 0)

        def scores(precision: str, seed: int = 0) -> dict[str, float]:
            config = {"precision": precision, "seed": seed, "repeats": 2}
            config |= {"lidar": {"tiles": self.sized(200, 4), "views": 4}}
            return histopick.measure(self.weights, tiles, {"b": tiles}, config=config)

        half, full = scores("float16"), [scores("float32", n) for n in range(self.sized(4, 2))]
        names = ("rankme", "alpha_req", "lidar", "b_f1")
        shifts = {name: abs(half[name] - full[0][name]) for name in names}
        # Two of the rank metrics draw nothing, and are held to 1%.
        noise = {
            n: max(2 * float(np.std([f[n] for f in full], ddof=1)), abs(full[0][n]) / 100)
            for n in names
        }
        return {"shift": shifts, "noise": noise, "met": all(shifts[n] <= noise[n] for n in names)}

    def neighbours(self) -> Figures:
        random, count = np.random.default_rng(0), self.sized(80_000, 200)
        features = random.normal(size=(count, self.sized(1024, 8))).astype(np.float32)
        labels, test = random.integers(9, size=count), features[: count // 4] + 0.5
        found = knn_labels(features, labels, test, best_device())
        alike = (found[:200] == knn_labels(features, labels, test[:200], CPU)).mean()
        assert alike > 0.99, alike
        return {"seconds": seconds(lambda: knn_labels(features, labels, test, best_device()))}

    def slide_head(self) -> Figures:
        random, labels = np.random.default_rng(0), np.arange(self.sized(60, 16)) % 2
        shape = self.sized((4000, 384), (6, 8))
        bags = [random.normal(label, 1, shape).astype(np.float16) for label in labels]
        index = Index(paths=[""] * len(bags), labels=[*map(str, labels)])
        settings = SlideSettings(splits=2, epochs=self.sized(10, 2), weight_decays=[1e-3])
        auc = slide_probe(bags, index, settings, 0, device=best_device())[0].scores["auc"]
        assert auc > 0.9, auc
        return {"auc": auc}

    def decoders(self) -> Figures:
        data = synthetic.write_images_and_masks(self.folder / "nuclei", self.sized(40, 1), 0)
        paper = {
            "paper": self.sized({"epochs": 8}, {"epochs": 1, "width": 2}),
            "crop": self.sized(None, 32),
        }
        light = {"decoder": "light", "light": self.sized({}, {"steps": 2, "width": 4, "zoom": 1})}
        figures = {}
        for name, settings in {
            "light": light,
            "paper_mixed": paper,
            "paper_float32": paper | {"mixed_precision": False},
        }.items():
            started = time.perf_counter()
            scores = histopick.measure(self.weights, None, {"n": data}, config={"nuclei": settings})
            figures[name] = {"aji": scores["n_aji"], "seconds": time.perf_counter() - started}
            assert 0 <= scores["n_aji"] <= 1
        return figures

    def dino(self) -> Figures:
        settings = TrainSettings.checked(
            self.sized({"model": "vit_small", "batch": 64}, TINY_TRAINING)
        )
        sizes = [
            (2, settings.crops.global_size),
            (settings.crops.local_count, settings.crops.local_size),
        ]
        crops = [
            torch.randint(256, (n, settings.batch, s, s, 3), dtype=torch.uint8) for n, s in sizes
        ]
        learner, steps = Learner(settings, 100), self.sized(20, 1)
        assert (learner.device.type, learner.dtype) == ("cuda", torch.float16)
        learner.learn(crops)
        taken = seconds(lambda: [learner.learn(crops) for _ in range(steps)])
        learner.save(state := self.folder / "state")
        (resumed := Learner(settings, 100)).load(state)
        resumed.learn(crops)
        assert np.isfinite(resumed.losses).all()
        assert resumed.step == steps + 2
        return {"tiles_a_second": steps * settings.batch / taken}

    def nccl(self) -> Figures:
        processes = min(2, torch.cuda.device_count())
        tiles = write_class_folders(self.folder / "few")
        config = write_toml(self.folder / "train.toml", train=TINY_TRAINING | {"loaders": 1})
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
        train = ["train", "--run", "nccl", "--tiles", tiles, "--config", config]
        self.command(*train, prefix=[*torchrun, f"--nproc-per-node={processes}", "--"])
        return {"processes": processes}

    def miso(self) -> Figures:
        config = self.sized({"epochs": 1}, TINY_MISO | {"shapes": 2})
        card = histopick.miso.run("EVP", profile="quick", config=config)
        assert np.isfinite(card.losses).all()
        return {"image_auroc": card.image.auroc}

    @cached_property
    def weights(self) -> Path:
        torch.manual_seed(0)
        model = (
            self.large_model()
            if self.small
            else timm.create_model("vit_small_patch16_224", num_classes=0)
        )
        torch.save(model.state_dict(), file := self.folder / "small.pth")
        return file

    def large_model(self) -> torch.nn.Module:
        shape = self.sized({}, {"patch_size": 32, "embed_dim": 64, "depth": 2, "num_heads": 1})
        return timm.create_model("vit_large_patch16_224", num_classes=0, **shape).eval()

    def sized(self, full: T, small: T) -> T:
        return small if self.small else full

    def made(self, name: str) -> Path:
        (self.folder / name).mkdir(exist_ok=True)
        return self.folder / name

    def command(self, *arguments: object, prefix: Sequence[object] = ()) -> Any:
        done = subprocess.run(
            [*prefix, *HISTOPICK, *map(str, arguments)], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-2000:]


CHECKS = (
    *("sweep", "embedding", "full_memory", "float16_scores", "neighbours"),
    *("slide_head", "decoders", "dino", "nccl", "miso"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--skip", nargs="*", default=[], choices=CHECKS)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU.")
    logging.getLogger("histopick").setLevel(logging.ERROR)
    figures = {"torch": torch.__version__, "cores": len(os.sched_getaffinity(0))}
    with tempfile.TemporaryDirectory() as folder:
        os.environ.pop("HISTOPICK_URL", None)
        os.environ |= {"HISTOPICK_HOME": f"{folder}/home", "HISTOPICK_DEFAULT_POOL": "gpu"}
        checks = Checks(Path(folder), arguments.small)
        for name in (name for name in CHECKS if name not in arguments.skip):
            started = time.perf_counter()
            try:
                figures[name] = getattr(checks, name)()
            except Exception:
                figures[name] = {"failed": traceback.format_exc()}
            figures[name]["check_seconds"] = round(time.perf_counter() - started, 1)
            figures["gpu"] = torch.cuda.get_device_properties(0).name
            print(name, figures[name].get("failed") or json.dumps(figures[name]), flush=True)
            arguments.output.write_text(json.dumps(figures, indent=2))
    failed = [name for name in CHECKS if "failed" in figures.get(name, {})]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main()
