"""A run's checkpoints and their weights."""

from collections.abc import Callable, Sequence
from functools import partial
from hashlib import sha256
from itertools import product
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from sqlalchemy import select
from sqlalchemy.orm import Session

from histopick._utils.files import Chunks
from histopick.checkpoints.as_scored import as_scored
from histopick.errors import ForbiddenError, NotFoundError
from histopick.schemas.common import FileName, Name, Page
from histopick.schemas.datasets import Manifest
from histopick.schemas.runs import CheckpointInfo, CheckpointUpdate, ResultInfo
from histopick.schemas.suites import Suite
from histopick.scores.outcome import SAMPLES, SAMPLES_TABLE, samples_csv
from histopick_registry.suites import follow_reading
from histopick_registry.transfers import (
    BINARY_BODY,
    blob_response,
    media_type_of,
    read_index,
    read_whole,
    receive_blob,
    stream_response,
)
from histopick_store.access import Scope
from histopick_store.blobs import size_of
from histopick_store.models import Checkpoint, Dataset, Evaluation, Result, Run
from histopick_store.recording import record_epoch
from histopick_store.results import results_of, with_weights
from histopick_store.selections import staleness_of
from histopick_store.web import Authenticated, EpochInPath, Paging, RowId, closed_router

router = closed_router("checkpoints")


@router.get("/runs/{run_id}/checkpoints")
def list_checkpoints(caller: Authenticated, run_id: RowId, paging: Paging) -> Page[CheckpointInfo]:
    with caller.transaction() as scope:
        run = scope.get(Run, run_id)
        query = select(Checkpoint).filter_by(run_id=run.id)
        return paging.page(scope.db, query, Checkpoint.epoch, partial(_infos, scope.db, run))


@router.get("/runs/{run_id}/checkpoints/{epoch}")
def get_checkpoint(caller: Authenticated, run_id: RowId, epoch: EpochInPath) -> CheckpointInfo:
    with caller.transaction() as scope:
        run = scope.get(Run, run_id)
        found = scope.db.scalars(select(Checkpoint).filter_by(run_id=run.id, epoch=epoch)).all()
        if not found:
            raise NotFoundError(f"Run {run.name} has no {run.at(epoch)}.")
        [info] = _infos(scope.db, run, found)
    return info.model_copy(update={"staleness": staleness_of(caller.store, run, found[0])})


@router.put("/runs/{run_id}/checkpoints/{epoch}")
def record_checkpoint(
    caller: Authenticated, run_id: RowId, epoch: EpochInPath, update: CheckpointUpdate
) -> CheckpointInfo:
    """Record an epoch. Repeating it is harmless. With weights, it queues the run's suite."""
    is_local = update.in_place or (update.location and update.location.host is None)
    if is_local and not caller.in_process:
        raise ForbiddenError("This server opens no paths. Upload the weights, and name the host.")
    with caller.transaction() as scope:
        run = scope.to_change(Run, run_id)
        verb = "replaced" if update.replace else "recorded"
        checkpoint = record_epoch(scope.db, run, epoch, update)
        scope.record(f"{verb} {run.at(epoch)} of run {run.name}")
        follow_reading(scope, run, update)
        return _infos(scope.db, run, [checkpoint])[0]


@router.put("/runs/{run_id}/checkpoints/{epoch}/weights", openapi_extra=BINARY_BODY)
async def upload_weights(
    caller: Authenticated,
    request: Request,
    run_id: RowId,
    epoch: EpochInPath,
    file: FileName | None = None,
    replace: bool = False,
) -> CheckpointInfo:
    """Record an epoch with a checkpoint file in any supported layout, as `curl -T` sends it."""

    def require_run() -> None:
        with caller.transaction() as scope:
            scope.to_change(Run, run_id)

    await run_in_threadpool(require_run)
    weights = await receive_blob(request, caller)
    update = CheckpointUpdate(weights=weights, file=file, replace=replace)
    return await run_in_threadpool(record_checkpoint, caller, run_id, epoch, update)


@router.get("/runs/{run_id}/checkpoints/{epoch}/weights", response_class=StreamingResponse)
def download_weights(
    caller: Authenticated, request: Request, run_id: RowId, epoch: EpochInPath
) -> StreamingResponse:
    """Download the weights as they are stored, with every branch."""
    with caller.transaction() as scope:
        checkpoint = _with_weights(scope, run := scope.get(Run, run_id), epoch)
        if not checkpoint.in_place:
            return blob_response(request, scope, run.team_id, str(checkpoint.weights))
    return stream_response(request, str(checkpoint.weights), *_in_place(request, run, checkpoint))


