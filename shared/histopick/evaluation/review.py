"""Whether a suite's data can serve it, and what the reader of its scores must know."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import compress
from operator import not_

from histopick._utils.text import counted, listed, truncated_list
from histopick.datasets.groups import SLIDE_KEYS, known_group
from histopick.datasets.leaks import identities
from histopick.errors import InputError
from histopick.evaluation.methods import Method, method_named, resolve
from histopick.evaluation.planning import planned_evaluations
from histopick.schemas.datasets import (
    EXAMPLE,
    FOLD_LETTERS,
    FOR_MEASUREMENTS,
    DatasetKind,
    Index,
    Manifest,
    Shard,
)
from histopick.schemas.settings import SampleSettings
from histopick.schemas.suites import Suite
from histopick.scores.scorer import FEW_GROUPS
from histopick.tables.names import key

# With 20 on each side, an AUC of 0.8 still has a 95% interval of about ±0.14 (Hanley and McNeil).
PATIENTS_OF_A_CLASS = 20


def review(
    suite: Suite, manifests: Mapping[str, Manifest], index_of: Callable[[str], Index]
) -> list[str]:
    """Refuse data that cannot serve its benchmark, and list what the scores' reader must know."""
    settings = resolve(suite.profile, suite.config)
    warnings: list[str] = []
    findings, with_rank_tiles = defaultdict(list), []  # each is said once, of all its benchmarks
    for planned in planned_evaluations(suite, manifests):
        name, method_name, dataset, section, is_held_out, silenced, sample_of = planned
        if sample_of:
            continue
        method, manifest = method_named(method_name), manifests[dataset]
        warnings += filter(None, [silenced])
        needs_classes = method.role != "rank" and "tiles" not in method.kinds
        warnings += [
            _without_names(warning)
            for warning in manifest.about.warnings
            if needs_classes or not warning.endswith(FOR_MEASUREMENTS)
        ]
        if method_name == "eva" and not manifest.for_eva:
            warnings.append(f"{name}: {dataset} was not resized as eva does it. Give its path.")
        if is_held_out:
            _require_held_out(name, dataset, suite, index_of)
        elif method.role != "rank" and len(suite.mpp) == 1 and manifest.mpp is None:
            warnings.append(f"{name} states no µm/px, so it votes whatever its magnification.")
        if manifest.tiling and manifest.tiling != settings.benchmark_slides:
            cut = truncated_list(f"{part} = {value}" for part, value in manifest.tiling if value)
            warnings.append(f"{name} was tiled before, with {cut}, and is used as it is.")
        if method.role != "rank":
            index = index_of(dataset).first(section.tiles)
            found = check_data(
                method_name, index, section, settings.seed, f"Benchmark {name} ({dataset})"
            )
            found += shortages(method, manifest.kind, index)
            found += of_sites(index) if method.by_site else ()
            group = next((c for c, role in manifest.about.columns.items() if role == "group"), "")
            if (
                "slides" in method.kinds
                and key(group) in SLIDE_KEYS
                and not known_group(index.paths[0])
            ):
                found.append(
                    f"it is grouped by `{group}`, so a patient with several slides may be in both "
                    "the training and the test split, which inflates the score. Add a `patient` "
                    "column."
                )
            if getattr(section, "unseen_sites", None) and index.splits:
                found.append("it is split by site, so its own split is not used.")
            known = "".join(manifest.about.warnings)
            for warning in found:
                if warning not in known:
                    findings[_without_names(warning)].append(name)
        if method.role == "rank" and (
            manifest.count < 2 or manifest.kind not in ("tiles", "classes")
        ):
            raise InputError(f"Rank metrics need many tiles, and {dataset} is not a set of tiles.")
        if manifest.unpacked and (section.tiles is None or manifest.count < 0.99 * section.tiles):
            warnings.append(
                f"{name}: only {manifest.count:,} items of {dataset} were packed, fewer than the "
                f"{suite.profile} profile takes. Give the folder again to use more."
            )
        if (
            method.role != "rank"
            and suite.tiles
            and overlap(manifests[suite.tiles].shards, manifest.shards)
        ):
            with_rank_tiles.append(name)
    warnings += [f"{listed(dict.fromkeys(names), 10)}: {what}" for what, names in findings.items()]
    if with_rank_tiles:
        warnings.append(
            f"The rank tiles are also those of the {_benchmarks(with_rank_tiles)}. The paper "
            "measures rank metrics on separate tiles, which were left out of pre-training. Give "
            "such tiles with --tiles."
        )
    return warnings


