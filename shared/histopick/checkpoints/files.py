"""A checkpoint's files, on disk or on the hub: its shards, its configs, and what its name says."""

import json
import re
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from histopick._utils.environment import check_limit
from histopick._utils.filenames import EPOCH, number_in, numbers_in, step_in
from histopick.errors import InputError
from histopick.schemas.readings import is_features

DCP_METADATA, DCP_SUFFIX = ".metadata", ".distcp"
LIGHTNING_META = "meta.pt"  # all that is no tensor, beside the shards
LIBRARY_CONFIGS = ("config.json", "preprocessor_config.json")  # of timm and transformers
ADAPTER_CONFIG = "adapter_config.json"  # of peft
# Of DINOv2 and DINOv3, Hydra, Lightning and timm's train.py.
TRAINER_CONFIGS = ("config.yaml", ".hydra/config.yaml", "hparams.yaml", "args.yaml")

_WITHIN_A_RUN = re.compile(r"checkpoints?|ckpts?|eval|weights", re.I)
_WEIGHTS = re.compile(
    r".*\.(pth|pt|ckpt|safetensors|pth\.tar)|(pytorch|adapter)_model\.bin", re.I | re.S
)
SHARD = re.compile(r".*-\d{5}-of-\d{5}\.(safetensors|bin)")
_UNFINISHED = re.compile(r".*(\.(tmp|temp|part|partial|bak|old|lock)|~)", re.I | re.S)
_FURTHER_MODEL = re.compile(r"(pytorch_)?model_\d+\.(safetensors|bin)")  # accelerate's
MOST_PICKLE_BYTES = 2**24  # that are looked through for a network
_TRAINER_STATE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|random_states|custom_checkpoint|sampler)(_\d+)?\.\w+"
    r"|.*_optim_states\.pt|training_args\.bin",
    re.I,
)
HUB_PREFIX = "hf:"
HUB_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)


def is_shard_index(path: Path) -> bool:
    return path.name.endswith((".safetensors.index.json", ".bin.index.json"))


def shards_of(path: Path) -> list[Path]:
    """List the files that an index or a distributed checkpoint's metadata stands for."""
    if path.name == DCP_METADATA:
        return sorted([*path.parent.glob(f"*{DCP_SUFFIX}"), *path.parent.glob(LIGHTNING_META)])
    if not is_shard_index(path):
        return []
    try:
        names = sorted({*json.loads(path.read_bytes())["weight_map"].values()})
        shards = [path.with_name(name) for name in names]
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise InputError(f"{path.name} does not list its shards. Copy it again.") from None
    return [part_beside(path, shard.name) for shard in shards]


def part_beside(path: Path, name: str) -> Path:
    if not (part := path.with_name(name)).is_file():
        raise InputError(f"its shard {name} is missing. Copy the whole folder.")
    return part


def library_configs(path: Path) -> list[Path]:
    return [file for name in LIBRARY_CONFIGS if (file := path.with_name(name)).is_file()]


def trainer_configs(path: Path) -> list[Path]:
    """Find the configs beside it, or atop the run whose `checkpoints/` or `eval/` has it."""
    folders, is_a_folder = path.absolute().parents, path.name == DCP_METADATA
    for level, folder in enumerate(folders[: 3 + is_a_folder]):
        if found := [file for name in TRAINER_CONFIGS if (file := folder / name).is_file()]:
            return found
        is_its_own = level < is_a_folder or (
            level == is_a_folder and numbers_in(folder.name) and not numbers_in(path.stem)
        )
        if not (is_its_own or _WITHIN_A_RUN.fullmatch(folder.name)):
            break
    return []


def check_size(path: Path) -> None:
    """Refuse a file that is too large, before torch is imported, which takes seconds."""
    for part in (path, *shards_of(path)):
        check_limit("max_checkpoint_bytes", part.stat().st_size, part)


def configs_of(path: Path) -> list[Path]:
    adapters = [file for file in [path.with_name(ADAPTER_CONFIG)] if file.is_file()]
    return [*library_configs(path), *trainer_configs(path), *adapters]


