"""A checkpoint's file, and the epoch that its path suggests."""

import re
from dataclasses import dataclass
from pathlib import Path

from histopick.filenames import EPOCH, number_in, numbers_in

_WEIGHTS = re.compile(r".*\.(pth|pt|ckpt|safetensors|pth\.tar)|pytorch_model\.bin", re.I)
_TRAINER_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state)(_\d+)?\.pth?", re.I)


@dataclass(frozen=True)
class CheckpointFile:
    path: Path
    label: str  # what results call it
    is_in_a_cache: bool = False  # so that its path means nothing to the user
    epoch: int | None = None  # of such a file, where it is known

    def epoch_in_name(self) -> int | None:
        if self.is_in_a_cache:
            return self.epoch
        own = number_in(self.path.stem)
        return epoch_of_folder(self.path) if own is None else own

    def has_several_numbers(self) -> bool:
        return not self.is_in_a_cache and len(numbers_in(self.path.stem)) > 1


def is_weights(label: str) -> bool:
    name = label.rpartition("/")[2]
    return bool(_WEIGHTS.fullmatch(name)) and not _TRAINER_STATE.fullmatch(name)


def epoch_of_folder(file: Path) -> int | None:
    """A folder that holds numbered checkpoints is a run's, so the 3 of `exp3` is no epoch."""
    folder = file.absolute().parent
    beside = (number_in(path.stem) for path in folder.glob("[!.]*") if is_weights(path.name))
    is_an_epochs = EPOCH.fullmatch(folder.name) or all(number is None for number in beside)
    return number_in(folder.name) if is_an_epochs else None
