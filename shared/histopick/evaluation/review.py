"""Whether a suite's data can serve it, and what the reader of its scores must know."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import compress
from operator import not_

from histopick._utils.text import listed, truncated_list
from histopick.datasets.groups import SLIDE_KEYS, known_group
from histopick.datasets.leaks import identities
from histopick.errors import InputError
from histopick.evaluation.config import resolve, section_of
from histopick.evaluation.methods import method_named
from histopick.evaluation.planning import planned_evaluations
from histopick.evaluation.scarcity import of_sites, shortages
from histopick.schemas.datasets import EXAMPLE, FOR_MEASUREMENTS, Index, Manifest, Shard
from histopick.schemas.settings import Settings
from histopick.schemas.suites import HELD_OUT, Suite
from histopick.tables.names import key


def review(
    suite: Suite, manifests: Mapping[str, Manifest], index_of: Callable[[str], Index]
) -> list[str]:
    """Refuse data that cannot serve its benchmark, and list what the scores' reader must know."""
    settings = resolve(suite.profile, suite.config)
    warnings: list[str] = []
    findings, with_rank_tiles = defaultdict(list), []  # each is said once, of all its benchmarks
    for name, method_name, dataset, section, silenced in planned_evaluations(suite, manifests):
        method, manifest = method_named(method_name), manifests[dataset]
        warnings += filter(None, [silenced])
        needs_classes = method.role != "rank" and "tiles" not in method.kinds
        warnings += [
            _without_names(warning)
            for warning in manifest.about.warnings
            if needs_classes or not warning.endswith(FOR_MEASUREMENTS)
        ]
        if name.startswith(HELD_OUT):
            _require_held_out(name, dataset, suite, index_of)
        elif method.role != "rank" and len(suite.mpp) == 1 and manifest.mpp is None:
            warnings.append(f"{name} states no µm/px, so it votes whatever its magnification.")
        if manifest.tiling and manifest.tiling != settings.benchmark_slides:
            cut = truncated_list(f"{part} = {value}" for part, value in manifest.tiling if value)
            warnings.append(f"{name} was tiled before, with {cut}, and is used as it is.")
        if method.role != "rank":
            index = index_of(dataset).first(section.tiles)
            found = check_data(method_name, index, settings, f"Benchmark {name} ({dataset})")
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

    def units(of: str) -> set[str]:
        index = index_of(of)
        left_out = index.left_out or [False] * len(index.paths)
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


def check_data(method: str, index: Index, settings: Settings, subject: object) -> list[str]:
    section = section_of(settings, method)
    try:
        return [*method_named(method).check(index.first(section.tiles), section, settings.seed)]
    except InputError as error:
        raise InputError(f"{subject}: {error}") from None


def overlap(first: Iterable[Shard], second: Iterable[Shard]) -> bool:
    return not {shard.digest for shard in first}.isdisjoint(shard.digest for shard in second)