@router.get("/runs/{run_id}/checkpoints/{epoch}/encoder", response_class=StreamingResponse)
def download_encoder(
    caller: Authenticated, request: Request, run_id: RowId, epoch: EpochInPath
) -> StreamingResponse:
    """Download the branch that the run scored, with its settings, under a name that says its
    format.
    """
    with caller.transaction() as scope:
        checkpoint = _with_weights(scope, run := scope.get(Run, run_id), epoch)
        size = 0 if checkpoint.in_place else size_of(scope.db, run.team_id, str(checkpoint.weights))
    if checkpoint.in_place:
        size, chunks = _in_place(request, run, checkpoint)
    else:
        chunks = caller.store.blobs.read(run.team_id, str(checkpoint.weights), 0, size)
    file = as_scored(chunks, size, Suite.model_validate(run.suite or {}))
    name = quote(f"{run.name}-{run.axis}{epoch}{file.suffix}", safe="")
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{name}",
        "Content-Length": str(file.size),
    }
    return StreamingResponse(file.chunks, headers=headers, media_type="application/octet-stream")


def _with_weights(scope: Scope, run: Run, epoch: int) -> Checkpoint:
    if (checkpoint := scope.db.scalar(with_weights(run).filter_by(epoch=epoch))) is None:
        raise NotFoundError(f"Run {run.name} has no weights for {run.at(epoch)}, or pruned them.")
    return checkpoint


def _in_place(request: Request, run: Run, checkpoint: Checkpoint) -> tuple[int, Chunks]:
    """Return the size and content of weights that lie in the user's file. Only a home has such."""
    read: Callable[..., tuple[int, Chunks]] = request.app.state.read_in_place
    return read(checkpoint.place, checkpoint.weights, checkpoint.how_read, run.reader_version)


@router.get(
    "/runs/{run_id}/checkpoints/{epoch}/artifacts/{evaluation}/{name}",
    response_class=StreamingResponse,
)
def download_artifact(
    caller: Authenticated,
    request: Request,
    run_id: RowId,
    epoch: EpochInPath,
    evaluation: Name,
    name: Name,
) -> Response:
    """Download an overlay, or the per-sample outcomes, of one of a checkpoint's results."""
    with caller.transaction() as scope:
        run = scope.get(Run, run_id)
        results = results_of(scope.db, run, Checkpoint.epoch == epoch).values()
        for wanted, result in product(run.evaluations, results):
            is_it = wanted.name == evaluation and result.protocol_digest == wanted.protocol_digest
            if is_it and name in _artifacts(wanted, result):
                # Tiles are patient data, whoever may read the run.
                dataset = scope.get(Dataset, wanted.dataset_id)
                if name not in result.artifacts:
                    return _samples_response(scope, dataset, result)
                digest = result.artifacts[name]
                return blob_response(request, scope, run.team_id, digest, media_type_of(name))
    raise NotFoundError(
        f"{run.at(epoch).title()} of run {run.name} has no {name} for {evaluation}."
    )


def _artifacts(evaluation: Evaluation, result: Result) -> list[str]:
    has_items = SAMPLES in result.artifacts and evaluation.scoring.role != "rank"
    return sorted({*result.artifacts, SAMPLES_TABLE} if has_items else result.artifacts)


def _samples_response(scope: Scope, dataset: Dataset, result: Result) -> Response:
    """Join the samples to the dataset's latest columns, which may be newer than the result."""
    index = read_index(scope, dataset.team_id, Manifest.model_validate(dataset.manifest))
    samples = read_whole(scope, result.team_id, result.artifacts[SAMPLES])
    content = samples_csv(samples, index, result.details.get("classes")).encode()
    headers = {"ETag": f'"{sha256(content).hexdigest()}"', "X-Content-Type-Options": "nosniff"}
    return Response(content, headers=headers, media_type="text/csv")


def _infos(db: Session, run: Run, checkpoints: Sequence[Checkpoint]) -> list[CheckpointInfo]:
    with_weights = [checkpoint.id for checkpoint in checkpoints if checkpoint.weights]
    results = results_of(db, run, Checkpoint.id.in_(with_weights)) if with_weights else {}
    return [
        CheckpointInfo(
            epoch=checkpoint.epoch,
            step=checkpoint.step,
            loss=checkpoint.loss,
            file=checkpoint.file,
            weights=checkpoint.weights,
            pruned=checkpoint.pruned,
            in_place=checkpoint.in_place,
            location=checkpoint.place,
            reading=checkpoint.how_read if checkpoint.reading else None,
            results={
                evaluation.name: _result_info(evaluation, result)
                for evaluation in (run.evaluations if checkpoint.weights else ())
                if (result := results.get((str(checkpoint.weights), evaluation.protocol_digest)))
            },
        )
        for checkpoint in checkpoints
    ]


def _result_info(evaluation: Evaluation, result: Result) -> ResultInfo:
    return ResultInfo(
        protocol=result.protocol_digest,
        scores=result.scores,
        variant=result.variant,
        details=result.details,
        artifacts=_artifacts(evaluation, result),
        warnings=result.warnings,
    )
