"""Both trainers save every second step, and keep only their last checkpoint."""

import os
import sys
from pathlib import Path

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

import histopick
from tools.fixtures.miniatures import IMAGES, timm_vit


class Learner(lightning.LightningModule):
    def __init__(self, shape):
        super().__init__()
        self.backbone = timm_vit(**shape).train()
        self.features = {0: self.backbone(IMAGES).detach()}

    def training_step(self, images, number):
        return self.backbone(images).square().mean()

    def on_save_checkpoint(self, checkpoint):
        self.features[self.global_step] = self.backbone(IMAGES).detach()

    def configure_model(self):
        if self.device_mesh:
            fully_shard(self.backbone, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def fit_lightning(folder, callback, steps, shape=None, collate=None, **options):
    saving = ModelCheckpoint(folder, every_n_train_steps=2, save_last=True, save_weights_only=True)
    options = {"accelerator": "cpu", "logger": False} | options
    trainer = lightning.Trainer(max_steps=steps, callbacks=[callback, saving], **options)
    trainer.fit(
        learner := Learner(shape or {}),
        torch.utils.data.DataLoader(IMAGES.repeat(10, 1, 1, 1), collate_fn=collate),
    )
    return learner.features


def train_transformers(folder, callback, steps, report_to="none"):
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 32}
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(**shape, intermediate_size=32)
    )
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        save_steps=2,
        save_total_limit=1,
        learning_rate=0.01,
        per_device_train_batch_size=1,
        use_cpu=True,
        report_to=report_to,
        logging_steps=1,
    )
    data = [{"pixel_values": IMAGES[n % 2], "labels": n % 2} for n in range(20)]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback])
    trainer.train()
    return trainer


if __name__ == "__main__":
    folder, integrations = Path(sys.argv[1]), histopick.integrations
    callback = integrations.lightning.HistopickCallback("lightning", stop_on_advice=True)
    saved = fit_lightning(folder / "lightning", callback, 8, strategy="ddp", devices=2)
    sharded = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    callback = integrations.lightning.HistopickCallback("sharded", benchmarks={"crc": sys.argv[2]})
    torch.save(
        fit_lightning(folder / "sharded", callback, 2, strategy=sharded, devices=2),
        folder / f"features{os.environ['RANK']}",
    )
    callback = integrations.transformers.HistopickCallback("transformers", stop_on_advice=True)
    trainer = train_transformers(folder / "transformers", callback, 8)
    (folder / f"rank{os.environ['RANK']}").write_text(f"{max(saved)} {trainer.state.global_step}")
