"""From a suite as users give it, with paths, to one of registered datasets."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from histopick.client.api import Api
from histopick.client.slide_sets import SlidePacker
from histopick.datasets.layouts import read_dataset
from histopick.datasets.listing import Item, Listing, Sample, index_of
from histopick.datasets.packing import SHARD_TILES, Packer
from histopick.environment import limits
from histopick.errors import InputError, NotFoundError, some
from histopick.evaluation import planning
from histopick.evaluation.methods import METHODS, Method
from histopick.files import digest_of
from histopick.schemas.datasets import DatasetInfo, DatasetKind, Manifest
from histopick.schemas.suites import Suite
from histopick.slides.labelled import SlideSet, read_slide_set

Data = str | os.PathLike[str]


def locate(api: Api, data: Data) -> DatasetInfo | Path:
    """A registered dataset of that name, or else a path."""
    might_be_name = isinstance(data, str) and data == Path(data).name and data != ".."
    if might_be_name and api.datasets(str(data)):
        return api.dataset(str(data))
    path = Path(os.path.abspath(Path(data).expanduser()))  # noqa: PTH100 (links stay as named)
    if not (data and path.exists()):
        with suppress(InputError):
            return api.dataset(os.fspath(data))  # TEAM/NAME
        raise NotFoundError(
            f"{os.fspath(data)!r} is neither a path nor a dataset. See `histopick dataset list`."
        )
    return path


def dataset_name(source: Path, manifest: Manifest) -> str:
    """From its path and its contents."""
    stem = source.name[: limits().max_name_characters // 2]
    stem = "".join(c if c.isprintable() and c != "\\" else "_" for c in stem).strip()
    digest = digest_of(manifest.model_dump(mode="json", exclude_defaults=True))
    return f"{stem}-{digest[:8]}"


def register(api: Api, source: Path, manifest: Manifest) -> DatasetInfo:
    return api.create_dataset(dataset_name(source, manifest), manifest)


def training_tiles(api: Api, data: Data, skip_corrupt: bool) -> DatasetInfo:
    """A registered dataset, or all of a folder, which is packed as JPEG."""
    found = locate(api, data)
    if isinstance(found, Path):
        packer = Packer(api.transfers, api.memo, api.reporter, skip_corrupt, for_training=True)
        return register(api, found, packer.pack(read_dataset(found, labelled=False).sample(None)))
    if found.manifest.unpacked and not found.manifest.training:
        api.reporter.note(
            f"{found.name} holds a sample of {found.count:,} tiles. Give its folder to use all."
        )
    return found


@dataclass
class SuiteDraft:
    """A suite whose folders are listed and checked, but not yet packed."""

    api: Api
    suite: Suite  # its paths stand in it under provisional names
    packer: Packer
    samples: dict[str, Sample]
    slide_sets: dict[str, SlidePacker]

    def descriptions(self) -> list[str]:
        sources: list[Sample | SlidePacker] = [*self.samples.values(), *self.slide_sets.values()]
        return [source.describe() for source in sources]

    def register(self) -> Suite:
        names = {
            provisional: register(self.api, sample.listing.source, self.packer.pack(sample)).name
            for provisional, sample in self.samples.items()
        }
        for provisional, slides in self.slide_sets.items():
            names[provisional] = register(self.api, slides.found.source, slides.pack()).name
        return self.suite.renamed(names)

    def manifests(self) -> dict[str, Manifest]:
        previews = {name: self.packer.preview(sample) for name, sample in self.samples.items()}
        previews |= {name: slides.preview() for name, slides in self.slide_sets.items()}
        names = self.suite.dataset_names()
        return {name: previews.get(name) or self.api.dataset(name).manifest for name in names}


def draft_suite(
    api: Api,
    current: Suite | None,
    *,
    tiles: Data | None,
    benchmarks: Mapping[str, Data] | None,
    held_out: Mapping[str, Data] | None,
    options: Mapping[str, Any],
    group_regex: str | None,
    skip_corrupt: bool,
) -> SuiteDraft:
    """Lay what is given over the run's current suite. `options` are other fields of `Suite`."""
    listings: dict[str, Listing] = {}
    slide_sets: dict[str, SlideSet] = {}

    def name_of(data: Data, method: str | None, *, labelled: bool) -> str:
        found = locate(api, data)
        if isinstance(found, DatasetInfo):
            return found.full_name
        if labelled and (slides := read_slide_set(found, method)):
            slide_sets[name := f"(untiled {len(slide_sets) + 1})"] = slides
            return name
        listing = read_dataset(found, labelled=labelled)
        listing = listing.as_kind(METHODS[method].kinds if method in METHODS else ())
        for name, known in listings.items():
            # A benchmark's tiles can serve the rank metrics too, and are then embedded once.
            if known.source == found and known.kind == (listing.kind if labelled else "classes"):
                return name
        listings[name := f"(unpacked {len(listings) + 1})"] = listing
        return name

    fields = current.model_dump() if current else {}
    fields |= {key: value for key, value in options.items() if value is not None}
    for part, tasks in (("benchmarks", benchmarks), ("held_out", held_out)):
        if tasks is not None:
            fields[part] = {
                name: {"dataset": name_of(data, method, labelled=True), "method": method or None}
                for key, data in tasks.items()
                for name, _, method in [key.partition(":")]
            }
            if len(fields[part]) < len(tasks):
                raise InputError("Two benchmarks have the same name. Rename one.")
    if tiles is not None:
        fields["tiles"] = name_of(tiles, None, labelled=False)
    suite = Suite.checked(fields)
    if current and (dropped := _keys(current.config) - _keys(suite.config)):
        api.reporter.note(f"The new config drops the run's {some(sorted(dropped), 10)}.")

    samples = {name: _sample(api, suite, name, listing) for name, listing in listings.items()}
    if group_regex:
        used = {benchmark.dataset for benchmark in suite.tasks().values()} & samples.keys()
        grouped = {name: samples[name].grouped_by(group_regex) for name in used}
        by_patient = {name: slides.grouped_by(group_regex) for name, slides in slide_sets.items()}
        if not any(grouped.values()) and not any(by_patient.values()):
            raise InputError(
                "--group-regex matches no file of any benchmark folder. It applies to those that "
                "--benchmark and --held-out give with it; a registered dataset keeps its groups."
            )
        samples |= {name: sample for name, sample in grouped.items() if sample}
        slide_sets |= {name: slides for name, slides in by_patient.items() if slides}
    for name, sample in samples.items():
        _check(suite, name, sample.listing.kind, sample.listing.source, sample.items)
    packers = {}
    for name, slides in slide_sets.items():
        for note in slides.notes:
            api.reporter.note(note)
        packers[name] = tiler = SlidePacker(api, slides, suite.settings().benchmark_slides)
        _check(suite, name, tiler.kind, slides.source, tiler.items())
    packer = Packer(api.transfers, api.memo, api.reporter, skip_corrupt)
    return SuiteDraft(api, suite, packer, samples, packers)


