"""A run's scores: the results for its weights under its protocols, and what the user reported."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from sqlalchemy import ColumnElement, Select, Text, literal, select
from sqlalchemy.orm import Session, undefer

from histopick._utils.arrays import Array
from histopick._utils.text import listed
from histopick.errors import InputError
from histopick.evaluation.result_files import StoredResult
from histopick.schemas.common import Notice
from histopick.schemas.readings import Reading
from histopick.schemas.selections import TableOptions
from histopick.schemas.suites import EvaluationSpec, Suite
from histopick.scores.outcome import BY_SITE, WORST_SITE
from histopick.tables import companions, names
from histopick.tables.table import Floor, ScoreTable, make_columns, with_options
from histopick_store.blobs import Blobs
from histopick_store.database import insert
from histopick_store.models import (
    Checkpoint,
    EvaluateSpec,
    Evaluation,
    Job,
    Metric,
    Result,
    Run,
    Score,
)

Results = dict[tuple[str, str], Result]


def results_of(
    db: Session, run: Run, *which: ColumnElement[bool], resampled: bool = False, floor: bool = False
) -> Results:
    """Return the results by weights and protocol, for the checkpoints that `which` selects.

    `floor` adds those of the run's random weights.
    """
    weights = select(Checkpoint.weights).where(Checkpoint.run_id == run.id, *which)
    protocols = [evaluation.protocol_digest for evaluation in run.evaluations]
    query = select(Result).where(
        Result.team_id == run.team_id,
        Result.weights.in_(weights.union(select(literal(run.floor, Text))) if floor else weights),
        Result.protocol_digest.in_(protocols),
    )
    query = (
        query.options(undefer(Result.resampled), undefer(Result.repeated)) if resampled else query
    )
    return {(result.weights, result.protocol_digest): result for result in db.scalars(query)}


def computed_names(run: Run) -> list[str]:
    return [name for evaluation in run.evaluations for name in evaluation.metric_names.values()]


def colliding(run: Run, reported: Iterable[str]) -> list[str]:
    """Return the names that the run computes itself, however they are spelled."""
    taken = {names.key(name) for name in ("epoch", *computed_names(run))}
    return [name for name in dict.fromkeys(reported) if names.key(name) in taken]


def run_table(db: Session, run: Run, options: TableOptions | None = None) -> ScoreTable:
    if options and options.axis not in (None, run.axis):
        raise InputError(f"Run {run.name} was recorded by {run.axis}, so it has no other axis.")
    columns = (
        Checkpoint.id,
        Checkpoint.epoch,
        Checkpoint.loss,
        Checkpoint.file,
        Checkpoint.weights,
        Checkpoint.pruned,
        Checkpoint.in_budget,
        Checkpoint.reading,
    )
    rows = db.execute(select(*columns).filter_by(run_id=run.id).order_by(Checkpoint.epoch)).all()
    ids, epochs, losses, files, weights, *_ = zip(*rows, strict=True) if rows else [()] * 5
    table = ScoreTable(
        epochs=list(epochs),
        columns={},
        axis=run.axis,
        model=run.model_in([(row.epoch, row.file) for row in rows]),
        files={epoch: file for epoch, file in zip(epochs, files, strict=True) if file},
        weights={epoch: digest for epoch, digest in zip(epochs, weights, strict=True) if digest},
    )
    table.notices += (Notice("suite", warning) for warning in run.warnings)
    table.notices += _reading_warnings(run, [row.reading for row in rows])
    values: dict[str, Array] = {}
    if any(loss is not None for loss in losses):
        values["loss"] = np.array(losses, float)
    unasked = {
        row.epoch: "(outside the budget)" for row in rows if run.budget and not row.in_budget
    }
    unasked |= {row.epoch: "(pruned)" for row in rows if row.pruned}
    unasked |= {row.epoch: "(no weights)" for row in rows if not row.weights}
    stored = results_of(db, run, resampled=True, floor=True) if run.evaluations else {}
    results = _add_computed(db, run, stored, table, values, unasked) if run.evaluations else {}
    _add_reported(db, run, table, values, {row_id: place for place, row_id in enumerate(ids)})

    evaluations = {e.metric_names[e.scoring.score]: e for e in run.evaluations}
    draws = {
        name: (
            _stacked([r.resampled if r else [] for r in found]),
            _stacked([r.repeated if r else [] for r in found]),
        )
        for name, found in results.items()
    }
    table.stated = with_options(table.stated, options, values) if options else table.stated
    described = _shared_datasets(run, values)
    for name in draws:
        described |= companions.noise_columns(name, values[name], *draws[name])
    values |= {name: column for name, column in described.items() if name not in values}
    table.columns = make_columns(values, table.stated)
    for name, (resampled, repeated) in draws.items():
        table.columns[name] = replace(
            table.columns[name],
            protocol=EvaluationSpec.model_validate(evaluations[name].protocol.spec).measurement(),
            is_label_free=evaluations[name].scoring.role == "rank",
            resampled=resampled,
            repeated=repeated,
            floor=_floor_in(stored, run, evaluations[name]),
        )
    voting = (c for c in table.columns.values() if c.role != "ignored" and c.protocol)
    table.is_searched = run.budget == "auto" and not all(c.known.all() for c in voting)
    table.notices = list(dict.fromkeys(table.notices))
    return table


def _floor_in(results: Results, run: Run, evaluation: Evaluation) -> Floor | None:
    result = results.get((run.floor or "", evaluation.protocol_digest))
    if not result or (value := result.scores.get(evaluation.scoring.score)) is None:
        return None
    return Floor(value, np.array(result.resampled, float))


def _add_computed(
    db: Session,
    run: Run,
    results: Results,
    table: ScoreTable,
    values: dict[str, Array],
    unasked: dict[int, str],
) -> dict[str, list[Result | None]]:
    """Add the computed columns, and return their results. `unasked` says why some have none due."""
    causes, extras, behind = _causes_of_gaps(db, run), {}, {}
    for evaluation in run.evaluations:
        scoring, protocol = evaluation.scoring, evaluation.protocol_digest
        found = [results.get((table.weights.get(e, ""), protocol)) for e in table.epochs]
        for score, name in evaluation.metric_names.items():
            column = np.array([result and result.scores.get(score) for result in found], float)
            if score == scoring.score:
                behind[name], table.stated.directions[name] = found, scoring.direction
            if score != scoring.score or not evaluation.votes:
                extras[name], table.stated.roles[name] = column, "ignored"
                continue
            values[name], table.stated.roles[name] = column, scoring.role
            for epoch, result in zip(table.epochs, found, strict=True):
                cause = causes.get((epoch, protocol)) or unasked.get(epoch)
                if result and WORST_SITE in result.scores:
                    table.sites[epoch, name] = result.details[BY_SITE]
                table.gaps[epoch, name] = "(not finite)" if result else cause or "yet"
        table.notices += _result_warnings(evaluation.name, filter(None, found))
    values |= extras
    branches = {result.variant.partition(" ")[0] for result in results.values()}
    table.branch = listed(sorted(branches - {"model"} or branches)) or None  # a start has only that
    return behind


def _shared_datasets(run: Run, values: dict[str, Array]) -> dict[str, Array]:
    """Make the columns that say which benchmarks score the same tiles."""
    by_tiles = defaultdict(list)
    for evaluation in run.evaluations:
        if evaluation.votes and evaluation.scoring.role != "rank":
            name = evaluation.metric_names[evaluation.scoring.score]
            by_tiles[evaluation.dataset.manifest["shards"][0]["digest"]].append(name)
    shared = [own for own in by_tiles.values() if len(own) > 1]
    return {
        companions.dataset_column(name): np.where(np.isnan(values[name]), np.nan, number)
        for number, own in enumerate(shared, start=1)
        for name in own
    }


def _reading_warnings(run: Run, stored: Iterable[dict[str, Any] | None]) -> Iterator[Notice]:
    every = [json.dumps(each | {"source": None}) for each in stored if each]
    readings = [Reading.model_validate_json(each) for each in dict.fromkeys(every)]
    overrides = (
        Suite.model_validate(run.suite).settings().encoder if run.suite and readings else None
    )
    for reading in readings:
        yield from reading.notices(overrides, Reading.model_validate_json(every[-1]))
    if len({reading.architecture for reading in readings} - {None}) > 1:
        yield (
            Notice(
                "unlike_architectures",
                "This run's checkpoints were not all read as the same architecture, so their "
                "scores may differ for that reason. Compare the files with `histopick inspect`.",
            )
        )


def _stacked(draws: list[list[float | None]]) -> Array | None:
    """Stack the draws as (draws, rows), if any row has more than one."""
    count = max(map(len, draws), default=0)
    return np.array([each or [None] * count for each in draws], float).T if count > 1 else None


def _causes_of_gaps(db: Session, run: Run) -> dict[tuple[int, str], str]:
    stopped = select(Checkpoint.epoch, Job).join(Job.checkpoint)
    stopped = stopped.where(Job.run_id == run.id, Job.state.in_(("failed", "cancelled")))
    return {
        (epoch, protocol): f"(job {job.id} {'failed' if job.error else 'was cancelled'})"
        for epoch, job in db.execute(stopped)
        for protocol in EvaluateSpec.model_validate(job.spec).protocols.values()
    }


def _result_warnings(name: str, results: Iterable[Result]) -> list[Notice]:
    warnings, variants = [], set()
    for result in results:
        warnings += [Notice("result", warning) for warning in result.warnings]
        variants.add(result.variant)
    branches = {variant.partition(" ")[0] for variant in variants} - {"model"}
    if len(branches) > 1 or len({variant.partition(" ")[2] for variant in variants}) > 1:
        warnings.append(
            Notice(
                "unlike_variants",
                f"{name} was not measured alike on every checkpoint "
                f"({', '.join(sorted(variants))}), because the files differ in what they hold.",
            )
        )
    return warnings


def _add_reported(
    db: Session, run: Run, table: ScoreTable, columns: dict[str, Array], positions: dict[int, int]
) -> None:
    metrics = db.scalars(select(Metric).filter_by(run_id=run.id).order_by(Metric.id)).all()
    values = {metric.id: [math.nan] * len(positions) for metric in metrics}
    scores = select(Score.metric_id, Score.checkpoint_id, Score.value).where(
        Score.metric_id.in_(values)
    )
    for metric_id, checkpoint_id, value in db.connection().execute(scores).all():
        if checkpoint_id in positions:  # unless it was recorded since the checkpoints were read
            values[metric_id][positions[checkpoint_id]] = value
    for metric in metrics:
        if not np.isnan(column := np.array(values[metric.id])).all():
            columns[metric.name] = column
            if metric.role:
                table.stated.roles[metric.name] = metric.role
            if metric.direction:
                table.stated.directions[metric.name] = metric.direction


def has_result(db: Session, team: int, weights: str, protocol: str) -> bool:
    return db.get(Result, (team, weights, protocol)) is not None


def put_artifacts(blobs: Blobs, team: int, result: StoredResult) -> dict[str, str]:
    """Store the artifacts before the transaction that adds the result, since each takes its own."""
    return {name: blobs.put(team, content) for name, content in result.files.items()}


def add_result(db: Session, team: int, result: StoredResult, artifacts: dict[str, str]) -> None:
    row = result.model_dump(exclude={"format", "pool"}) | {"team_id": team, "artifacts": artifacts}
    db.execute(insert(db, Result).values(row).on_conflict_do_nothing())


def with_weights(run: Run) -> Select[Checkpoint]:
    stored = select(Checkpoint).filter_by(run_id=run.id, pruned=False)
    return stored.where(Checkpoint.weights.is_not(None))
