"""A callback for Lightning."""

from itertools import product
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from histopick.client import Client
from histopick.integrations.recorder import Recording

__all__ = ["HistopickCallback"]
LOSSES = ("train_loss", "train/loss", "loss")  # as logged; failing those, the last batch's


class HistopickCallback(Callback):
    """Log the weights that `fit` starts from, and each checkpoint that it saves.

        >>> from histopick.integrations.lightning import HistopickCallback
        >>> callbacks = [HistopickCallback("luad", benchmarks={"crc": "tiles"})]  # for the Trainer

    Args:
        run: The run's name.
        stop_on_advice: End training, at a save, once histopick advises it.
        client: By default, one for `HISTOPICK_URL` or else for this machine's home.
        suite: The arguments of `Run.set_suite`. Without any, the run keeps the suite that it has.
    """

    def __init__(
        self, run: str, *, stop_on_advice: bool = False, client: Client | None = None, **suite: Any
    ) -> None:
        self._recording = Recording(run, suite, client, stop_on_advice)
        self._loss: Tensor | None = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._recording.start(pl_module, is_rank_0=trainer.is_global_zero)
        save = trainer.save_checkpoint

        # No hook is told of a saved file, and `on_save_checkpoint` is skipped for weights alone.
        def save_and_log(filepath: Any, *arguments: Any, **options: Any) -> None:
            save(filepath, *arguments, **options)
            losses = (trainer.callback_metrics.get(name) for name in LOSSES)
            loss = next((each for each in losses if each is not None), self._loss)
            stop = self._recording.saved(filepath, trainer.global_step, loss)
            _log(trainer, self._recording.new_scores())
            if self._recording.stop_on_advice:
                trainer.should_stop |= trainer.strategy.reduce_boolean_decision(stop, all=False)

        vars(trainer)["save_checkpoint"] = save_and_log

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Every rank asks for the weights, since they may be sharded.
        start = None if trainer.global_step else trainer.strategy.lightning_module_state_dict()
        settings = dict(pl_module.hparams)
        self._recording.begin([trainer.train_dataloader], start, hyper_parameters=settings)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        self._loss = loss.detach() * trainer.accumulate_grad_batches

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        vars(trainer).pop("save_checkpoint", None)
        _log(trainer, self._recording.end(wait=True))

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        vars(trainer).pop("save_checkpoint", None)
        self._recording.end(wait=False)


def _log(trainer: Trainer, scores: list[tuple[int, dict[str, float]]]) -> None:
    for (step, own), logger in product(scores, trainer.loggers):
        logger.log_metrics(own, step)
        logger.save()
