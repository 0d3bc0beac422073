"""Runs that histopick trains itself."""

from fastapi import Request
from fastapi.responses import StreamingResponse
from sqlalchemy import exists, select

from histopick._utils.files import digest_of
from histopick._utils.text import truncated_list
from histopick.errors import ConflictError, InputError, NotFoundError
from histopick.schemas.datasets import TILE_SIZE, Manifest
from histopick.schemas.jobs import ACTIVE_STATES
from histopick.schemas.training import TrainingInfo, TrainingRequest, TrainingUpdate, TrainSettings
from histopick_registry.transfers import blob_response
from histopick_store import job_queue
from histopick_store.access import Scope
from histopick_store.models import Checkpoint, Dataset, Job, Run, Training
from histopick_store.recording import record_training, training_of
from histopick_store.web import Authenticated, RowId, closed_router

router = closed_router("training")


@router.put("/runs/{run_id}/training")
def start_training(caller: Authenticated, run_id: RowId, body: TrainingRequest) -> TrainingInfo:
    """Start training, or resume it under the same settings. Repeating it is harmless."""
    with caller.transaction() as scope:
        run, dataset = scope.to_change(Run, run_id), scope.dataset_named(body.tiles)
        steps = _steps(dataset, body.settings)
        _require_fitting_past(scope, run, dataset, body.settings)
        training = run.training = run.training or Training()
        training.dataset, training.settings = dataset, body.settings.model_dump(mode="json")
        job = _job(scope, run)
        if body.queue and not training.finished:
            job = job_queue.submit(
                scope.db,
                Job(
                    team_id=run.team_id,
                    run_id=run.id,
                    kind="train",
                    title=f"Training {run.name}",
                    key=digest_of(["train", run.name]),
                    pool="train",
                    spec={},
                    work=steps,
                ),
            )
            job.work = steps
        elif job and job.state in ACTIVE_STATES and not training.finished:
            raise ConflictError(f"Job {job.id} is training run {run.name}. Cancel it first.")
        scope.record(f"started training run {run.name}")
        scope.db.flush()
        return _info(scope, run)


@router.get("/runs/{run_id}/training")
def get_training(caller: Authenticated, run_id: RowId) -> TrainingInfo:
    with caller.transaction() as scope:
        return _info(scope, scope.get(Run, run_id))


@router.put("/runs/{run_id}/training/state", status_code=204)
def record_training_state(caller: Authenticated, run_id: RowId, body: TrainingUpdate) -> None:
    with caller.transaction() as scope:
        record_training(scope.db, run := scope.to_change(Run, run_id), body)
        scope.record(f"trained run {run.name} up to step {body.step}")


@router.get("/runs/{run_id}/training/state", response_class=StreamingResponse)
def download_training_state(
    caller: Authenticated, request: Request, run_id: RowId
) -> StreamingResponse:
    with caller.transaction() as scope:
        run = scope.get(Run, run_id)
        if (state := training_of(run).state) is None:
            raise NotFoundError(f"Run {run.name} has saved nothing yet.")
        return blob_response(request, scope, run.team_id, state)


def _steps(dataset: Dataset, settings: TrainSettings) -> int:
    shards = Manifest.model_validate(dataset.manifest).training_shards
    if any(shard.size != (TILE_SIZE, TILE_SIZE) for shard in shards):
        raise InputError(f"The dataset {dataset.name} is not a set of tiles.")
    if (tiles := sum(shard.count for shard in shards)) < settings.batch:
        raise InputError(
            f"The dataset {dataset.name} has {tiles:,} tiles to train on, less than a batch of "
            f"{settings.batch:,}. Give more, or lower train.batch."
        )
    return tiles // settings.batch * settings.epochs


def _require_fitting_past(
    scope: Scope, run: Run, dataset: Dataset, settings: TrainSettings
) -> None:
    training, job = run.training, _job(scope, run)
    if training and (training.state or (job and job.state == "running")):
        before = TrainSettings.model_validate(training.settings).recipe()
        now = settings.recipe()
        if before.get("init") != now.get("init"):
            changes = ["it started from other weights" if "init" in before else "it had no --init"]
        else:
            changes = [
                f"{name} was {before.get(name, 0)}"
                for name in before | now
                if before.get(name) != now.get(name)
            ]
        if dataset.manifest != training.dataset.manifest:
            changes.append(f"the tiles were {training.dataset.name}")
        if changes:
            raise ConflictError(
                f"Run {run.name} began under other settings ({truncated_list(changes)}). "
                "Resume it with those, or give this run another name."
            )
    elif scope.db.scalar(select(exists().where(Checkpoint.run_id == run.id))):
        raise ConflictError(f"Run {run.name} has another trainer's epochs. Choose another name.")


def _job(scope: Scope, run: Run) -> Job | None:
    return scope.db.scalar(scope.visible(Job).filter_by(run_id=run.id, kind="train"))


def _info(scope: Scope, run: Run) -> TrainingInfo:
    training, job = training_of(run), _job(scope, run)
    settings = TrainSettings.model_validate(training.settings)
    return TrainingInfo(
        dataset=training.dataset_id,
        settings=settings,
        step=training.step,
        steps=_steps(training.dataset, settings),
        state=training.state,
        finished=training.finished,
        job=job and job.id,
    )
