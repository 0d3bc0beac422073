"""Datasets as users name them: registered ones, or paths that become such."""

import os
from contextlib import suppress
from pathlib import Path

from histopick._utils.environment import limits
from histopick._utils.files import digest_of
from histopick.client.api import Api
from histopick.client.changes import is_as_packed
from histopick.datasets.layouts import read_dataset
from histopick.datasets.packing import Packer
from histopick.errors import InputError, NotFoundError
from histopick.evaluation.drafting import Data, absolute
from histopick.schemas.datasets import DatasetInfo, Manifest


def locate(api: Api, data: Data) -> DatasetInfo | Path:
    """Find a registered dataset of that name, or else a path. If both exist, they must agree."""
    might_be_name = isinstance(data, str) and data == Path(data).name and data != ".."
    path = absolute(data)
    if might_be_name and api.datasets(str(data)):
        dataset = api.dataset(str(data))
        origin = dataset.manifest.about.origin
        if path.exists() and not (origin and is_as_packed(origin, path)):
            raise InputError(
                f"{data} is both a dataset and a path here, with other content. Write "
                f"{dataset.team}/{data} for the dataset, or ./{data} for the path."
            )
        return dataset
    if not (data and path.exists()):
        with suppress(InputError):
            return api.dataset(os.fspath(data))  # TEAM/NAME
        raise NotFoundError(
            f"{os.fspath(data)!r} is neither a path nor a dataset. See `histopick dataset list`."
        )
    return path


def dataset_name(source: Path, manifest: Manifest) -> str:
    """Name a dataset from its path and its contents."""
    stem = source.name[: limits().max_name_characters // 2]
    stem = "".join(c if c.isprintable() and c != "\\" else "_" for c in stem).strip()
    details = {"details": manifest.about.details} if manifest.about.details else {}
    opted_out = {"no_groups": True} if manifest.about.no_groups else {}
    digest = digest_of(manifest.identity() | details | opted_out)
    return f"{stem}-{digest[:8]}"


def register(api: Api, source: Path, manifest: Manifest) -> DatasetInfo:
    return api.create_dataset(dataset_name(source, manifest), manifest)


def training_tiles(api: Api, data: Data, skip_corrupt: bool) -> DatasetInfo:
    """Return a registered dataset, or all of a folder, which is packed as JPEG."""
    found = locate(api, data)
    if isinstance(found, Path):
        packer = Packer(api.transfers, api.memo, api.reporter, skip_corrupt, for_training=True)
        return register(api, found, packer.pack(read_dataset(found, labelled=False).sample(None)))
    if found.manifest.unpacked and not found.manifest.training:
        api.reporter.note(
            f"{found.name} holds a sample of {found.count:,} tiles. Give its folder to use all."
        )
    return found
