"""From a suite as users give it, with paths, to the samples that are to be packed."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, StrictBool, field_validator, model_validator

from histopick._utils.reporting import Reporter
from histopick.datasets import decoding
from histopick.datasets.layouts import read_dataset
from histopick.datasets.listing import Listing, Sample
from histopick.datasets.packing import SHARD_TILES
from histopick.errors import InputError
from histopick.evaluation.methods import evaluation_config, method_named, resolve, section_of
from histopick.evaluation.named_suites import load_suite
from histopick.evaluation.planning import benchmark_method
from histopick.evaluation.review import check_data
from histopick.schemas.common import Request
from histopick.schemas.datasets import DatasetKind, Index, StatedColumns
from histopick.schemas.readings import NO_OPTIONS, ModelChoice, ReadOptions
from histopick.schemas.settings import SampleSettings, overlaid
from histopick.schemas.suites import Budget, Suite

Data = str | os.PathLike[str]
Namer = Callable[[Data, str | None, bool], str]  # of data, given its method and if it has labels


def _path_or_name(value: object) -> object:
    if callable(value) or (isinstance(value, tuple) and any(map(callable, value))):
        raise ValueError("only `measure` takes a function; to store its scores, make it a plug-in")
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"must be a path or a name, not {type(value).__name__}")
    return value


def _config(value: object) -> object:
    if not isinstance(value, Mapping | str | os.PathLike | None):
        raise ValueError(f"must be a mapping or a path, not {type(value).__name__}")
    return value


Place = Annotated[Any, AfterValidator(_path_or_name)]


class SuiteOptions(Request):
    """The options of `evaluate` and `set_suite`. What is None stays as the run has it."""

    model: str | None = None  # these two are cleared by an empty text
    key: str | None = None
    tiles: Place | None = None
    benchmarks: dict[str, Place] | None = None
    held_out: dict[str, Place] | None = None
    suite: Place | None = None
    only: list[str] | None = None
    data: Place | None = None
    profile: str | None = None
    branch: str | None = None
    rank_metrics: list[str] | None = None
    mpp: list[float] | None = None
    budget: Budget | None = None
    config: Annotated[Any, AfterValidator(_config)] = None
    columns: StatedColumns | None = None
    group_regex: str | None = None
    no_groups: StrictBool = False
    skip_corrupt: StrictBool = False
    _settings: dict[tuple[str, str], dict[str, Any]] = {}  # of the suite's tasks, by part and name

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        """Pick these options from the arguments of a function that has some of them."""
        return cls.checked(
            {name: arguments[name] for name in cls.model_fields if name in arguments}
        )

    @field_validator("rank_metrics", "mpp", mode="before")
    @classmethod
    def _one_may_stand_alone(cls, value: object) -> object:
        return [value] if isinstance(value, str | int | float) else value

    @field_validator("only", mode="before")
    @classmethod
    def _may_have_commas(cls, names: object) -> object:
        return [*filter(str.strip, names.split(","))] if isinstance(names, str) else names

    @field_validator("budget", mode="before")
    @classmethod
    def _a_count_or_auto(cls, budget: object) -> object:
        if budget is None or re.fullmatch(r"auto|\d{1,6}", text := str(budget).strip().lower()):
            return budget and text
        raise ValueError(f"give auto, or a number of checkpoints, and not {budget!r}")

    @field_validator("columns", mode="before")
    @classmethod
    def _one_name_may_stand_alone(cls, columns: object) -> object:
        if not isinstance(columns, Mapping):
            return columns
        return {role: [own] if isinstance(own, str) else own for role, own in columns.items()}

    @model_validator(mode="after")
    def _groups_or_none(self) -> Self:
        if self.no_groups and self.group_regex:
            raise ValueError("give --group-regex or --no-groups, and not both")
        return self

    def with_its_suite(self) -> Self:
        """Put a named suite's tasks before those that are given singly."""
        if self.suite is None:
            if self.only or self.data:
                raise InputError("--only and --data apply to a --suite. Give one.")
            return self
        given = {"benchmarks": self.benchmarks or {}, "held_out": self.held_out or {}}
        folder = Path(self.data) if self.data else None
        named = load_suite(os.fspath(self.suite), self.only, folder, given)
        options = self.model_copy(update=dict.fromkeys(("suite", "only", "data")))
        options._settings = {(p, n): e.settings for p, own in named for n, e in own.items()}
        for part, entries in named:
            tasks = {
                f"{name}:{entry.method or ''}": entry.dataset for name, entry in entries.items()
            }
            tasks |= {key: data for key, data in given[part].items() if key not in entries}
            setattr(options, part, tasks or getattr(self, part))
        return options

    def merge_into(self, current: Suite | None, name_of: Namer) -> Suite:
        fields = current.model_dump() if current else {}
        fields |= self.model_dump(include={*Suite.model_fields}, exclude_none=True)
        fields |= {name: fields.get(name) or None for name in ("model", "key")}
        if self.config is not None:
            given = evaluation_config(self.config) or {}
            fields["config"] = overlaid(current.config if current else {}, given)
        for part, tasks in (("benchmarks", self.benchmarks), ("held_out", self.held_out)):
            if tasks is not None:
                fields[part] = {
                    key.partition(":")[0]: _task(key, data, fields.get("benchmarks", {}), name_of)
                    for key, data in tasks.items()
                }
                for name, task in fields[part].items():
                    before = getattr(current, part, {}).get(name)
                    task["settings"] = self._settings.get((part, name), {})
                    if before and tasks.get(f"{name}:{before.method or ''}") == before.dataset:
                        task["settings"] = (
                            task["settings"] or before.settings
                        )  # it is the same task
                if len(fields[part]) < len(tasks):
                    raise InputError("Two benchmarks have the same name. Rename one.")
        for task in fields.get("held_out", {}).values():  # to be joined anew to its benchmark
            task |= {"dataset": task.get("cohort") or task["dataset"], "cohort": None}
        if self.tiles is not None:
            fields["tiles"] = name_of(self.tiles, None, False)
        return Suite.checked(fields)

    def reading_options(self, current: Suite | None) -> ReadOptions:
        """Return the reading options of the suite that this will make."""
        stated = {name: getattr(self, name) for name in ModelChoice.model_fields}
        own = {name: value or None for name, value in stated.items() if value is not None}
        return ReadOptions.checked(dict(current.reading_options() if current else NO_OPTIONS) | own)

    def for_features(self, current: Suite | None, reporter: Reporter) -> Self:
        """Leave out LiDAR, unless it is asked for, since it augments pixels."""
        metrics = (current or Suite()).rank_metrics
        if self.rank_metrics or "lidar" not in metrics or metrics == ["lidar"]:
            return self
        if self.tiles or (current and current.tiles):
            reporter.note("LiDAR is left out, since it needs a model and not only its features.")
        return self.model_copy(update={"rank_metrics": [m for m in metrics if m != "lidar"]})


