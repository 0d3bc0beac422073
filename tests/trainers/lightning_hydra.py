"""Four steps of Lightning under Hydra, with an average of the weights."""

from pathlib import Path

import hydra
import lightning
import torch
from hydra.core.hydra_config import HydraConfig
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging

from tools.fixtures.miniatures import IMAGES, timm_vit


class Learner(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters()
        self.backbone = timm_vit(**config.net).train()

    def training_step(self, images, number):
        return self.backbone(images).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


@hydra.main(version_base=None)
def main(config):
    folder, learner, expected = Path(HydraConfig.get().runtime.output_dir), Learner(config), {}
    saving = ModelCheckpoint(folder / "checkpoints", every_n_train_steps=2, save_top_k=-1)
    keeping = lightning.pytorch.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_: expected.update(student=learner.backbone(IMAGES).detach())
    )
    callbacks = [WeightAveraging(), saving, keeping]
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, callbacks=callbacks)
    trainer.fit(learner, torch.utils.data.DataLoader(IMAGES.repeat(2, 1, 1, 1)))
    expected["teacher"] = learner.backbone(IMAGES).detach()  # it ends with the average
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    main()
