"""A checkpoint file as the registry takes it: canonical weights, known by their digest."""

import tempfile
from pathlib import Path

from pydantic import BaseModel

from histopick.client.api import Api
from histopick.encoders.files import CheckpointFile
from histopick.encoders.hub import CONFIG_FILES
from histopick.errors import from_os_error
from histopick.files import digest_of_file, fingerprint

LOADER_VERSION = 1  # raise it when the same file would give other canonical weights


class Weights(BaseModel):
    digest: str
    size: int
    model: str  # what every checkpoint of one training has in common
    epoch: int | None  # these three as the file stores them
    step: int | None
    loss: float | None


def prepare_weights(
    api: Api, file: CheckpointFile, *, upload: bool = True, is_private_copy: bool = False
) -> Weights:
    """A file that is unchanged since it was last sent is not opened."""
    configs = [path for name in CONFIG_FILES if (path := file.path.with_name(name)).is_file()]
    try:
        key = ["weights", LOADER_VERSION, [fingerprint(path) for path in (file.path, *configs)]]
    except OSError as error:
        raise from_os_error(error) from None
    known = api.memo.get(key, Weights)
    if known and (not upload or api.transfers.has(known.digest)):
        return known

    from histopick.encoders.checkpoint import read_checkpoint  # brings torch

    by_label = is_private_copy or file.is_in_a_cache
    checkpoint = read_checkpoint(
        file.path, file.label if by_label else None, mapped=is_private_copy
    )
    shape = checkpoint.branch("student").architecture
    with tempfile.TemporaryDirectory(dir=api.scratch()) as folder:
        checkpoint.save(canonical := Path(folder) / "weights.safetensors")
        weights = Weights(
            digest=api.transfers.put_file(canonical) if upload else digest_of_file(canonical),
            size=canonical.stat().st_size,
            model=f"{shape.width} wide and {shape.depth} deep, with patches of {shape.patch}",
            epoch=checkpoint.epoch,
            step=checkpoint.step,
            loss=checkpoint.loss,
        )
    api.memo.put(key, weights)
    return weights
