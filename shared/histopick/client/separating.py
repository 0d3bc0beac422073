"""Mend the leaks of datasets that are already packed, by giving their tiles another index."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path

from pydantic import RootModel

from histopick._utils.text import counted, listed
from histopick.client.api import Api
from histopick.client.datasets import register
from histopick.client.rescoring import KEPT
from histopick.datasets import leaks
from histopick.datasets.packed import PackedDataset
from histopick.errors import InputError
from histopick.schemas.datasets import MAX_REMARKS, DatasetInfo, Index, Manifest
from histopick.schemas.suites import Suite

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
    suite, voters = suite.model_copy(deep=True), dict[str, set[str]]()
    for name, benchmark in suite.benchmarks.items():
        dataset = api.dataset(benchmark.dataset)
        voters[name] = set().union(*_identities(api, dataset, _packed(api, dataset).index))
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
