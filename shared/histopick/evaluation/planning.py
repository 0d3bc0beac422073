"""Resolve a suite into evaluations, and find those that some weights still lack."""

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

from histopick._utils.files import digest_of
from histopick._utils.text import truncated_list
from histopick.datasets.splits import has_folds
from histopick.errors import InputError
from histopick.evaluation.methods import (
    CLASS_TOKENS,
    installed,
    method_named,
    resolve,
    scoring_of,
    section_of,
)
from histopick.schemas.datasets import FOR_MEASUREMENTS, DatasetKind, Manifest
from histopick.schemas.settings import (
    DEFAULT_PRECISION,
    DEFAULT_REPEATS,
    Pool,
    Precision,
    SampleSettings,
)
from histopick.schemas.suites import Evaluation, EvaluationSpec, Scoring, Suite
from histopick.scores.outcome import WORST_SITE

MAGNIFICATION_TOLERANCE = math.sqrt(2)  # halfway to the next power of a microscope
LEAST_SAMPLE, MOST_SAMPLE = 1000, 5000  # tiles that screen a candidate
WORTH_A_JOB = 500  # forward passes; a job loads the weights anew
DEFAULT_METHODS = {
    "classes": "linear",
    "bags": "attention",
    "slides": "slide",
    "nuclei": "nuclei",
    "masks": "semantic",
}


class PlannedEvaluation(NamedTuple):
    name: str
    method: str
    dataset: str
    settings: SampleSettings
    is_held_out: bool = False
    silenced: str | None = None  # why it has no vote
    sample_of: str | None = None


class ResolvedSuite(NamedTuple):
    suite: Suite  # with the defaults that its run keeps
    pool: Pool
    precision: Precision
    evaluations: list[Evaluation]


class Scorable(Protocol):
    """An evaluation, as the client or the database has it."""

    @property
    def dataset(self) -> Hashable: ...

    @property
    def protocol_digest(self) -> str: ...

    @property
    def scoring(self) -> Scoring: ...

    @property
    def votes(self) -> bool: ...

    @property
    def decides(self) -> bool: ...

    @property
    def work(self) -> Mapping[str, int]: ...


E = TypeVar("E", bound=Scorable)


def resolve_suite(
    suite: Suite, manifests: Mapping[str, Manifest], pool: Pool, repeats: int | None = None
) -> ResolvedSuite:
    """Decide where and how a suite is scored. The registry, a dry run and `measure` all call it.

    `pool` and `repeats` are the run's, which it keeps unless the suite's config says otherwise.
    `manifests` has each dataset that the suite names.
    """
    pool = suite.settings().pool or pool
    precision = suite.settings().precision or (
        "bfloat16" if suite.is_bfloat16 and pool == "gpu" else DEFAULT_PRECISION[pool]
    )
    decoder = {"mixed_precision": precision != "float32"}
    suite = suite.with_defaults(repeats=repeats or DEFAULT_REPEATS, nuclei=decoder)
    return ResolvedSuite(suite, pool, precision, plan(suite, manifests, precision))


def missing_jobs(
    weights: str | None, evaluations: Iterable[E], scored: Container[tuple[str | None, str]]
) -> list[list[E]]:
    """Group what some weights still lack into jobs, by dataset.

    What has no say in the recommendation is a job of its own, unless it adds too few passes.
    """
    due = [each for each in evaluations if (weights, each.protocol_digest) not in scored]
    jobs, deciding = defaultdict(list), {each.dataset for each in due if each.decides}
    for evaluation in due:
        is_apart = evaluation.dataset in deciding and _added_work(evaluation, due) >= WORTH_A_JOB
        jobs[evaluation.dataset, is_apart].append(evaluation)
    return [*jobs.values()]


def comes_free(evaluation: Scorable, every: Iterable[Scorable]) -> bool:
    """Tell whether the evaluations that decide make all the forward passes that this one needs."""
    return not _added_work(evaluation, every)


def _added_work(evaluation: Scorable, every: Iterable[Scorable]) -> int:
    done = merged_work(e.work for e in every if e.decides and e.dataset == evaluation.dataset)
    return sum(max(0, amount - done.get(stage, 0)) for stage, amount in evaluation.work.items())


def for_the_collapse_check(evaluations: Iterable[E]) -> list[E]:
    """Choose the diagnostics, and the rank metrics that need only the tiles' own features."""
    every = [e for e in evaluations if e.scoring.role == "rank"]
    costly = [e for e in every if e.votes and e.work.keys() != {CLASS_TOKENS}]
    return [e for e in every if e not in costly] or costly


def work_of(evaluations: Iterable[Scorable]) -> int:
    """Count the forward passes that one checkpoint needs."""
    by_dataset = defaultdict(list)
    for evaluation in evaluations:
        by_dataset[evaluation.dataset].append(evaluation.work)
    return sum(sum(merged_work(stages).values()) for stages in by_dataset.values())


