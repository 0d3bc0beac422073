"""Give a run its suite: check the data, settle the protocols, and queue what is missing."""

from collections import Counter
from typing import Any

from sqlalchemy import delete, exists, select

from histopick._utils.text import truncated_list
from histopick.errors import ConflictError, InputError
from histopick.evaluation import planning
from histopick.evaluation.review import overlap, review
from histopick.schemas.datasets import Index, Manifest
from histopick.schemas.readings import Reading, detected_in
from histopick.schemas.runs import CheckpointUpdate
from histopick.schemas.settings import DEFAULT_REPEATS, EncoderSettings
from histopick.schemas.suites import Suite
from histopick_registry.transfers import read_index
from histopick_store.access import Scope
from histopick_store.database import insert
from histopick_store.models import Checkpoint, Evaluation, Metric, Run, Score, StoredSpec
from histopick_store.reconcile import reconcile
from histopick_store.results import colliding, computed_names


def apply_suite(scope: Scope, run: Run, suite: Suite) -> None:
    db = scope.db
    suite = suite.model_copy(update={"detected": _detected(scope, run, suite)})
    datasets = {name: scope.dataset_named(name) for name in suite.dataset_names()}
    manifests = {name: Manifest.model_validate(d.manifest) for name, d in datasets.items()}

    def index_of(name: str) -> Index:
        return read_index(scope, datasets[name].team_id, manifests[name])

    run.repeats = run.repeats or DEFAULT_REPEATS
    pool = run.pool or scope.caller.store.default_pool
    resolved = planning.resolve_suite(suite, manifests, pool, run.repeats)
    run.pool, run.precision = resolved.pool, resolved.precision
    run.warnings = review(resolved.suite, manifests, index_of)
    if run.training and suite.tiles:
        trained_on = Manifest.model_validate(run.training.dataset.manifest).training_shards
        if overlap(trained_on, manifests[suite.tiles].shards):
            seen = (
                "The tiles for the rank metrics are also trained on. The paper measures them on "
                "tiles that the encoder has never seen; give such tiles with --rank-tiles."
            )
            run.warnings = [*run.warnings, seen]
    # Pinned to their teams, or a dataset of the same name could later take their place.
    foreign = {
        n: f"{d.team.name}/{d.name}" for n, d in datasets.items() if d.team_id != run.team_id
    }
    run.suite = suite.renamed(foreign).model_dump(mode="json")

    run.evaluations.clear()
    db.flush()
    for planned in resolved.evaluations:
        digest, spec = planned.protocol.digest, planned.protocol.model_dump(mode="json")
        db.execute(insert(db, StoredSpec).values(digest=digest, spec=spec).on_conflict_do_nothing())
        run.evaluations.append(
            Evaluation(
                name=planned.name,
                dataset=datasets[planned.dataset],
                protocol=db.get_one(StoredSpec, digest),
                stored_scoring=planned.scoring.model_dump(),
                votes=planned.votes,
                is_held_out=planned.is_held_out,
                sample_of=planned.sample_of,
                work=planned.work,
            )
        )
    db.flush()
    _require_distinct_names(scope, run)
    reconcile(db, run)


def follow_reading(scope: Scope, run: Run, update: CheckpointUpdate) -> None:
    """Plan the run anew if a new checkpoint has corrected what was assumed about its model."""
    if not (run.suite and update.reading):
        return
    suite = Suite.model_validate(run.suite)
    is_no_news = detected_in([update.reading], suite.branch, suite.detected) == suite.detected
    if not (is_no_news and update.more_follow) and _detected(scope, run, suite) != suite.detected:
        apply_suite(scope, run, suite)


def _detected(scope: Scope, run: Run, suite: Suite) -> dict[str, Any]:
    stored = select(Checkpoint.reading).filter_by(run_id=run.id).order_by(Checkpoint.epoch)
    readings = [
        Reading.model_validate(each) for each in scope.db.scalars(stored) if each is not None
    ]
    detected = detected_in(readings, suite.branch, suite.detected)
    EncoderSettings.checked(detected, "The reading's corrections")
    return detected


def _require_distinct_names(scope: Scope, run: Run) -> None:
    if repeated := [name for name, count in Counter(computed_names(run)).items() if count > 1]:
        raise InputError(f"Two benchmarks would both give {truncated_list(repeated)}. Rename one.")
    has_values = exists().where(Score.metric_id == Metric.id)
    scope.db.execute(delete(Metric).where(Metric.run_id == run.id, ~has_values))
    reported = select(Metric.name).filter_by(run_id=run.id)
    if taken := colliding(run, scope.db.scalars(reported)):
        raise ConflictError(
            f"Run {run.name} already has reported values of {truncated_list(taken)}, "
            "which this suite would "
            "compute. Rename the benchmark, or leave that rank metric out."
        )
