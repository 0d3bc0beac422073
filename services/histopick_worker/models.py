"""The model of a job. The last one stays loaded, since a checkpoint has a job for each slide."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from histopick._utils.files import digest_of
from histopick.encoders.checkpoint import read_checkpoint
from histopick.encoders.embedding import Embedder
from histopick.encoders.evidence import corrected, examined
from histopick.encoders.features import Features
from histopick.encoders.in_place import open_in_place
from histopick.encoders.weights import Branch, EncoderWeights
from histopick.evaluation.task import Model
from histopick.schemas.readings import ReadOptions
from histopick.schemas.settings import EncoderSettings, Precision
from histopick.schemas.suites import EvaluationSpec
from histopick_store import models
from histopick_worker.attempt import Attempt


def model_of(
    attempt: Attempt, weights: str, protocol: EvaluationSpec
) -> tuple[Model, list[str], str]:
    """Load the model, and return it with the warnings of its reading and what to call it."""
    with attempt.transaction() as (db, job):
        row = db.get_one(models.Checkpoint, job.checkpoint_id)
        run = db.get_one(models.Run, row.run_id)
    label = row.file or f"{run.axis} {row.epoch}"
    if row.in_place and row.place:  # its row has the warnings
        checkpoint, warnings = (
            open_in_place(row.place, weights, row.how_read, run.reader_version),
            [],
        )
    else:
        file = attempt.store.blobs.local_path(job.team_id, weights)
        options = ReadOptions(model=protocol.model, key=protocol.key)
        checkpoint = read_checkpoint(
            file, label, options, version=run.reader_version, is_private=True
        )
        checkpoint = corrected(examined(checkpoint))  # a file that was uploaded as it is
        warnings = checkpoint.reading.warnings(protocol.encoder)
    branch = checkpoint.chosen(protocol.branch)
    if isinstance(branch.outline, Features):
        return branch.load(), warnings, label
    how = protocol.model_dump(mode="json", include={"branch", "model", "key"})
    return _Lazy(branch, [weights, run.reader_version, how], attempt.warm), warnings, label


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
