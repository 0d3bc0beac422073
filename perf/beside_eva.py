"""An added checkpoint beside kaiko-eva's `predict_fit`, with its CRC settings and one seed."""

import os
import subprocess
import sys
from pathlib import Path

import yaml

import histopick
from perf.sweep import MODEL, TILES, adding_checkpoints, new_checkpoint
from perf.timing import ratios
from tools.fixtures.miniatures import write_class_folders
from tools.folders import scratch_home
from tools.targets import report

ROUNDS = 2
CLASSES = ["ADI", "BACK", "DEB", "LYM", "MUC", "MUS", "NORM", "STR", "TUM"]
ANY_SIZE = """
from eva.vision.data.datasets import CRC

class AnySize(CRC):
    def validate(self): pass
"""


def made(class_path: str, **init_args: object) -> dict[str, object]:
    return {"class_path": class_path, "init_args": init_args}


def configuration(tiles: Path, checkpoint: Path) -> dict[str, object]:
    output, splits = str(checkpoint.with_suffix("")), ("train", "val")
    best = {"monitor": "val/MulticlassAccuracy", "mode": "max"}
    backbone = made(
        "eva.vision.models.wrappers.TimmModel",
        model_name=MODEL,
        checkpoint_path=str(checkpoint),
        model_kwargs={"num_classes": 0},
    )
    callbacks = [
        made("lightning.pytorch.callbacks.ModelCheckpoint", filename="best", **best),
        made("lightning.pytorch.callbacks.EarlyStopping", patience=7, **best),
        made(
            "eva.callbacks.ClassificationEmbeddingsWriter",
            output_dir=f"{output}/embeddings",
            dataloader_idx_map=dict(enumerate(splits)),
            backbone=backbone,
        ),
    ]
    resize = made("eva.vision.data.transforms.common.ResizeAndCrop", size=224)
    stored = {"root": f"{output}/embeddings", "manifest_file": "manifest.csv"}
    datasets = {
        s: made("eva.datasets.EmbeddingsClassificationDataset", split=s, **stored) for s in splits
    }
    datasets["predict"] = [
        made("any_size.AnySize", root=str(tiles), split=s, transforms=resize) for s in splits
    ]
    loader = {"batch_size": 256, "num_workers": 1}  # more workers only slow it on few cores
    return {
        "trainer": made(
            "eva.Trainer", n_runs=1, default_root_dir=output, max_steps=12500, callbacks=callbacks
        ),
        "model": made(
            "eva.HeadModule",
            head=made("torch.nn.Linear", in_features=384, out_features=len(CLASSES)),
            criterion="torch.nn.CrossEntropyLoss",
            optimizer=made("torch.optim.AdamW", lr=3e-4),
            metrics={
                "common": [
                    made("eva.metrics.AverageLoss"),
                    made("eva.metrics.MulticlassClassificationMetrics", num_classes=len(CLASSES)),
                ]
            },
        ),
        "data": made(
            "eva.DataModule",
            datasets=datasets,
            dataloaders={
                "train": loader | {"shuffle": True},
                "val": loader,
                "predict": loader | {"batch_size": 64},
            },
        ),
    }


def main(program: Path) -> None:
    with scratch_home() as folder, histopick.Client() as client:
        for seed, (name, share) in enumerate(
            {"NCT-CRC-HE-100K": 0.8, "CRC-VAL-HE-7K": 0.2}.items()
        ):
            counts = dict.fromkeys(CLASSES, round(TILES * share / len(CLASSES)))
            write_class_folders(folder / "crc" / name, counts, seed, ".tif", (224, 224))
        for file in list(folder.glob("crc/CRC-VAL-HE-7K/*/*")):  # eva keys embeddings by name
            file.rename(file.with_stem(f"val-{file.stem}"))
        (folder / "any_size.py").write_text(ANY_SIZE)
        checkpoints = iter([new_checkpoint(folder) for _ in range(ROUNDS)])

        def eva() -> None:
            (folder / "eva.yaml").write_text(
                yaml.safe_dump(configuration(folder / "crc", next(checkpoints)))
            )
            done = subprocess.run(
                [program, "predict_fit", "--config", "eva.yaml"],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": str(folder)},
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, done.stderr[-3000:]

        add = adding_checkpoints(client, folder, folder / "crc")
        report("eva, over an added checkpoint", ratios(eva, add, ROUNDS), at_least=2)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