def parts_of(path: Path) -> list[Path]:
    return [path, *shards_of(path), *configs_of(path)]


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
        own = number_in(stem_of(self.path))
        return epoch_of_folder(self.path) if own is None else own

    def step_in_name(self) -> int | None:
        if self.is_in_a_cache:
            return None
        # MAE's `checkpoint-399.pth` counts epochs, and the Trainer's folder of that name steps.
        own = step_in(stem_of(self.path).removeprefix("checkpoint-"))
        folders = [] if numbers_in(stem_of(self.path)) else self.path.absolute().parents[:2]
        steps = [own, *(step_in(folder.name) for folder in folders)]
        return next((step for step in steps if step is not None), None)

    def has_several_numbers(self) -> bool:
        return not self.is_in_a_cache and len(numbers_in(stem_of(self.path))) > 1


def stem_of(path: Path) -> str:
    """Return a file's name without its suffix, unless that is its number, as in `checkpoint.10`."""
    return path.name if re.fullmatch(r"\.\d+|\.[a-z]+-\d+", path.suffix) else path.stem


def is_weights(label: str) -> bool:
    name = label.rpartition("/")[2]
    is_a_part = _TRAINER_STATE.fullmatch(name) or SHARD.fullmatch(name)
    return is_shard_index(Path(name)) or bool(_WEIGHTS.fullmatch(name) and not is_a_part)


def is_a_checkpoint(path: Path) -> bool:
    """Tell a file that stands for a model from the others that its trainer saves beside it."""
    further = _FURTHER_MODEL.fullmatch(path.name)
    if further and any(path.parent.glob("random_states_*.pkl")):
        return False
    if path.name == LIGHTNING_META and any(path.parent.glob(f"*{DCP_SUFFIX}")):
        return False
    if is_weights(path.name):
        return True
    patterns = _TRAINER_STATE, SHARD, _UNFINISHED
    if path.suffix == DCP_SUFFIX or any(pattern.fullmatch(path.name) for pattern in patterns):
        return False
    try:
        return _holds_a_network(path, path.stat().st_mtime_ns)
    except OSError:
        return False


@lru_cache(maxsize=10_000)  # a watched folder is looked through every few seconds
def _holds_a_network(path: Path, modified: int) -> bool:
    """Look for layers' weights among the names in a file of safetensors or `torch.save`."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start, names = file.read(16), b""
        if start[8:10] == b'{"' or start.startswith(b"\x80\x02\x8a\nl\xfc"):  # or torch before 1.6
            names = file.read(MOST_PICKLE_BYTES)
        elif start.startswith(b"PK"):
            with suppress(Exception), zipfile.ZipFile(file) as archive:  # which raises many types
                pickled = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
                names = archive.open(pickled).read(MOST_PICKLE_BYTES)
    return b".weight" in names and (b"_rebuild_tensor" in names or b"data_offsets" in names)


def epoch_of_folder(file: Path) -> int | None:
    """Find the epoch in the name of a file's folder.

    A folder that holds numbered checkpoints is a run's, so the 3 of `exp3` is no epoch.
    """
    folder = file.absolute().parent
    numbered = (path for path in folder.glob("[!.]*") if number_in(stem_of(path)) is not None)
    has_others = any(
        is_features(path.name) if is_features(file.name) else is_a_checkpoint(path)
        for path in numbered
    )
    is_an_epochs = EPOCH.fullmatch(folder.name) or not has_others
    return number_in(folder.name) if is_an_epochs else None


def download(repository: str) -> Path:
    for weights in HUB_WEIGHTS:
        shards = weights.removesuffix(".index.json").replace(".", "-*-of-*.")
        patterns = [weights, shards] if weights.endswith(".json") else [weights]
        folder = _snapshot(repository, *patterns)
        if (folder / weights).is_file():
            return folder / weights
    raise InputError(f"{HUB_PREFIX}{repository} has no model.safetensors or pytorch_model.bin.")


def download_configs(repository: str) -> Path:
    """Download a model's configs, and return the place of its `config.json`."""
    return _snapshot(repository) / LIBRARY_CONFIGS[0]


def _snapshot(repository: str, *patterns: str) -> Path:
    from huggingface_hub import errors, snapshot_download

    name = HUB_PREFIX + repository
    try:
        return Path(snapshot_download(repository, allow_patterns=[*LIBRARY_CONFIGS, *patterns]))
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
