"""A callback for transformers' Trainer."""

import inspect
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch.distributed
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from histopick.client import Client
from histopick.integrations.recorder import Recording

__all__ = ["HistopickCallback"]
LOGGERS = "transformers.integrations"  # those of `report_to`; any other might wait for every rank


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
        self._loggers: list[TrainerCallback] = []

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        # No hook is given the trainer's loggers, so they are taken from the hook's caller.
        callers = (each.frame.f_locals.get("self") for each in inspect.stack(0)[1:3])
        for handler in (each for each in callers if isinstance(each, CallbackHandler)):
            others = [each for each in handler.callbacks if each is not self]
            handler.callbacks = [self, *others]  # the last scores must come before they close
            self._loggers = [each for each in others if type(each).__module__.startswith(LOGGERS)]
        model, whole = parts["model"], StateDictOptions(full_state_dict=True, cpu_offload=True)
        self._recording.start(model, is_rank_0=state.is_world_process_zero)
        # Every rank asks for the weights, since they may be sharded.
        start: Any = None if state.global_step else get_model_state_dict(model, options=whole)
        self._recording.begin([parts.get("train_dataloader"), parts.get("processing_class")], start)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        folder = Path(args.output_dir or "", f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        loss = next((row["loss"] for row in reversed(state.log_history) if "loss" in row), None)
        stop = [self._recording.saved(folder, state.global_step, loss)]
        self._log(self._recording.new_scores(), args, state, parts)
        if self._recording.stop_on_advice and torch.distributed.is_initialized():
            torch.distributed.broadcast_object_list(stop)
        control.should_training_stop |= stop[0]

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        self._log(self._recording.end(wait=True), args, state, parts)

    def _log(
        self,
        scores: list[tuple[int, dict[str, float]]],
        args: TrainingArguments,
        state: TrainerState,
        parts: dict[str, Any],
    ) -> None:
        # Its loggers take any other name for a measure of the training data.
        scores = [(step, {f"eval_{name}": own[name] for name in own}) for step, own in scores]
        state.log_history += (own | {"step": step} for step, own in scores)
        for (step, own), logger in product(scores, self._loggers):
            logger.on_log(
                args, replace(state, global_step=step), TrainerControl(), logs=own, **parts
            )
