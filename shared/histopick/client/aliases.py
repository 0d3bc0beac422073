"""`RUN@PICK`, `RUN@final` and `RUN@EPOCH`, which stand for stored weights."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from histopick.client.api import Api
from histopick.encoders.discovery import Resolver
from histopick.encoders.files import CheckpointFile
from histopick.errors import NotFoundError
from histopick.schemas.runs import AliasInfo, CheckpointInfo
from histopick.schemas.suites import Suite


def resolver(api: Api) -> Resolver:
    return partial(stored_checkpoint, api)


def stored_checkpoint(api: Api, name: str, which: str) -> CheckpointFile:
    run, alias = api.run(name), None
    if which == "final":
        epoch = max((c.epoch for c in api.checkpoints(run.id) if c.weights), default=0)
    elif which.isdecimal():
        epoch = int(which)
    else:
        alias = api.http.fetch(AliasInfo, "GET", f"/runs/{run.id}/aliases/{which}")
        epoch = alias.epoch or 0
    checkpoint = api.http.fetch(
        CheckpointInfo, "GET", route := f"/runs/{run.id}/checkpoints/{epoch}"
    )
    if checkpoint.weights is None or checkpoint.pruned:
        raise NotFoundError(
            f"Run {name} has no weights for epoch {epoch}, or pruned them. "
            f"Use {checkpoint.file or 'your own file of it'}."
        )
    if alias and alias.weights != checkpoint.weights:
        raise NotFoundError(f"Epoch {epoch} of run {name} was replaced. Wait for its new scores.")
    file = api.local_file(f"{route}/weights", checkpoint.weights)
    suite = api.run_info(run.id).suite
    if suite and (suite.branch != "student" or suite.config.get("encoder")):
        file = _as_evaluated(file, checkpoint.weights, suite)
    return CheckpointFile(file, f"{name}@{which}", is_in_a_cache=True, epoch=epoch)


def _as_evaluated(file: Path, weights: str, suite: Suite) -> Path:
    """Only the branch that the run scored, with the run's pixel statistics and pooling."""
    from histopick.encoders.cache import cached_checkpoint
    from histopick.encoders.checkpoint import Checkpoint, read_checkpoint

    def scored() -> Checkpoint:
        branch = read_checkpoint(file, mapped=True).branch(suite.branch)
        architecture = branch.architecture_with(suite.settings().encoder)
        return Checkpoint({branch.name: replace(branch, architecture=architecture)})

    return cached_checkpoint([weights, suite.branch, suite.config.get("encoder")], scored)
