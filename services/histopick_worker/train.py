"""The `train` job: a whole run, on one device."""

from dataclasses import dataclass
from pathlib import Path

from histopick._utils.files import scratch_folder
from histopick.schemas.datasets import Manifest
from histopick.schemas.selections import Advice
from histopick.schemas.training import TrainingUpdate, TrainSettings
from histopick.training import loop
from histopick_store.models import Run, Training
from histopick_store.reconcile import is_provisional
from histopick_store.selections import latest_advice
from histopick_store.training import record_training
from histopick_worker.attempt import Attempt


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
