"""The memory that averaging ten ViT-B checkpoints takes, over one model's size."""

import sys
from pathlib import Path

import timm
import torch

from perf.footprint import peak_megabytes
from tools.fixtures.miniatures import saved, timm_vit
from tools.folders import scratch_home
from tools.targets import report

SCRIPT = "import histopick, sys, time; kept = histopick.encoders.load(sys.argv[1]); time.sleep(0.2)"


def average_of(model: torch.nn.Module, folder: Path) -> str:
    files = []
    for epoch in range(10):
        model.cls_token.data += 0.01
        files.append(saved(folder, model.state_dict(), f"{epoch}.pth"))
    return "avg:" + ",".join(map(str, files))


if __name__ == "__main__":
    with scratch_home() as folder:
        model = timm.create_model("vit_base_patch16_224", num_classes=0)
        size = sum(tensor.nbytes for tensor in model.state_dict().values()) / 1e6
        floor, peak = (
            peak_megabytes([sys.executable, "-c", SCRIPT, average_of(each, folder / name)])
            for name, each in (("tiny", timm_vit()), ("large", model))
        )
        report(f"Averaging ten of {size:,.0f} MB", [(peak - floor) / size], at_most=2.5)