def _keys(config: Mapping[str, Any], prefix: str = "") -> set[str]:
    return {
        key
        for name, value in config.items()
        for key in (
            _keys(value, f"{prefix}{name}.") if isinstance(value, dict) else [prefix + name]
        )
    }


def _check(suite: Suite, name: str, kind: DatasetKind, source: Path, items: list[Item]) -> None:
    for method in _benchmark_methods(suite, name, kind, source):
        planning.check_data(method, index_of(items), suite.settings(), source)


def _sample(api: Api, suite: Suite, name: str, listing: Listing) -> Sample:
    """As many items as the suite will use, in whole shards so that other suites share them."""
    for note in listing.notes:
        api.reporter.note(note)
    if listing.kind == "tiles" and any(b.dataset == name for b in suite.tasks().values()):
        listing.sample(1)  # an empty folder is a likelier mistake than a lack of labels
    methods = _benchmark_methods(suite, name, listing.kind, listing.source)
    methods += [METHODS[metric] for metric in suite.rank_metrics if name == suite.tiles]
    sizes = [planning.section_of(suite.settings(), method).tiles for method in methods]
    if None in sizes:
        return listing.sample(None)
    unit = 1 if listing.kind == "bags" else SHARD_TILES
    return listing.sample(math.ceil(max(filter(None, sizes)) / unit) * unit)


def _benchmark_methods(suite: Suite, dataset: str, kind: DatasetKind, source: Path) -> list[Method]:
    return [
        METHODS[planning.benchmark_method(name, task.method, kind, source)]
        for name, task in suite.tasks().items()
        if task.dataset == dataset
    ]
