"""Find, register, check and read datasets as users name them: by a name or by a path."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from histopick._utils.archives import is_archive
from histopick._utils.arrays import Array
from histopick._utils.environment import limits
from histopick._utils.files import digest_of, fingerprint
from histopick.client.api import Api
from histopick.datasets import decoding
from histopick.datasets.decoding import Decoder
from histopick.datasets.layouts import read_dataset
from histopick.datasets.listing import Sample
from histopick.datasets.packed import open_tiles
from histopick.datasets.packing import SHARD_TILES, Packer, origin_of
from histopick.errors import InputError, NotFoundError
from histopick.evaluation.drafting import Data, absolute
from histopick.schemas.datasets import DatasetInfo, Manifest, Origin
from histopick.slides.labelled import read_slide_set

Batches = Iterator[tuple[list[str], Array]]  # paths, and their (n, 224, 224, 3) tiles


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


def changed_since_packing(datasets: Iterable[DatasetInfo]) -> Iterator[str]:
    """Yield a warning for each dataset whose files have changed, if this machine has them."""
    for dataset in datasets:
        if (origin := dataset.manifest.about.origin) and _has_changed(origin):
            yield (
                f"{origin.path} has changed since it was packed as {dataset.name}: its files' "
                "names, sizes or times differ. The scores are still those of the old files. To "
                "score the new ones, give its path again, with all of the run's other "
                "benchmarks."
            )


def is_as_packed(origin: Origin, path: Path) -> bool:
    """Tell whether a path is the one that a dataset was packed from, and is unchanged since."""
    return Path(origin.path).resolve() == path.resolve() and not _has_changed(origin)


def _has_changed(origin: Origin) -> bool:
    path, regex = Path(origin.path), origin.group_regex
    try:
        if not path.exists():
            return False
        if is_archive(path.name):
            return digest_of(fingerprint(path)) != origin.state
        if origin.read_as == "slides":
            slides = read_slide_set(path, None if path.is_dir() else "slide", origin.columns)
            slides = slides.grouped_by(regex) if slides and regex else slides
            return slides is None or slides.origin().state != origin.state
        listed = read_dataset(
            path,
            labelled=origin.read_as == "labelled",
            stated=origin.columns,
            for_eva=origin.for_eva,
        ).sample(origin.most)
        sample = listed.grouped_by(regex) if regex else listed
        return sample is None or origin_of(sample).state != origin.state
    except InputError:  # it could be read then
        return True
    except OSError:
        return False


def tile_batches(api: Api, data: Data, skip_corrupt: bool) -> tuple[int, Batches]:
    """Return how many tiles there are, and the tiles."""
    found = locate(api, data)
    if isinstance(found, DatasetInfo):
        if found.manifest.kind not in ("tiles", "classes"):
            raise InputError(
                f"The dataset {found.name} holds large images, not tiles. Give a folder."
            )
        if found.manifest.unpacked or found.manifest.training:
            api.reporter.note(
                f"Only the {found.count:,} tiles that {found.name} holds for evaluation are "
                "embedded. To embed every tile, give a folder."
            )
        for warning in found.manifest.about.warnings:
            api.reporter.note(warning)
        return found.count, _from_dataset(api, found)
    sample = read_dataset(found, labelled=False).sample(None)
    return len(sample.items), _from_files(api, sample, skip_corrupt)


def _from_dataset(api: Api, dataset: DatasetInfo) -> Batches:
    blobs = f"/datasets/{dataset.id}/blobs"
    index, start = api.index(dataset), 0
    with tempfile.TemporaryDirectory(dir=api.scratch()) as folder:
        for shard in dataset.manifest.shards:
            file = api.transfers.download(f"{blobs}/{shard.digest}", Path(folder) / "shard")
            yield index.paths[start : start + shard.count], open_tiles(file, shard)[:]
            start += shard.count


def _from_files(api: Api, sample: Sample, skip_corrupt: bool) -> Batches:
    decode, findings, source = (
        Decoder(sample, skip_corrupt),
        decoding.Findings(),
        sample.listing.source,
    )
    for start in range(0, len(sample.items), SHARD_TILES):
        items = sample.items[start : start + SHARD_TILES]
        tiles = {}
        for item, decoded in zip(items, decode(items), strict=True):
            if decoded is None:
                api.reporter.note(f"{sample.listing.root / item.name} is corrupt, and was skipped.")
            else:
                tiles[item.name] = decoded.images[0]
                findings.add(decoded)
        if tiles:
            yield list(tiles), np.stack(list(tiles.values()))
    if not findings.looks:
        raise InputError(f"{source} holds no readable image.")
    notes = decoding.notes_on(sample) + decoding.notes_in(source, [findings])
    for remark in notes + decoding.warnings_in(source, [findings]):
        api.reporter.note(remark)
