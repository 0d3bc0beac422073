"""The files that make up one checkpoint: its shards, and the configs that describe it."""

import json
import re
from pathlib import Path

from histopick._utils.environment import check_limit
from histopick._utils.filenames import numbers_in
from histopick.errors import InputError

DCP_METADATA, DCP_SUFFIX = ".metadata", ".distcp"
LIBRARY_CONFIGS = ("config.json", "preprocessor_config.json")  # of timm and transformers
# Of DINOv2 and DINOv3, Hydra, Lightning and timm's train.py.
TRAINER_CONFIGS = ("config.yaml", ".hydra/config.yaml", "hparams.yaml", "args.yaml")

_WITHIN_A_RUN = re.compile(r"checkpoints?|ckpts?|eval|weights", re.I)


def is_shard_index(path: Path) -> bool:
    return path.name.endswith((".safetensors.index.json", ".bin.index.json"))


def shards_of(path: Path) -> list[Path]:
    """List the files that an index or a distributed checkpoint's metadata stands for."""
    if path.name == DCP_METADATA:
        return sorted(path.parent.glob(f"*{DCP_SUFFIX}"))
    if not is_shard_index(path):
        return []
    try:
        names = sorted({*json.loads(path.read_bytes())["weight_map"].values()})
        shards = [path.with_name(name) for name in names]
    except (AttributeError, LookupError, TypeError, ValueError):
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
    folders = path.absolute().parents
    for level, folder in enumerate(folders[:3]):
        if found := [file for name in TRAINER_CONFIGS if (file := folder / name).is_file()]:
            return found
        is_its_own = level == 0 and numbers_in(folder.name) and not numbers_in(path.stem)
        if not (is_its_own or _WITHIN_A_RUN.fullmatch(folder.name)):
            break
    return []


def check_size(path: Path) -> None:
    """Refuse a file that is too large, before torch is imported, which takes seconds."""
    for part in (path, *shards_of(path)):
        check_limit("max_checkpoint_bytes", part.stat().st_size, part)


def parts_of(path: Path) -> list[Path]:
    return [path, *shards_of(path), *library_configs(path), *trainer_configs(path)]
