"""The jobs that train, `train` and `miso`. Each saves its state for the worker that goes on."""

from dataclasses import dataclass
from pathlib import Path

from histopick._utils.files import scratch_folder
from histopick.checkpoints.checkpoint import read_checkpoint
from histopick.encoders.embedding import worker_device
from histopick.miso.experiment import Experiment
from histopick.miso.learning import FrozenEncoder
from histopick.miso.sources import Source, check_sources
from histopick.schemas.datasets import Manifest
from histopick.schemas.miso import MisoRequest
from histopick.schemas.selections import Advice
from histopick.schemas.training import TrainingUpdate, TrainSettings
from histopick.training import loop
from histopick_store.models import Run, Training
from histopick_store.reconcile import is_provisional
from histopick_store.recording import record_training
from histopick_store.selections import latest_advice
from histopick_worker.attempt import Attempt

PROGRESS = "progress"


def train(attempt: Attempt) -> None:
    with attempt.transaction() as (db, job):
        training = db.get_one(Training, job.run_id)
        dataset = training.dataset
    if not training.finished:
        scratch = scratch_folder(attempt.store.settings.home)
        loop.train(
            TrainSettings.model_validate(training.settings),
            Manifest.model_validate(dataset.manifest).training_shards,
            training.state,
            _JobHost(attempt, job.team_id, dataset.team_id, scratch),
        )


@dataclass
class _JobHost:
    attempt: Attempt
    team: int
    dataset_team: int
    scratch: Path

    def fetch(self, digest: str) -> Path:
        return self.attempt.store.blobs.local_path(self.dataset_team, digest)

    def fetch_state(self, digest: str) -> Path:
        return self.attempt.store.blobs.local_path(self.team, digest)

    def put(self, file: Path) -> str:
        return self.attempt.store.blobs.put_file(self.team, file)

    def record(self, update: TrainingUpdate) -> None:
        with self.attempt.transaction(with_run=True) as (db, job):
            record_training(db, db.get_one(Run, job.run_id), update)
            job.lost_attempts = 0  # over weeks, a job that gets on may lose any number of workers

    def advice(self) -> Advice | None:
        with self.attempt.transaction() as (db, job):
            run = db.get_one(Run, job.run_id)
            return latest_advice(run, is_provisional(db, run))

    def advance(self, steps: int) -> None:
        self.attempt.advance(steps)

    def note(self, message: str) -> None:
        self.attempt.log(message)


def miso(attempt: Attempt) -> None:
    with attempt.transaction() as (_, job):
        spec, blobs, team = MisoRequest.model_validate(job.spec), attempt.store.blobs, job.team_id
    settings, model = spec.settings(), None
    sources = [
        Source(i.name, blobs.local_path(team, i.digest), i.label, i.subject) for i in spec.images
    ]
    check_sources(settings, sources)
    if spec.weights:
        checkpoint = read_checkpoint(
            blobs.local_path(team, spec.weights), spec.model, is_private=True
        )
        model = FrozenEncoder(checkpoint.branch(spec.branch).encoder(), settings.seed)
    saved = job.artifacts.get(PROGRESS)
    experiment = Experiment(
        settings,
        sources,
        scratch_folder(attempt.store.settings.home),
        attempt.advance,
        save=lambda state: attempt.keep(None, {PROGRESS: blobs.put(team, state)}),
        saved=saved and blobs.local_path(team, saved).read_bytes(),
        device=worker_device(job.pool),
    )
    card, pictures = experiment.run(model, spec.weights and (spec.model or spec.weights[:12]))
    attempt.keep(card, {name: blobs.put(team, png) for name, png in pictures.items()})
