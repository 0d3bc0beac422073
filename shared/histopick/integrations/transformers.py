"""A callback for transformers' Trainer."""

from pathlib import Path
from typing import Any

import torch.distributed
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from histopick.client import Client
from histopick.integrations.recorder import Recording

__all__ = ["HistopickCallback"]


class HistopickCallback(TrainerCallback):
    """Log the weights that `train` starts from, and each checkpoint that it saves.

        >>> from histopick.integrations.transformers import HistopickCallback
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

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        model, whole = parts["model"], StateDictOptions(full_state_dict=True, cpu_offload=True)
        self._recording.start(model, is_rank_0=state.is_world_process_zero)
        # Every rank asks for the weights, since they may be sharded.
        start: Any = None if state.global_step else get_model_state_dict(model, options=whole)
        self._recording.begin([parts.get("train_dataloader"), parts.get("processing_class")], start)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        folder = Path(args.output_dir or "", f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        stop = [self._recording.saved(folder, state.global_step)]
        if self._recording.stop_on_advice and torch.distributed.is_initialized():
            torch.distributed.broadcast_object_list(stop)
        control.should_training_stop |= stop[0]

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._recording.end(wait=True)
