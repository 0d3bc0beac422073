"""Find the checkpoint files that a user means, and what their names and logs say."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from histopick.errors import HistopickError, InputError, from_os_error, some
from histopick.filenames import EPOCH, number_in, numbers_in
from histopick.files import walk
from histopick.schemas.selections import AliasName, TableOptions

HUB_PREFIX, RANDOM_PREFIX = "hf:", "random:"
CONFIG_FILES = ("config.json", "preprocessor_config.json")
_ALIASES = (*get_args(AliasName), "final")
STORED = re.compile(rf"(.+)@({'|'.join(_ALIASES)}|[0-9]{{1,15}})", re.S)

_HUB_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_WEIGHTS = re.compile(r".*\.(pth|pt|ckpt|safetensors|pth\.tar)|pytorch_model\.bin", re.I)
_TRAINER_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state)(_\d+)?\.pth?", re.I)
_SHARD = re.compile(r"model_.*\.rank_\d+\.pth", re.I)

PathLike = str | os.PathLike[str]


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
        return _epoch_of_folder(self.path) if own is None else own

    def has_several_numbers(self) -> bool:
        return not self.is_in_a_cache and len(numbers_in(self.path.stem)) > 1


Resolver = Callable[[str, str], CheckpointFile]  # given the two halves of `RUN@PICK`


def _in_default_registry(run: str, which: str) -> CheckpointFile:
    from histopick.client import Client  # which imports this module
    from histopick.client.aliases import stored_checkpoint

    with Client() as client:
        return stored_checkpoint(client.api, run, which)


def find_checkpoints(
    sources: Iterable[PathLike], resolve: Resolver = _in_default_registry
) -> list[CheckpointFile]:
    """Files, everything below folders, and `hf:`, `random:` and `RUN@` names, in natural order."""
    found = {f.path.absolute(): f for source in sources for f in _find(os.fspath(source), resolve)}
    files = list(found.values())
    if len({file.label for file in files}) < len(files):
        common = os.path.commonpath(list(found))
        files = [
            replace(f, label=f.label if f.is_in_a_cache else p.relative_to(common).as_posix())
            for p, f in found.items()
        ]
    # Numbered files come first, so they name an epoch that `checkpoint.pth` repeats.
    return sorted(files, key=lambda file: (file.epoch_in_name() is None, _natural(file.label)))


def find_one_checkpoint(
    source: PathLike, resolve: Resolver = _in_default_registry
) -> CheckpointFile:
    files = find_checkpoints([source], resolve)
    if len(files) > 1:
        labels = some(file.label for file in files)
        raise InputError(f"{source} holds {len(files)} checkpoints ({labels}). Name one.")
    return files[0]


def losses_in_dino_log(folder: Path) -> dict[int, float]:
    """Training loss by stored epoch, which in DINO is one more than the epoch in its log."""
    from histopick.tables.reading import read_table

    try:
        log = read_table(folder / "log.txt", TableOptions()).to_columns()
    except HistopickError:
        return {}  # the loss is only shown, so a missing or foreign log is no reason to stop
    losses = zip(log["epoch"], log.get("train_loss", []), strict=False)
    return {int(e) + 1: loss for e, loss in losses if e is not None and loss is not None}


def _find(source: str, resolve: Resolver) -> list[CheckpointFile]:
    if source.startswith(HUB_PREFIX):
        return [CheckpointFile(_download(source.removeprefix(HUB_PREFIX)), source, True)]
    if source.startswith(RANDOM_PREFIX):
        from histopick.encoders.baseline import random_weights  # brings torch

        like = source.removeprefix(RANDOM_PREFIX)
        return [CheckpointFile(random_weights(like), RANDOM_PREFIX + Path(like).name, True)]
    path = Path(source).expanduser()
    if (stored := STORED.fullmatch(source)) and not path.exists():
        return [resolve(*stored.groups())]
    if "@" in path.name and not path.exists():
        raise InputError(
            f"{source} is no file. After a run's @ comes {', '.join(_ALIASES)} or an epoch."
        )
    try:
        if path.is_file():
            # `epoch5/model.pth` is told from its neighbours by its folder.
            by_folder = number_in(path.stem) is None and _epoch_of_folder(path) is not None
            label = f"{path.absolute().parent.name}/{path.name}" if by_folder else path.name
            files = [CheckpointFile(path, label)]
        else:
            labels = filter(_is_weights, walk(path))
            files = [CheckpointFile(path / n, n) for n in labels if not _is_hub_twin(path / n)]
    except OSError as error:
        raise from_os_error(error) from None
    whole = [file for file in files if not _SHARD.fullmatch(file.path.name)]
    if files and not whole:
        raise InputError(
            f"{files[0].path} is one shard of a DINOv2 model. "
            "Use eval/training_<iteration>/teacher_checkpoint.pth instead."
        )
    if not files:
        raise InputError(
            f"{path} holds no checkpoint. Give a folder of .pth, .pt, .ckpt or .safetensors files."
        )
    return whole


def _is_weights(label: str) -> bool:
    name = label.rpartition("/")[2]
    return bool(_WEIGHTS.fullmatch(name)) and not _TRAINER_STATE.fullmatch(name)


def _is_hub_twin(path: Path) -> bool:
    """A clone from the hub holds its weights in both formats."""
    return path.name == _HUB_WEIGHTS[1] and path.with_name(_HUB_WEIGHTS[0]).exists()


def _epoch_of_folder(file: Path) -> int | None:
    """A folder that holds numbered checkpoints is a run's, so the 3 of `exp3` is no epoch."""
    folder = file.absolute().parent
    beside = (number_in(path.stem) for path in folder.glob("[!.]*") if _is_weights(path.name))
    is_an_epochs = EPOCH.fullmatch(folder.name) or all(number is None for number in beside)
    return number_in(folder.name) if is_an_epochs else None


def _natural(label: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", label)]


def _download(repository: str) -> Path:
    from huggingface_hub import errors, snapshot_download

    name = HUB_PREFIX + repository
    try:
        for weights in _HUB_WEIGHTS:
            folder = Path(snapshot_download(repository, allow_patterns=[*CONFIG_FILES, weights]))
            if (folder / weights).is_file():
                return folder / weights
    except errors.GatedRepoError:
        raise InputError(
            f"{name} is gated. Request access on its Hugging Face page, then set HF_TOKEN."
        ) from None
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        raise InputError(
            f"{name} is not on the Hugging Face hub. Check the spelling (hf:OWNER/NAME), "
            "and set HF_TOKEN if it is private."
        ) from None
    except Exception as error:  # each of the hub's transports has its own
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{name} could not be downloaded ({cause}). "
            "Check the network and the space for HF_HOME, or give a folder that holds it."
        ) from None
    raise InputError(f"{name} has no {' or '.join(_HUB_WEIGHTS)}.")
