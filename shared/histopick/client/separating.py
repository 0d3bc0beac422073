"""Give packed tiles another index: to mend a leak, or to test one cohort's heads on another."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from pydantic import RootModel

from histopick._utils.arrays import Array
from histopick._utils.text import counted, listed, truncated_list
from histopick.client.api import Api
from histopick.client.datasets import register
from histopick.client.rescoring import KEPT
from histopick.datasets import leaks
from histopick.datasets.listing import spellings
from histopick.datasets.packed import PackedDataset
from histopick.datasets.splits import Partition
from histopick.errors import InputError
from histopick.evaluation.methods import method_named, resolve, section_of
from histopick.evaluation.planning import benchmark_method
from histopick.schemas.datasets import (
    FOLD_LETTERS,
    MAX_REMARKS,
    About,
    DatasetInfo,
    Index,
    Manifest,
)
from histopick.schemas.settings import SplitSettings
from histopick.schemas.suites import Suite
from histopick.tables.names import key

_Fingerprints = RootModel[list[str]]
# What earlier releases warned of, and did not mend.
_LEAK_WARNING = re.compile("identical image|on both sides|lies in several groups")


def with_separated_datasets(api: Api, suite: Suite, no_groups: bool) -> Suite:
    """Replace each dataset in which an earlier release did not look for groups and copies."""
    names = {}
    for name in {task.dataset for task in suite.tasks().values()}:
        dataset = api.dataset(name)
        manifest, notes = _separated(api, dataset, no_groups, api.transfers.put)
        if manifest != dataset.manifest:
            names[name] = _register(api, dataset, manifest)
        for note in notes:
            api.reporter.note_once(note)
        if notes:
            tasks = listed(own for own, task in suite.tasks().items() if task.dataset == name)
            api.reporter.note_once(
                f"An earlier release packed {name} without that, so the scores of {tasks} could "
                f"be too high, and are computed again. {KEPT}"
            )
    return suite.renamed(names)


def separated_preview(api: Api, dataset: DatasetInfo, no_groups: bool) -> Manifest:
    """Give the manifest that a dataset would have, and store nothing."""
    return _separated(api, dataset, no_groups, lambda blob: hashlib.sha256(blob).hexdigest())[0]


def with_tasks_held_out(api: Api, suite: Suite, *, may_drop: bool) -> Suite:
    """Leave out of each held-out task the patients and images that a voting benchmark has.

    A task that too little would remain of is refused or, with `may_drop`, leaves the suite.
    """
    if not suite.held_out:
        return suite
    suite, voters = suite.model_copy(deep=True), _of_the_voters(api, suite)
    for name, task in [*suite.held_out.items()]:
        index = _packed(api, dataset := api.dataset(task.dataset)).index
        own = _identities(api, dataset, index)
        sharing = [voter for voter, theirs in voters.items() if any(each & theirs for each in own)]
        shared = [any(each & voters[voter] for voter in sharing) for each in own]
        if not (items := [number for number, is_shared in enumerate(shared) if is_shared]):
            continue
        finding = (
            f"The held-out task {name} shares {counted(len(items), 'item')} of its {len(own):,} "
            f"with {listed(sharing)}, by patient, slide or image: {leaks.named(index, items)}."
        )
        if rest := leaks.leaving_out(index, shared, [True] * len(own)):
            manifest = dataset.manifest.with_index(rest, api.transfers.put)
            task.dataset = _register(api, dataset, manifest)
            api.reporter.note_once(f"{finding} It is scored without them.")
        elif may_drop:
            del suite.held_out[name]
            api.reporter.note_once(f"{finding} Too little else remains, so it leaves the suite.")
        else:
            raise InputError(
                f"{finding} Too little else remains. Give it data of other patients or, if these "
                "only have the same names, give each cohort's names a prefix of its own."
            )
    return suite


def _of_the_voters(api: Api, suite: Suite) -> dict[str, set[str]]:
    """Return the patients, slides and images of each benchmark."""
    datasets = {name: api.dataset(own.dataset) for name, own in suite.benchmarks.items()}
    return {
        name: set().union(*_identities(api, dataset, _packed(api, dataset).index))
        for name, dataset in datasets.items()
    }


def with_cohorts_joined(api: Api, suite: Suite) -> Suite:
    """Give each task of external validation a dataset of its benchmark's items and its own."""
    suite = suite.model_copy(deep=True)
    for name, task in suite.held_out.items():
        if task.source:
            cohort = api.dataset(task.dataset)
            try:
                manifest = _joined(api, suite, task.source, cohort)
            except InputError as error:
                raise InputError(f"The held-out task {name}: {error}") from None
            task.cohort, task.dataset = task.dataset, register(api, Path(name), manifest).name
    return suite


