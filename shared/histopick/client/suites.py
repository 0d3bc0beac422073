"""From a suite as users give it, with paths, to one of registered datasets."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from histopick.client.api import Api
from histopick.client.changes import changed_since_packing
from histopick.client.datasets import locate, register
from histopick.client.slide_sets import SlidePacker
from histopick.datasets.listing import Sample
from histopick.datasets.packing import Packer
from histopick.encoders import factories
from histopick.evaluation.drafting import Data, Folders, SuiteOptions, check_items
from histopick.schemas.datasets import DatasetInfo, Manifest
from histopick.schemas.readings import ReadOptions
from histopick.schemas.suites import Suite
from histopick.slides.labelled import SlideSet, read_slide_set
from histopick.text import truncated_list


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

    def changes(self) -> list[str]:
        """Warnings of the datasets that it takes as they were packed."""
        packed = [n for n in self.suite.dataset_names() if n not in self.samples | self.slide_sets]
        return [*changed_since_packing(map(self.api.dataset, packed))]

    def leave_out_held_out(self) -> None:
        """The samples keep their sizes, and so the other evaluations their protocols."""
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
        return self.suite.renamed(names)

    def manifests(self) -> dict[str, Manifest]:
        previews = {name: self.packer.preview(sample) for name, sample in self.samples.items()}
        previews |= {name: slides.preview() for name, slides in self.slide_sets.items()}
        names = self.suite.dataset_names()
        return {name: previews.get(name) or self.api.dataset(name).manifest for name in names}


def draft_suite(api: Api, current: Suite | None, options: SuiteOptions) -> SuiteDraft:
    """Lay what is given over the run's current suite."""
    factories.allow(ReadOptions.checked({"model": options.model or None}).model, api.home)
    folders, slide_sets = Folders(api.reporter), dict[str, SlideSet]()

    def name_of(data: Data, method: str | None, labelled: bool) -> str:
        found = locate(api, data)
        if isinstance(found, DatasetInfo):
            return found.full_name
        if labelled and (slides := read_slide_set(found, method)):
            slide_sets[name := f"(untiled {len(slide_sets) + 1})"] = slides
            return name
        return folders.add(found, method, labelled)

    suite, regex = options.laid_over(current, name_of), options.group_regex
    if current and (dropped := _keys(current.config) - _keys(suite.config)):
        api.reporter.note(f"The new config drops the run's {truncated_list(sorted(dropped), 10)}.")
    by_patient = {n: g for n, s in slide_sets.items() if regex and (g := s.grouped_by(regex))}
    samples, packers = folders.samples(suite, regex, is_matched=bool(by_patient)), {}
    for name, slides in (slide_sets | by_patient).items():
        packers[name] = tiler = SlidePacker(api, slides, suite.settings().benchmark_slides)
        tiler.remarks()
        check_items(suite, name, tiler.kind, slides.source, tiler.items())
    if current and not regex:
        _tell_of_lost_groups(api, current, suite)
    packer = Packer(api.transfers, api.memo, api.reporter, options.skip_corrupt)
    return SuiteDraft(api, suite, packer, samples, packers)


def _tell_of_lost_groups(api: Api, before: Suite, now: Suite) -> None:
    """The regex belongs to the packed dataset, so a path that is given again does not have it."""
    for name, task in before.tasks().items():
        is_replaced = name in now.tasks() and now.tasks()[name].dataset != task.dataset
        origin = api.dataset(task.dataset).manifest.about.origin if is_replaced else None
        if regex := origin and origin.group_regex:
            api.reporter.note(
                f"{name} was grouped by --group-regex {shlex.quote(regex)}. That is not applied "
                "to the data that you give now, unless you repeat it."
            )


def _keys(config: Mapping[str, Any], prefix: str = "") -> set[str]:
    return {
        key
        for name, value in config.items()
        for key in (
            _keys(value, f"{prefix}{name}.") if isinstance(value, dict) else [prefix + name]
        )
    }
