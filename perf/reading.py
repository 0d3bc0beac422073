"""The memory that one branch of a large training state takes to read, over that branch's size."""

import sys
from pathlib import Path

import timm
import torch
import torch.distributed.checkpoint as dcp
import transformers

from perf.footprint import peak_megabytes
from tools.fixtures.miniatures import prefixed, timm_vit
from tools.folders import scratch_home
from tools.targets import report

# Each waits at its end, so that its peak is not missed.
READERS = {
    "loading": "import histopick; kept = histopick.encoders.load(path, 'teacher')",
    "storing": "from histopick.checkpoints.checkpoint import read_checkpoint as read; "
    "read(path).save(path.parent / 'stored')",
}
SCRIPT = "import pathlib, sys, time; path = pathlib.Path(sys.argv[1]); {}; time.sleep(0.2)"


def training_state(model: torch.nn.Module) -> dict:
    """Four times the model: both branches, and Adam's two moments."""
    student, teacher, *moments = (
        {key: tensor.clone() for key, tensor in prefixed("backbone.", model).items()}
        for _ in range(4)
    )
    return {"student": student, "teacher": teacher, "optimizer": {"state": moments}, "epoch": 1}


def write(model: torch.nn.Module, folder: Path, is_distributed: bool) -> Path:
    folder.mkdir()
    state = training_state(model)
    if is_distributed:
        dcp.save(state, checkpoint_id=folder, no_dist=True)
        return folder / ".metadata"
    torch.save(state, folder / "checkpoint.pth")
    return folder / "checkpoint.pth"


def main() -> None:
    large = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}
    kinds = {
        "timm's ViT-L": (lambda: timm.create_model("vit_large_patch16_224"), False),
        "the same, distributed": (lambda: timm.create_model("vit_large_patch16_224"), True),
        "transformers' ViT-L": (
            lambda: transformers.Dinov2Model(transformers.Dinov2Config(**large)),
            False,
        ),
    }
    for title, (build, is_distributed) in kinds.items():
        with scratch_home() as folder:
            model = build()
            size = sum(tensor.nbytes for tensor in model.state_dict().values()) / 1e6
            files = [
                write(each, folder / name, is_distributed)
                for name, each in (("tiny", timm_vit()), ("large", model))
            ]
            del model
            for reader, code in READERS.items():
                command = [sys.executable, "-W", "ignore", "-c", SCRIPT.format(code)]
                floor, peak = (peak_megabytes([*command, file]) for file in files)
                ratio = [(peak - floor) / size]
                report(f"{title} ({size:,.0f} MB a branch), {reader}", ratio, at_most=1.3)


if __name__ == "__main__":
    main()