def _require_held_out(
    name: str, dataset: str, suite: Suite, index_of: Callable[[str], Index]
) -> None:
    """Guard a suite that came by the REST API. histopick's client has left such items out."""

    is_external = any(task.cohort for task in suite.held_out.values() if task.dataset == dataset)

    def units(of: str) -> set[str]:
        index = index_of(of)
        left_out = index.left_out or [False] * len(index.paths)
        if of == dataset and is_external and index.folds:
            left_out = [FOLD_LETTERS["test"] not in own for own in index.folds]
        return set().union(*compress(identities(index, None), map(not_, left_out)))

    own = units(dataset)
    if voters := [
        other
        for other, benchmark in suite.benchmarks.items()
        if benchmark.dataset == dataset or own & units(benchmark.dataset)
    ]:
        raise InputError(
            f"{name} has patients or tiles of the {_benchmarks(voters)}, so it is not held out. "
            "Set the suite with `histopick evaluate`, which leaves those out."
        )


def _benchmarks(names: list[str]) -> str:
    return f"{listed(names, 10)} benchmark{'s' * (len(names) > 1)}"


def _without_names(warning: str) -> str:
    """Take the items' names out of a warning, as more people may read a run than its datasets."""
    return warning.partition(EXAMPLE)[0]


def check_data(
    method: str, index: Index, section: SampleSettings, seed: int, subject: object
) -> list[str]:
    try:
        return [*method_named(method).check(index.first(section.tiles), section, seed)]
    except InputError as error:
        raise InputError(f"{subject}: {error}") from None


def overlap(first: Iterable[Shard], second: Iterable[Shard]) -> bool:
    return not {shard.digest for shard in first}.isdisjoint(shard.digest for shard in second)


def of_sites(index: Index) -> Iterator[str]:
    members = _members(index.sites or [], (index.groups or index.paths) if index.sites else [])
    if few := [f"{len(own)} at {site}" for site, own in members if site and len(own) < FEW_GROUPS]:
        unit = "patients or slides" if index.groups else "items"
        yield (
            f"some sites have few {unit} ({truncated_list(few)}), so their own scores are rough. "
            f"Each needs {FEW_GROUPS}."
        )


def shortages(method: Method, kind: DatasetKind, index: Index) -> Iterator[str]:
    patients = index.groups or index.paths
    unit = "patient" if index.groups else "slide"
    if kind == "slides" and index.labels and method.role == "classification":
        members = _members(index.labels, patients)
        if few := [
            f"{len(own)} of {label}" for label, own in members if len(own) < PATIENTS_OF_A_CLASS
        ]:
            yield (
                f"it has too few {unit}s ({truncated_list(few)}), so even a perfect score may be "
                f"luck. It needs {PATIENTS_OF_A_CLASS} of each class."
            )
    elif kind == "slides" and (count := len({*patients})) < 2 * PATIENTS_OF_A_CLASS:
        yield (
            f"it has only {counted(count, unit)}, so even a high score may be luck. "
            f"It needs {2 * PATIENTS_OF_A_CLASS}."
        )
    elif index.groups and (count := len({*patients})) < FEW_GROUPS:
        yield (
            f"its tiles are from only {count} patients or slides, so its scores say little about "
            f"others. It needs {FEW_GROUPS}."
        )
    if method.by_site and method.role == "classification" and index.sites and index.labels:
        if plain := [
            site for site, own in _members(index.sites, index.labels) if site and len(own) < 2
        ]:
            yield (
                f"there is only one class at {truncated_list(plain)}, so a classifier can score "
                "by recognising the site. Each site needs 2 classes."
            )
        if index.sites.count(""):
            yield (
                f"{counted(index.sites.count(''), 'item')} with no site are left out of the "
                "scores by site."
            )


def _members(keys: list[str], values: list[str]) -> list[tuple[str, set[str]]]:
    members = defaultdict(set)
    for name, value in zip(keys, values, strict=True):
        members[name].add(value)
    return sorted(members.items())
