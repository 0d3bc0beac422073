"""A checkpoint's file, and the epoch that its path suggests."""

import re
from dataclasses import dataclass
from pathlib import Path

from histopick._utils.filenames import EPOCH, number_in, numbers_in, step_in
from histopick.encoders.parts import is_shard_index

_WEIGHTS = re.compile(r".*\.(pth|pt|ckpt|safetensors|pth\.tar)|pytorch_model\.bin", re.I | re.S)
SHARD = re.compile(r".*-\d{5}-of-\d{5}\.(safetensors|bin)")
_TRAINER_STATE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state)(_\d+)?\.pth?|.*_optim_states\.pt", re.I
)


@dataclass(frozen=True)
class CheckpointFile:
    path: Path
    label: str  # what results call it
    is_in_a_cache: bool = False  # so that its path means nothing to the user
    epoch: int | None = None  # of such a file, where it is known
    source: str | None = None  # of an average: a digest of what it was made from

    def epoch_in_name(self) -> int | None:
        if self.is_in_a_cache:
            return self.epoch
        own = number_in(self.path.stem)
        return epoch_of_folder(self.path) if own is None else own

    def step_in_name(self) -> int | None:
        if self.is_in_a_cache:
            return None
        # MAE's `checkpoint-399.pth` counts epochs, and the Trainer's folder of that name steps.
        own = step_in(self.path.stem.removeprefix("checkpoint-"))
        folders = [] if numbers_in(self.path.stem) else self.path.absolute().parents[:2]
        steps = [own, *(step_in(folder.name) for folder in folders)]
        return next((step for step in steps if step is not None), None)

    def has_several_numbers(self) -> bool:
        return not self.is_in_a_cache and len(numbers_in(self.path.stem)) > 1


def is_weights(label: str) -> bool:
    name = label.rpartition("/")[2]
    is_a_part = _TRAINER_STATE.fullmatch(name) or SHARD.fullmatch(name)
    return is_shard_index(Path(name)) or bool(_WEIGHTS.fullmatch(name) and not is_a_part)


def is_features(label: str) -> bool:
    return label.lower().endswith(".npz")


def epoch_of_folder(file: Path) -> int | None:
    """Find the epoch in the name of a file's folder.

    A folder that holds numbered checkpoints is a run's, so the 3 of `exp3` is no epoch.
    """
    folder = file.absolute().parent
    is_alike = is_features if is_features(file.name) else is_weights
    beside = (number_in(path.stem) for path in folder.glob("[!.]*") if is_alike(path.name))
    is_an_epochs = EPOCH.fullmatch(folder.name) or all(number is None for number in beside)
    return number_in(folder.name) if is_an_epochs else None