def plan(suite: Suite, manifests: Mapping[str, Manifest], precision: Precision) -> list[Evaluation]:
    """Give each of a suite's evaluations its protocol."""
    settings = suite.settings()
    evaluations = []
    for wanted in planned_evaluations(suite, manifests):
        method, manifest = method_named(wanted.method), manifests[wanted.dataset]
        data = [shard.blobs() for shard in manifest.shards_for(wanted.settings.tiles)]
        # Rank metrics ignore labels, so the same tiles score once, labelled or not.
        labels = None if method.role == "rank" else [manifest.index, manifest.mpp]
        has_sites, scoring = manifest.about.sites > 1, scoring_of(method)
        if method.by_site and has_sites:
            scoring.extras += [WORST_SITE]
        uses_sites = method.by_site or getattr(wanted.settings, "unseen_sites", None)
        protocol = EvaluationSpec(
            method=wanted.method,
            version=method.version,
            settings=_stored(wanted.settings),
            seed=settings.seed,
            data=digest_of([data, labels]),
            branch=suite.branch,
            precision=precision,
            encoder=settings.encoder,
            model=suite.model,
            key=suite.key,
            folds=has_folds(manifest, wanted.settings) or None,
            details=manifest.about.details
            if method.reads_columns or (uses_sites and has_sites)
            else None,
        )
        evaluations.append(
            Evaluation(
                name=wanted.name,
                dataset=wanted.dataset,
                protocol=protocol,
                scoring=scoring,
                votes=method.votes
                and not (wanted.silenced or wanted.is_held_out or wanted.sample_of),
                sample_of=wanted.sample_of,
                is_held_out=wanted.is_held_out,
                work=method.work(wanted.settings, manifest),
            )
        )
    return evaluations


def _stored(settings: SampleSettings) -> dict[str, Any]:
    """Dump the settings, without those that default to None, so a new one changes no protocol."""
    fields = type(settings).model_fields
    cleared = [
        name for name, value in settings if value is None and fields[name].default is not None
    ]
    return settings.model_dump(mode="json", exclude_none=True) | dict.fromkeys(cleared)


def benchmark_method(suite: Suite, name: str, kind: DatasetKind, subject: object) -> str:
    """Return the method that was asked for, or else the usual one for such data."""
    if source := suite.tasks()[name].source:
        return benchmark_method(suite, source, kind, subject)
    asked = suite.tasks()[name].method
    method = asked and method_named(asked, is_rank=False)
    if kind not in (*DEFAULT_METHODS, *(method.kinds if method else ())):
        raise InputError(
            f"{subject} has no labels, so it cannot be a benchmark. "
            "Give a folder for each class, a manifest with labels, or images/ beside masks/. "
            + FOR_MEASUREMENTS
        )
    if method and kind not in method.kinds:
        fitting = [n for n, m in installed().items() if m.role != "rank" and kind in m.kinds]
        raise InputError(
            f"{subject} does not suit the {asked} method. Use {truncated_list(fitting)}."
        )
    is_subtype_task = name not in suite.benchmarks and kind == "classes"
    return asked or ("logistic" if is_subtype_task else DEFAULT_METHODS[kind])


def require_no_pixels(evaluations: Iterable[Evaluation]) -> None:
    if needy := [each.name for each in evaluations if each.work.keys() - {CLASS_TOKENS}]:
        raise InputError(
            f"{truncated_list(needy)} would need the model itself, and a .npz holds only features. "
            "Leave that out, or give the model's weights."
        )


def merged_work(stages: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """Merge the work of one dataset's evaluations, which do each stage only once."""
    most: dict[str, int] = {}
    for work in stages:
        most |= {stage: max(amount, most.get(stage, 0)) for stage, amount in work.items()}
    return most


def planned_evaluations(suite: Suite, manifests: Mapping[str, Manifest]) -> list[PlannedEvaluation]:
    settings = resolve(suite.profile, suite.config)
    wanted = [
        PlannedEvaluation(metric, metric, suite.tiles, section_of(settings, metric))
        for metric in dict.fromkeys(suite.rank_metrics)
        if method_named(metric, is_rank=True) and suite.tiles
    ]
    for given_name, benchmark in suite.tasks().items():
        dataset, manifest = benchmark.dataset, manifests[benchmark.dataset]
        method = benchmark_method(suite, given_name, manifest.kind, dataset)
        section = section_of(settings, method, suite.settings_of(given_name))
        is_held_out = given_name not in suite.benchmarks
        if benchmark.source:  # its dataset's folds say which items train
            section = section.model_copy(update={"tiles": None, "unseen_sites": None})
        for name, variant, mpp in method_named(method).variants(given_name, section, manifest):
            if any(name == other.name for other in wanted):
                raise InputError(f"Two evaluations would be named {name}. Rename the benchmark.")
            silenced = None if is_held_out else _mismatch(name, mpp, suite.mpp)
            wanted.append(PlannedEvaluation(name, method, dataset, variant, is_held_out, silenced))
    samples = (
        _sample_of(each, manifests[each.dataset]) for each in wanted if suite.budget == "auto"
    )
    return [*wanted, *filter(None, samples)]


def _sample_of(benchmark: PlannedEvaluation, manifest: Manifest) -> PlannedEvaluation | None:
    """Plan a large benchmark of tiles again, on its first tiles. Their embeddings serve both."""
    tiles = min(MOST_SAMPLE, manifest.sample_size(benchmark.settings.tiles) // 4)
    tiles -= tiles % LEAST_SAMPLE  # whole shards are embedded
    votes = not (benchmark.is_held_out or benchmark.silenced)
    if not votes or benchmark.method not in ("linear", "logistic", "eva") or tiles < LEAST_SAMPLE:
        return None
    settings = benchmark.settings.model_copy(update={"tiles": tiles})
    name = f"{benchmark.name}_sample"
    return benchmark._replace(name=name, settings=settings, sample_of=benchmark.name)


def _mismatch(name: str, mpp: float | None, trained_at: list[float]) -> str | None:
    """Say why a benchmark has no vote, if the encoder was trained at one other magnification."""

    def alike(a: float, b: float) -> bool:
        return max(a / b, b / a) < MAGNIFICATION_TOLERANCE

    single = trained_at and alike(min(trained_at), max(trained_at))
    if not (single and mpp) or alike(mpp, trained_at[0]):
        return None
    return (
        f"{name} has no vote: it is at {mpp:g} µm/px, and the run was trained at {trained_at[0]:g}."
    )
