"""Files of tensors. Opening one runs none of its code, and reads none of its tensors yet."""

from pathlib import Path

from histopick._utils.environment import check_limit
from histopick.checkpoints.containers import safetensors, torch_save
from histopick.checkpoints.containers.base import DAMAGED, Container, LazyTensor
from histopick.checkpoints.files import DCP_METADATA, is_shard_index, shards_of
from histopick.errors import InputError

__all__ = ["DAMAGED", "Container", "LazyTensor", "read_container"]


def read_container(path: Path) -> Container:
    try:
        if path.name == DCP_METADATA:
            return torch_save.read_distributed(path)
        return _read_shards(path) if is_shard_index(path) else _read_file(path)
    except (InputError, OSError):
        raise
    except Exception as error:  # a parser may raise nearly any type on a damaged file
        raise InputError(DAMAGED) from error


def _read_file(path: Path) -> Container:
    check_limit("max_checkpoint_bytes", path.stat().st_size, "it")
    with path.open("rb") as file:
        start = file.read(64)
    if start[8:9] == b"{":
        return safetensors.read(path)
    if start.startswith((b"PK", b"\x80")):
        return torch_save.read(path)
    if start.startswith(b"version https://git-lfs"):
        raise InputError("it is a Git LFS pointer, and not the weights. Run `git lfs pull`.")
    if len(start) < 9 or not start.strip(b"\0"):
        raise InputError(DAMAGED)
    raise InputError(torch_save.NOT_READ)


def _read_shards(index: Path) -> Container:
    whole = Container({}, {})
    for path in shards_of(index):
        try:
            shard = read_container(path)
        except InputError as error:
            raise type(error)(f"its shard {path.name}: {error}") from None
        whole.tensors.update(shard.tensors)
    return whole
