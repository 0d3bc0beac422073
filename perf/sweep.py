"""An added ViT-S/16 checkpoint, from its file to its scores, beside bare forward passes."""

import itertools
from collections.abc import Callable
from pathlib import Path

import timm
import torch

import histopick
from perf.timing import ratios, seconds
from tools.fixtures.miniatures import write_class_folders
from tools.folders import scratch_home
from tools.targets import report

MODEL, TILES, ROUNDS = "vit_small_patch16_224", 1000, 3
_epochs = itertools.count()


def new_checkpoint(folder: Path) -> Path:
    model = timm.create_model(MODEL, num_classes=0)
    torch.save(model.state_dict(), file := folder / f"{next(_epochs)}.pth")
    return file


def adding_checkpoints(
    client: histopick.Client, folder: Path, tiles: Path, precision: str = "float32"
) -> Callable[[], None]:
    """Each call evaluates new weights, on a warm worker."""
    run, config = client.run(precision), {"precision": precision, "floor": False}
    run.set_suite(tiles, {"tiles": tiles}, rank_metrics=["rankme", "alpha_req"], config=config)
    files = iter([new_checkpoint(folder) for _ in range(1 + 2 * ROUNDS)])

    def add() -> None:
        run.log_checkpoint(next(files))
        run.wait()
        assert None not in run.metrics()["tiles_f1"]

    add()
    return add


def forward(model: torch.nn.Module, images: torch.Tensor, batch: int) -> None:
    with torch.inference_mode():
        for chunk in images.split(batch):
            model(chunk)


def has_bfloat16() -> bool:
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(
        Path("/proc/cpuinfo").read_text().split()
    )


def main() -> None:
    with scratch_home() as folder, histopick.Client() as client:
        tiles = write_class_folders(folder / "tiles", dict.fromkeys("abcdefgh", TILES // 8))
        add = adding_checkpoints(client, folder, tiles)
        model = timm.create_model(MODEL, num_classes=0).eval()
        images = torch.randn(TILES, 3, 224, 224)
        forward(model, images[:8], 8)
        batch = min((4, 8, 16, 64), key=lambda b: seconds(lambda: forward(model, images[:64], b)))
        measured = ratios(add, lambda: forward(model, images, batch), ROUNDS)
        report(f"An added checkpoint, over timm at its best batch ({batch})", measured, at_most=1.1)
        if has_bfloat16():
            measured = ratios(add, adding_checkpoints(client, folder, tiles, "bfloat16"), ROUNDS)
            report("The same in float32, over bfloat16", measured, at_least=2)
        else:
            print("bfloat16 is not timed: this CPU has no instructions for it.")


if __name__ == "__main__":
    main()
