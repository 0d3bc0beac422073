"""The `evaluate` job: one checkpoint on one dataset. The `embed` job does one slide for it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from sqlalchemy import select
from sqlalchemy.orm import Session
from torch import nn

from histopick._utils.arrays import npy_bytes
from histopick._utils.files import digest_of
from histopick.checkpoints.derived import untrained
from histopick.checkpoints.opening import open_in_place, open_stored
from histopick.datasets.packed import PackedDataset
from histopick.encoders.embedding import Embedder, worker_device
from histopick.encoders.features import Features
from histopick.encoders.weights import Branch, EncoderWeights
from histopick.errors import DamagedError, HistopickError
from histopick.evaluation.result_files import ResultFiles, StoredResult
from histopick.evaluation.task import Model, Task
from histopick.methods.slide import embed_slide
from histopick.schemas.datasets import Manifest
from histopick.schemas.readings import ReadOptions
from histopick.schemas.settings import EncoderSettings, Pool, Precision
from histopick.schemas.suites import EvaluationSpec
from histopick_store import job_queue, models
from histopick_store.blobs import hold
from histopick_store.models import BAG, EvaluateSpec, Job
from histopick_store.results import add_result, has_result, put_artifacts, with_weights
from histopick_worker.attempt import Attempt


def evaluate(attempt: Attempt) -> None:
    with attempt.transaction() as (db, job):
        spec, team = EvaluateSpec.model_validate(job.spec), job.team_id
        due = {
            name: _protocol(db, digest)
            for name, digest in spec.protocols.items()
            # An earlier attempt, or another run with the same weights, may have scored it.
            if not has_result(db, team, spec.weights, digest)
        }
    files = ResultFiles(folder) if (folder := attempt.store.settings.results) else None
    for name in [*due] if files else ():  # or another shard, since this job was queued
        with suppress(DamagedError):
            if files and (result := files.read(spec.weights, spec.protocols[name])):
                _save(attempt, team, result, f"{name} was taken from {files.folder}.")
                del due[name]
    if not due:
        return
    with _task(attempt, spec, next(iter(due.values()))) as task:
        for name, protocol in due.items():
            started = time.monotonic()
            outcome = task.evaluate(protocol)
            summary = f"{name} of the {outcome.variant} on {task.dataset.name}"
            summary += f" took {time.monotonic() - started:.1f} s."
            pool: Pool = "cpu" if job.pool == "cpu" else "gpu"
            result = StoredResult.of(outcome, spec.weights, spec.protocols[name], pool)
            if files:
                files.write(result)
            _save(attempt, team, result, summary)
            task.discard_scratch()


def embed(attempt: Attempt) -> None:
    with attempt.transaction() as (db, job):
        spec = EvaluateSpec.model_validate(job.spec)
        protocol = _protocol(db, next(iter(spec.protocols.values())))
        manifest = Manifest.model_validate(db.get_one(models.Dataset, spec.dataset_id).manifest)
        shards = manifest.bags()[spec.slide or 0]
        encoder = protocol.model_dump(
            mode="json", include={"version", "branch", "precision", "encoder"}
        )
        job.key = digest_of([spec.weights, encoder, [shard.digest for shard in shards]])
        # Other labels or settings for the same slide need no new bag.
        same = select(Job.artifacts).filter_by(team_id=job.team_id, key=job.key, state="done")
        if (artifacts := db.scalar(same.limit(1))) and hold(db, job.team_id, artifacts.values()):
            job.artifacts = artifacts
            return
    with _task(attempt, spec, protocol) as task:
        bag = attempt.store.blobs.put(job.team_id, npy_bytes(embed_slide(task, shards)))
    attempt.keep(None, {BAG: bag})


def _protocol(db: Session, digest: str) -> EvaluationSpec:
    return EvaluationSpec.model_validate(db.get_one(models.StoredSpec, digest).spec)


@contextmanager
def _task(attempt: Attempt, spec: EvaluateSpec, protocol: EvaluationSpec) -> Iterator[Task]:
    """Load the weights and the data as a task, whose errors name the checkpoint."""
    with attempt.transaction() as (db, job):
        dataset = db.get_one(models.Dataset, spec.dataset_id)
    model, warnings, label = model_of(attempt, spec.weights, protocol)
    manifest, local_path = Manifest.model_validate(dataset.manifest), attempt.store.blobs.local_path
    try:
        yield Task(
            weights=spec.weights,
            model=model,
            dataset=PackedDataset(dataset.name, manifest, partial(local_path, dataset.team_id)),
            protocol=protocol,
            cache=attempt.store.settings.cache / "embeddings" / str(job.team_id),
            advance=attempt.advance,
            bags=[partial(local_path, job.team_id, bag) for bag in spec.bags],
            warnings=warnings,
            device=worker_device(job.pool),
            turn=attempt.turn,
        )
    except HistopickError as error:
        raise type(error)(
            str(error) if f"{label}: " in str(error) else f"{label}: {error}"
        ) from None


def _save(attempt: Attempt, team: int, result: StoredResult, summary: str) -> None:
    artifacts = put_artifacts(attempt.store.blobs, team, result)
    with attempt.transaction() as (db, job):
        add_result(db, team, result, artifacts)
        job_queue.write_log(db, job, summary)


def model_of(
    attempt: Attempt, weights: str, protocol: EvaluationSpec
) -> tuple[Model, list[str], str]:
    """Load the model, and return it with the warnings of its reading and what to call it."""
    with attempt.transaction() as (db, job):
        run = db.get_one(models.Run, job.run_id)
        row = job.checkpoint or _pattern_of(db, run, weights)
    label = row.file or f"{run.at(row.epoch)}"
    if row.in_place and row.place:  # its row has the warnings
        checkpoint, warnings = (
            open_in_place(row.place, str(row.weights), row.how_read, run.reader_version),
            [],
        )
    else:
        file = attempt.store.blobs.local_path(job.team_id, str(row.weights))
        options = ReadOptions(model=protocol.model, key=protocol.key, version=run.reader_version)
        checkpoint = open_stored(file, label, options)
        warnings = checkpoint.reading.warnings(protocol.encoder)
    branch = checkpoint.chosen(protocol.branch)
    if isinstance(branch.outline, Features):
        if job.checkpoint_id is None:
            raise HistopickError(f"{label} holds features, so it has no floor. Set floor = false.")
        return branch.load(), warnings, label
    if job.checkpoint_id is None:
        branch, warnings, label = untrained(branch.outline), [], "Random weights"
    how = protocol.model_dump(mode="json", include={"branch", "model", "key"})
    return _Lazy(branch, [weights, run.reader_version, how], attempt.warm), warnings, label


def _pattern_of(db: Session, run: models.Run, floor: str) -> models.Checkpoint:
    """Find a checkpoint of the floor's architecture, and if possible one whose file is at hand."""
    rows = db.scalars(with_weights(run).order_by(models.Checkpoint.epoch.desc()))
    alike = [row for row in rows if row.how_read.floor(row.file) == floor]
    if not alike:
        raise HistopickError(
            f"Run {run.name} has no checkpoint left to take its architecture from."
        )
    at_hand = (r for r in alike if not (r.in_place and r.place and r.place.staleness()))
    return next(at_hand, alike[0])


@dataclass
class _Lazy:
    """No tensor is read for a job whose features are all cached."""

    branch: Branch
    identity: object
    warm: dict[str, object]

    @property
    def name(self) -> str:
        return self.branch.outline.name

    def embedder(
        self, overrides: EncoderSettings, precision: Precision, device: torch.device
    ) -> Embedder:
        key = digest_of([self.identity, overrides.model_dump(), precision, str(device)])
        if not isinstance(embedder := self.warm.get(key), Embedder):
            self.warm.clear()
            embedder = self.warm[key] = self._weights.embedder(overrides, precision, device)
        return embedder

    def head(self) -> nn.Module | None:
        return self._weights.head() if self.branch.outline.head_tensors else None

    @cached_property
    def _weights(self) -> EncoderWeights | Features:
        return self.branch.load()