def _joined(api: Api, suite: Suite, source: str, cohort: DatasetInfo) -> Manifest:
    dataset, settings = (
        api.dataset(suite.benchmarks[source].dataset),
        resolve(suite.profile, suite.config),
    )
    own, theirs = dataset.manifest, cohort.manifest
    method = benchmark_method(suite, source, own.kind, source)
    section = section_of(settings, method, suite.settings_of(source))
    if not isinstance(section, SplitSettings) or own.kind in ("nuclei", "masks"):
        raise InputError(f"the {method} method cannot be tested on another cohort.")
    if len({"tiles" if m.kind == "classes" else m.kind for m in (own, theirs)}) > 1:
        raise InputError(f"it holds {theirs.contents()}, and {source} {own.contents()}.")
    index, shards = _packed(api, dataset).index, own.shards_for(section.tiles)
    splits = method_named(method).splits(index.first(section.tiles), section, settings.seed)
    manifest = own.model_copy(update={"shards": shards})
    tested = theirs.model_copy(update={"shards": theirs.shards_for(section.tiles)})
    index, others = index.first(manifest.count), _packed(api, cohort).index
    if others.left_out:  # some only for the sake of its own split, which is not used here
        voters = set().union(*_of_the_voters(api, suite).values())
        each = leaks.identities(others, _fingerprints(api, cohort))
        others = others.model_copy(update={"left_out": [bool(own & voters) for own in each]})
    others = others.first(tested.count)
    if read := method_named(method).outcomes:
        index, others = _with_like_outcomes(index, others, lambda each: read(each, section))
        own = own.model_copy(update={"kind": "tiles" if own.kind == "classes" else own.kind})
    index = joined_index(index, splits, others)
    details = index.details()
    sites = len({*(index.sites or ())} - {""})
    about = About(
        sites=sites, details=api.transfers.put(details) if details else None, is_separated=True
    )
    changes = {
        "shards": shards + tested.shards,
        "slides": own.slides + theirs.slides,
        "unpacked": 0,
    }
    changes |= {"classes": dict(Counter(index.labels or ())), "about": about}
    return own.model_copy(update=changes).with_index(index, api.transfers.put)


def _separated(
    api: Api, dataset: DatasetInfo, no_groups: bool, put: Callable[[bytes], str]
) -> tuple[Manifest, list[str]]:
    about = dataset.manifest.about
    if about.is_separated or leaks.is_official(before := _packed(api, dataset).index):
        return dataset.manifest, []
    columns = {} if about.origin and about.origin.group_regex else about.columns
    found = leaks.separated(
        before, dataset.name, columns, _fingerprints(api, dataset), no_groups=no_groups
    )
    index, notes = found.index, found.notes
    if index == before and not no_groups:
        return dataset.manifest, []
    manifest = dataset.manifest.with_index(index, put)
    own = manifest.about
    own.is_separated, own.no_groups, own.notes = True, no_groups, (own.notes + notes)[:MAX_REMARKS]
    own.warnings = [warning for warning in own.warnings if not _LEAK_WARNING.search(warning)]
    if index.groups != before.groups and before.groups:
        own.origin = None  # its files are now read otherwise, which would pass for a change
    return manifest, notes


def _register(api: Api, like: DatasetInfo, manifest: Manifest) -> str:
    if not like.own:
        raise InputError(
            f"{like.full_name} needs another split, and is another team's, so it cannot be given "
            "one. Ask that team to add it again, or give a path to its files."
        )
    return register(api, Path(re.sub(r"-[0-9a-f]{8}$", "", like.name)), manifest).name


def _identities(api: Api, dataset: DatasetInfo, index: Index) -> list[set[str]]:
    """Return what identifies each item. Those that are left out already have nothing."""
    every = leaks.identities(index, _fingerprints(api, dataset))
    left_out = index.left_out or [False] * len(every)
    return [set() if is_out else own for own, is_out in zip(every, left_out, strict=True)]


