"""The evaluations that a suite asks of every checkpoint."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from histopick.errors import InputError, some
from histopick.evaluation.methods import METHODS, Method
from histopick.files import digest_of
from histopick.schemas.datasets import DatasetKind, Index, Manifest, Shard
from histopick.schemas.settings import Precision, SampleSettings, Settings, SplitSettings
from histopick.schemas.suites import HELD_OUT, Evaluation, Protocol, Suite

MAGNIFICATION_TOLERANCE = math.sqrt(2)  # halfway to the next power of a microscope


class _Wanted(NamedTuple):
    name: str
    method: str
    dataset: str
    settings: SampleSettings
    silenced: str | None = None  # why it has no vote


def plan(suite: Suite, manifests: Mapping[str, Manifest], precision: Precision) -> list[Evaluation]:
    """`manifests` has each dataset that the suite names."""
    settings = suite.settings()
    evaluations = []
    for wanted in _wanted(suite, manifests):
        method, manifest = METHODS[wanted.method], manifests[wanted.dataset]
        data = [shard.blobs() for shard in manifest.shards_for(wanted.settings.tiles)]
        # Rank metrics ignore labels, so the same tiles score once, labelled or not.
        labels = None if method.role == "rank" else [manifest.index, manifest.mpp]
        protocol = Protocol(
            method=wanted.method,
            version=method.version,
            settings=wanted.settings.model_dump(mode="json", exclude_none=True),
            seed=settings.seed,
            data=digest_of([data, labels]),
            branch=suite.branch,
            precision=precision,
            encoder=settings.encoder,
        )
        evaluations.append(
            Evaluation(
                name=wanted.name,
                dataset=wanted.dataset,
                protocol=protocol,
                votes=wanted.silenced is None and not wanted.name.startswith(HELD_OUT),
                work=method.work(wanted.settings, manifest),
            )
        )
    return evaluations


def review(
    suite: Suite, manifests: Mapping[str, Manifest], index_of: Callable[[str], Index]
) -> list[str]:
    """Refuse data that cannot serve its benchmark, and list what the scores' reader must know."""
    settings = suite.settings()
    warnings = []
    for name, method_name, dataset, section, silenced in _wanted(suite, manifests):
        method, manifest = METHODS[method_name], manifests[dataset]
        warnings += [silenced] if silenced else []
        if name.startswith(HELD_OUT):
            warnings += [
                f"{name} has tiles of the {other} benchmark, so it is not held out."
                for other, benchmark in suite.benchmarks.items()
                if overlap(manifest.shards, manifests[benchmark.dataset].shards)
            ]
        elif method.role != "rank" and len(suite.mpp) == 1 and manifest.mpp is None:
            warnings.append(f"{name} states no µm/px, so it votes whatever its magnification.")
        if manifest.tiling and manifest.tiling != settings.benchmark_slides:
            cut = some(f"{key} = {value}" for key, value in manifest.tiling if value)
            warnings.append(f"{name} was tiled before, with {cut}, and is used as it is.")
        if method.check:
            found = check_data(method, index_of(dataset), settings, f"Benchmark {name} ({dataset})")
            warnings += [f"{name}: {warning}" for warning in found]
        if method.role == "rank" and (manifest.count < 2 or manifest.kind not in method.kinds):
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
            warnings.append(
                f"The rank tiles are also the {name} benchmark's. The method expects unlabelled "
                "tiles that were held out of pre-training."
            )
    return warnings


def check_data(method: Method, index: Index, settings: Settings, subject: object) -> list[str]:
    section = section_of(settings, method)
    try:
        return (
            method.check(index.first(section.tiles), section, settings.seed) if method.check else []
        )
    except InputError as error:
        raise InputError(f"{subject}: {error}") from None


def benchmark_method(name: str, asked: str | None, kind: DatasetKind, subject: object) -> str:
    benchmarks = {key: method for key, method in METHODS.items() if method.role != "rank"}
    if asked is not None and asked not in benchmarks:
        raise InputError(f"There is no method {asked!r}. The methods are: {some(benchmarks, 20)}.")
    fitting = [key for key, method in benchmarks.items() if kind in method.kinds]
    if not fitting:
        raise InputError(
            f"{subject} has no labels, so it cannot be a benchmark. "
            "Give a folder for each class, a manifest with labels, or images/ beside masks/."
        )
    if asked is not None and asked not in fitting:
        raise InputError(f"{subject} does not suit the {asked} method. Use {some(fitting)}.")
    is_subtype_task = name.startswith(HELD_OUT) and "logistic" in fitting
    return asked or ("logistic" if is_subtype_task else fitting[0])


def section_of(settings: Settings, method: Method) -> SampleSettings:
    """With the repeats that apply to it: its own, or for a cheap method the config's."""
    section: SampleSettings = getattr(settings, method.section)
    if not isinstance(section, SplitSettings):
        return section
    repeats = section.repeats or (settings.repeats if method.is_cheap else None)
    return section.model_copy(update={"repeats": None if repeats == 1 else repeats})


def total_work(stages: Iterable[Mapping[str, int]]) -> int:
    return sum(merged_work(stages).values())


def merged_work(stages: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """Of evaluations of one dataset, which do each stage only once."""
    most: dict[str, int] = {}
    for work in stages:
        most |= {stage: max(amount, most.get(stage, 0)) for stage, amount in work.items()}
    return most


def has_a_voting_benchmark(suite: Suite, manifests: Mapping[str, Manifest]) -> bool:
    voting = (each for each in plan(suite, manifests, "float32") if each.votes)
    return any(METHODS[each.protocol.method].role != "rank" for each in voting)


def overlap(first: Iterable[Shard], second: Iterable[Shard]) -> bool:
    return not {shard.digest for shard in first}.isdisjoint(shard.digest for shard in second)


def _wanted(suite: Suite, manifests: Mapping[str, Manifest]) -> list[_Wanted]:
    settings = suite.settings()
    wanted = [
        _Wanted(metric, metric, suite.tiles, section_of(settings, METHODS[metric]))
        for metric in dict.fromkeys(suite.rank_metrics)
        if suite.tiles
    ]
    for given_name, benchmark in suite.tasks().items():
        dataset, manifest = benchmark.dataset, manifests[benchmark.dataset]
        method = benchmark_method(given_name, benchmark.method, manifest.kind, dataset)
        section = section_of(settings, METHODS[method])
        for name, variant, mpp in METHODS[method].variants(given_name, section, manifest):
            if any(name == other.name for other in wanted):
                raise InputError(f"Two evaluations would be named {name}. Rename the benchmark.")
            silenced = None if name.startswith(HELD_OUT) else _mismatch(name, mpp, suite.mpp)
            wanted.append(_Wanted(name, method, dataset, variant, silenced))
    return wanted


def _mismatch(name: str, mpp: float | None, trained_at: list[float]) -> str | None:
    """An encoder that was trained at one magnification is judged only at that one."""

    def alike(a: float, b: float) -> bool:
        return max(a / b, b / a) < MAGNIFICATION_TOLERANCE

    single = trained_at and alike(min(trained_at), max(trained_at))
    if not (single and mpp) or alike(mpp, trained_at[0]):
        return None
    return (
        f"{name} has no vote: it is at {mpp:g} µm/px, and the run was trained at {trained_at[0]:g}."
    )