def _task(key: str, data: Data, benchmarks: Mapping[str, Any], name_of: Namer) -> dict[str, Any]:
    """Read `NAME`, `NAME:METHOD` or `NAME:from:BENCHMARK`."""
    method, is_external, source = key.partition(":")[2].partition("from:")
    if is_external and not method:
        read_as = benchmarks.get(source, {}).get("method")
        return {"dataset": name_of(data, read_as, True), "source": source}
    method = key.partition(":")[2]
    return {"dataset": name_of(data, method or None, True), "method": method or None}


class Grouping(NamedTuple):
    regex: str | None
    no_groups: bool


@dataclass
class Folders:
    """Those that a suite names, under provisional names."""

    reporter: Reporter
    listings: dict[str, Listing] = field(default_factory=dict)

    def add(self, path: Path, method: str | None, labelled: bool, stated: StatedColumns) -> str:
        wanted = labelled and needs_classes(method)
        listing = read_dataset(
            path, labelled=labelled, stated=stated, needs_classes=wanted, for_eva=method == "eva"
        )
        listing = listing.as_kind(method_named(method, is_rank=False).kinds if method else ())
        for name, known in self.listings.items():
            # A benchmark's tiles can serve the rank metrics too, and are then embedded once.
            is_alike = known.for_eva == listing.for_eva and known.source == path
            if is_alike and known.kind == (listing.kind if labelled else "classes"):
                return name
        self.listings[name := f"(unpacked {len(self.listings) + 1})"] = listing
        return name

    def samples(
        self,
        suite: Suite,
        options: SuiteOptions,
        earlier: Mapping[Path, Grouping] | None = None,
        *,
        is_matched: bool = False,
    ) -> dict[str, Sample]:
        """Sample them, and check them against their benchmarks.

        `is_matched` says that the options' regex has found groups elsewhere.
        """
        samples = {name: self._sample(suite, name) for name in self.listings}
        for name in {benchmark.dataset for benchmark in suite.tasks().values()} & samples.keys():
            sample = replace(samples[name], no_groups=options.no_groups)
            grouped = sample.grouped_by(options.group_regex) if options.group_regex else None
            is_matched |= grouped is not None
            if not grouped and (before := (earlier or {}).get(sample.listing.source)):
                sample = replace(sample, no_groups=before.no_groups)
                grouped = sample.grouped_by(before.regex) if before.regex else None
            samples[name] = grouped or sample
        if options.group_regex and not is_matched:
            raise InputError(
                "--group-regex matches no file of any benchmark folder. It applies to those that "
                "--benchmark and --held-out give with it; a registered dataset keeps its groups."
            )
        for name, sample in samples.items():
            found = sample.separated
            for remark in [*decoding.notes_on(sample), *found.notes, *decoding.warnings_on(sample)]:
                self.reporter.note_once(remark)
            check_index(suite, name, sample.listing.kind, sample.listing.source, found.index)
        return samples

    def _sample(self, suite: Suite, name: str) -> Sample:
        """Take as many items as the suite will use, in whole shards so that other suites share
        them.
        """
        listing = self.listings[name]
        try:
            methods = [*_methods_on(suite, name, listing.kind, listing.source)]
        except InputError:
            # An empty folder is a likelier mistake than a lack of labels.
            for remark in [
                *decoding.notes_on(first := listing.sample(1)),
                *decoding.warnings_on(first),
            ]:
                self.reporter.note_once(remark)
            raise
        ranks = (
            m for m in suite.rank_metrics if name == suite.tiles and method_named(m, is_rank=True)
        )
        sizes = [section.tiles for _, section in methods]
        sizes += (section_of(resolve(suite.profile, suite.config), rank).tiles for rank in ranks)
        if None in sizes:
            return listing.sample(None)
        unit = 1 if listing.kind == "bags" else SHARD_TILES
        return listing.sample(math.ceil(max(filter(None, sizes)) / unit) * unit)


def needs_classes(method: str | None) -> bool:
    return method is None or "tiles" not in method_named(method, is_rank=False).kinds


def check_index(suite: Suite, name: str, kind: DatasetKind, source: Path, index: Index) -> None:
    own = {n: task for n, task in suite.held_out.items() if not task.source}  # which are split
    for method, section in _methods_on(
        suite.model_copy(update={"held_out": own}), name, kind, source
    ):
        check_data(method, index, section, suite.settings().seed, source)


def _methods_on(
    suite: Suite, dataset: str, kind: DatasetKind, source: Path
) -> Iterator[tuple[str, SampleSettings]]:
    settings = resolve(suite.profile, suite.config)
    for name in (name for name, task in suite.tasks().items() if task.dataset == dataset):
        method = benchmark_method(suite, name, kind, source)
        yield method, section_of(settings, method, suite.settings_of(name))


def absolute(data: Data) -> Path:
    return Path(os.path.abspath(Path(data).expanduser()))  # noqa: PTH100 (links stay as named)
