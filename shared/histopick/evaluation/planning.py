"""The evaluations that a suite asks of every checkpoint."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from histopick._utils.files import digest_of
from histopick._utils.text import truncated_list
from histopick.datasets.splits import has_folds
from histopick.errors import InputError
from histopick.evaluation.config import resolve, section_of
from histopick.evaluation.methods import CLASS_TOKENS, installed, method_named, scoring_of
from histopick.schemas.datasets import FOR_MEASUREMENTS, DatasetKind, Manifest
from histopick.schemas.settings import Precision, SampleSettings
from histopick.schemas.suites import HELD_OUT, Evaluation, EvaluationSpec, Suite
from histopick.scores.outcome import WORST_SITE

MAGNIFICATION_TOLERANCE = math.sqrt(2)  # halfway to the next power of a microscope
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
    silenced: str | None = None  # why it has no vote


def plan(suite: Suite, manifests: Mapping[str, Manifest], precision: Precision) -> list[Evaluation]:
    """List a suite's evaluations. `manifests` has each dataset that it names."""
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
                and wanted.silenced is None
                and not wanted.name.startswith(HELD_OUT),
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


def benchmark_method(name: str, asked: str | None, kind: DatasetKind, subject: object) -> str:
    """Return the method that was asked for, or else the usual one for such data."""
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
    is_subtype_task = name.startswith(HELD_OUT) and kind == "classes"
    return asked or ("logistic" if is_subtype_task else DEFAULT_METHODS[kind])


def require_no_pixels(evaluations: Iterable[Evaluation]) -> None:
    if needy := [each.name for each in evaluations if each.work.keys() - {CLASS_TOKENS}]:
        raise InputError(
            f"{truncated_list(needy)} would need the model itself, and a .npz holds only features. "
            "Leave that out, or give the model's weights."
        )


def total_work(stages: Iterable[Mapping[str, int]]) -> int:
    return sum(merged_work(stages).values())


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
        method = benchmark_method(given_name, benchmark.method, manifest.kind, dataset)
        section = section_of(settings, method)
        for name, variant, mpp in method_named(method).variants(given_name, section, manifest):
            if any(name == other.name for other in wanted):
                raise InputError(f"Two evaluations would be named {name}. Rename the benchmark.")
            silenced = None if name.startswith(HELD_OUT) else _mismatch(name, mpp, suite.mpp)
            wanted.append(PlannedEvaluation(name, method, dataset, variant, silenced))
    return wanted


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
