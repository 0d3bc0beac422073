"""From a suite as users give it, with paths, to one of registered datasets."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from histopick._utils.text import truncated_list
from histopick.client.api import Api
from histopick.client.datasets import changed_since_packing, locate, register
from histopick.client.separating import (
    separated_preview,
    with_cohorts_joined,
    with_separated_datasets,
    with_tasks_held_out,
)
from histopick.client.slides import SlidePacker
from histopick.datasets.columns import require_stated, with_earlier
from histopick.datasets.listing import Listing, Sample
from histopick.datasets.packing import Packer
from histopick.encoders import factories
from histopick.errors import InputError
from histopick.evaluation.drafting import (
    Data,
    Folders,
    Grouping,
    SuiteOptions,
    check_index,
    needs_classes,
)
from histopick.evaluation.methods import evaluation_config
from histopick.schemas.datasets import DatasetInfo, Manifest, Origin
from histopick.schemas.readings import ReadOptions
from histopick.schemas.suites import Suite
from histopick.slides.labelled import SlideSet, read_slide_set


@dataclass
class SuiteDraft:
    """A suite whose folders are listed and checked, but not yet packed."""

    api: Api
    suite: Suite  # its paths stand in it under provisional names
    packer: Packer
    samples: dict[str, Sample]
    slide_sets: dict[str, SlidePacker]
    options: SuiteOptions

    def descriptions(self) -> list[str]:
        sources: list[Sample | SlidePacker] = [*self.samples.values(), *self.slide_sets.values()]
        return [source.describe() for source in sources]

    def changes(self) -> list[str]:
        """Warn of the datasets that it takes as they were packed, if their files have changed."""
        packed = [n for n in self.suite.dataset_names() if n not in self.samples | self.slide_sets]
        return [*changed_since_packing(map(self._registered, packed))]

    def _registered(self, name: str) -> DatasetInfo:
        """Give a dataset as it will be once its leaks are mended."""
        dataset = self.api.dataset(name)
        if any(task.dataset == name for task in self.suite.tasks().values()):
            dataset.manifest = separated_preview(self.api, dataset, self.options.no_groups)
        return dataset

    def leave_out_held_out(self) -> None:
        """Drop the held-out tasks.

        The samples keep their sizes, and so the other evaluations their protocols.
        """
        self.suite = self.suite.model_copy(update={"held_out": {}})
        names = self.suite.dataset_names()
        self.samples = {name: s for name, s in self.samples.items() if name in names}
        self.slide_sets = {name: s for name, s in self.slide_sets.items() if name in names}

    def register(self) -> Suite:
        names = {
            provisional: register(self.api, sample.listing.source, self.packer.pack(sample)).name
            for provisional, sample in self.samples.items()
        }
        for provisional, slides in self.slide_sets.items():
            names[provisional] = register(self.api, slides.found.source, slides.pack()).name
        suite = with_separated_datasets(self.api, self.suite.renamed(names), self.options.no_groups)
        suite = with_tasks_held_out(self.api, suite, may_drop=self.options.held_out is None)
        return with_cohorts_joined(self.api, suite)

    def manifests(self) -> dict[str, Manifest]:
        previews = {name: self.packer.preview(sample) for name, sample in self.samples.items()}
        previews |= {name: slides.preview() for name, slides in self.slide_sets.items()}
        names = self.suite.dataset_names()
        return {name: previews.get(name) or self._registered(name).manifest for name in names}


def draft_suite(api: Api, current: Suite | None, options: SuiteOptions) -> SuiteDraft:
    """Lay what is given over the run's current suite."""
    options = options.with_its_suite()
    factories.allow(ReadOptions.checked({"model": options.model or None}).model, api.home)
    folders, slide_sets = Folders(api.reporter), dict[str, SlideSet]()
    origins = _origins_of(api, current)
    kept = {path: origin.columns for path, (origin, _) in origins.items()}

    def name_of(data: Data, method: str | None, labelled: bool) -> str:
        found = locate(api, data)
        if isinstance(found, DatasetInfo):
            return found.full_name
        stated = with_earlier(options.columns or {}, kept.get(found, {}))
        if labelled and (slides := read_slide_set(found, method, stated, needs_classes(method))):
            slide_sets[name := f"(untiled {len(slide_sets) + 1})"] = slides
            return name
        return folders.add(found, method, labelled, stated)

    suite, regex = options.merge_into(current, name_of), options.group_regex
    tables: list[Listing | SlideSet] = [*folders.listings.values(), *slide_sets.values()]
    require_stated(options.columns or {}, (table.columns for table in tables))
    earlier = {path: Grouping(own.group_regex, none) for path, (own, none) in origins.items()}
    earlier = {} if options.no_groups or regex == "" else earlier
    by_patient = {n: g for n, s in slide_sets.items() if regex and (g := s.grouped_by(regex))}
    samples, packers = folders.samples(suite, options, earlier, is_matched=bool(by_patient)), {}
    for name, slides in (slide_sets | by_patient).items():
        before = earlier.get(slides.source) if not slides.group_regex else None
        slides = (before and before.regex and slides.grouped_by(before.regex)) or slides
        no_groups = options.no_groups or bool(before and before.no_groups)
        tiling = suite.settings().benchmark_slides
        packers[name] = tiler = SlidePacker(api, slides, tiling, no_groups)
        tiler.remarks()
        check_index(suite, name, tiler.kind, slides.source, tiler.separate(tiler.items()).index)
    datasets = {task.dataset for task in suite.tasks().values()}
    if options.no_groups and datasets.isdisjoint(samples | packers):
        abouts = [api.dataset(name).manifest.about for name in datasets]
        if all(about.is_separated and not about.no_groups for about in abouts):
            raise InputError(
                "--no-groups applies to the paths that --benchmark and --held-out give with it. A "
                "registered dataset keeps its groups."
            )
    for note in _changes(current, suite, options) if current else ():
        api.reporter.note_once(note)
    packer = Packer(api.transfers, api.memo, api.reporter, options.skip_corrupt)
    return SuiteDraft(api, suite, packer, samples, packers, options)


def _origins_of(api: Api, suite: Suite | None) -> dict[Path, tuple[Origin, bool]]:
    """Find how each of a run's paths was told to be read, and whether without groups."""
    tasks = suite.tasks().values() if suite else ()
    abouts = (api.dataset(task.cohort or task.dataset).manifest.about for task in tasks)
    return {Path(a.origin.path): (a.origin, a.no_groups) for a in abouts if a.origin}


def _changes(before: Suite, now: Suite, options: SuiteOptions) -> Iterator[str]:
    for dropped in sorted(before.tasks().keys() - now.tasks().keys()):
        yield (
            f"{dropped} leaves the suite, because it is not in the new list. Its scores return if "
            "you add it again."
        )
    given = evaluation_config(options.config)
    if given is not None and (kept := _keys(before.config) - _keys(given)):
        yield f"The run keeps its {truncated_list(sorted(kept), 10)} from an earlier config."


def _keys(config: Mapping[str, Any], prefix: str = "") -> set[str]:
    return {
        key
        for name, value in config.items()
        for key in (
            _keys(value, f"{prefix}{name}.") if isinstance(value, dict) else [prefix + name]
        )
    }