def _packed(api: Api, dataset: DatasetInfo) -> PackedDataset:
    def local_path(digest: str) -> Path:
        return api.local_file(f"/datasets/{dataset.id}/blobs/{digest}", digest)

    return PackedDataset(dataset.name, dataset.manifest, local_path)


def _fingerprints(api: Api, dataset: DatasetInfo) -> list[str] | None:
    """Give a hash of each item's pixels: as packing noted them, or else from the shards."""
    manifest, packed = dataset.manifest, _packed(api, dataset)
    if manifest.about.fingerprints:
        return packed.local_path(manifest.about.fingerprints).read_text().split()
    if manifest.kind == "slides":
        return [bag[0].digest for bag in manifest.bags()]
    if manifest.tiling:  # tiles that were cut from slides, which their groups name
        return None
    found: list[str] = []
    for shard in manifest.shards:
        if (
            known := api.memo.get(
                key := ["fingerprints", manifest.kind, shard.digest], _Fingerprints
            )
        ) is None:
            tiles = packed.read(shard)
            items = [tiles] if manifest.kind == "bags" else tiles
            api.memo.put(key, known := _Fingerprints([*map(leaks.fingerprint_of, items)]))
        found += known.root
    return found


def _with_like_outcomes(
    own: Index, cohort: Index, read: Callable[[Index], dict[str, Array]]
) -> Iterator[Index]:
    """Yield both with only the benchmark's outcomes, however each table names and codes them."""
    keys = {key(name): name for name in read(own)}
    wanted = {column: "target" for column in cohort.attributes if key(column) in keys}
    for index in (own, cohort.model_copy(update={"roles": wanted | cohort.roles})):
        found = {
            key(name): cells for name, cells in read(index).items() if np.isfinite(cells).any()
        }
        if missing := [name for each, name in keys.items() if each not in found]:
            raise InputError(
                f"it has no values of {truncated_list(missing)}, as the benchmark has."
            )
        columns = {name: [*map(repr, found[each].tolist())] for each, name in keys.items()}
        roles = dict.fromkeys(columns, "target")
        yield index.model_copy(update={"labels": None, "attributes": columns, "roles": roles})


def joined_index(own: Index, splits: Sequence[Partition], cohort: Index) -> Index:
    """Put the cohort's items after the benchmark's, with a fold for each of its splits."""
    letters = np.full((len(own.paths), len(splits)), FOLD_LETTERS["unused"])
    for number, parts in enumerate(splits):
        letters[parts.train, number] = FOLD_LETTERS["train"]
        letters[parts.validation, number] = FOLD_LETTERS["val"]
    tested = (
        FOLD_LETTERS["unused" if is_out else "test"] * len(splits)
        for is_out in cohort.left_out or [False] * len(cohort.paths)
    )
    both = own, cohort

    def column(name: str) -> list[str]:
        return [cell for each in both for cell in each.attributes.get(name, [""] * len(each.paths))]

    return Index(
        paths=own.paths + cohort.paths,
        labels=own.labels and own.labels + _in_the_benchmarks_classes(own, cohort),
        groups=[
            *(own.groups or own.paths),
            *(f"tested {g}" for g in cohort.groups or cohort.paths),
        ],
        folds=[*map("".join, letters), *tested],
        sites=cohort.sites and [""] * len(own.paths) + cohort.sites,
        attributes={name: column(name) for name in own.attributes},
        roles=own.roles,
    )


def _in_the_benchmarks_classes(own: Index, cohort: Index) -> list[str]:
    classes, tested = {*(own.labels or ())}, cohort.labels or [""] * len(cohort.paths)
    spelt = spellings([*classes, *tested])
    by_spelling = {spelt[label]: label for label in classes}
    if unknown := sorted({label for label in tested if spelt[label] not in by_spelling}):
        raise InputError(
            f"it has the class {truncated_list(map(repr, unknown))}, and the benchmark's heads "
            f"know only {truncated_list(sorted(classes), 20)}. Name its classes alike, or leave "
            "those out."
        )
    return [by_spelling[spelt[label]] for label in tested]
