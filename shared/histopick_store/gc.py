"""Free what nothing needs: the weights that no pick uses, and the blobs that no row refers to."""

from collections.abc import Collection, Iterator, Mapping
from datetime import datetime, timedelta
from itertools import chain
from typing import NamedTuple

from sqlalchemy import ColumnElement, delete, exists, select
from sqlalchemy.orm import Session

from histopick._utils.files import PARTIAL_SUFFIX, remove_partial
from histopick._utils.text import truncated_list
from histopick.errors import ConflictError, InputError
from histopick.schemas.datasets import Manifest
from histopick.schemas.jobs import ACTIVE_STATES
from histopick.schemas.runs import LAST_COPY, Prunable
from histopick.schemas.selections import Selection
from histopick.selection.selecting import required
from histopick_store import models
from histopick_store.blobs import LONG_AGO, key_of, release
from histopick_store.database import now
from histopick_store.models import Blob, Checkpoint, Dataset, Job, Result, Run, Team, Training
from histopick_store.reconcile import current_aliases
from histopick_store.results import with_weights
from histopick_store.selections import selection_of
from histopick_store.store import Store


class Collected(NamedTuple):
    blobs: int
    bytes: int


def collect(store: Store, grace_seconds: float) -> Collected:
    """Delete the blobs that nothing refers to.

    Whoever makes a reference holds its blob first, which the grace period then protects.
    """
    with store.transaction() as db:
        cutoff = now(db) - timedelta(seconds=grace_seconds)
        teams = db.scalars(select(Team.id)).all()
    sizes = []
    for team in teams:
        with store.transaction() as db:
            _drop_spent_tiling_jobs(db, team, cutoff)
            _drop_results_of_forgotten_weights(db, team, cutoff)
        sizes += _sweep(store, team, Blob.wanted_at < cutoff)
    partial = store.settings.home.rglob(f"*{PARTIAL_SUFFIX}")
    sizes += remove_partial(chain(partial, store.blobs.incoming.glob("*/*")), grace_seconds)
    return Collected(len(sizes), sum(sizes))


def discard(store: Store, team: int, digests: Collection[str]) -> None:
    """Delete these at once, unless something refers to them."""
    with store.transaction() as db:
        release(db, team, digests)
    _sweep(store, team, Blob.digest.in_(digests) & (Blob.wanted_at <= LONG_AGO))


def _sweep(store: Store, team: int, is_idle: ColumnElement[bool]) -> list[int]:
    idle, sizes = (Blob.team_id == team, is_idle), []
    with store.transaction() as db:
        garbage = set(db.scalars(select(Blob.digest).where(*idle))) - _referenced(db, team)
    for digest in garbage:
        # The row stays locked until the object is gone, so nobody can hold it in between.
        with store.transaction() as db:
            sweep = delete(Blob).where(*idle, Blob.digest == digest).returning(Blob.size)
            for size in db.scalars(sweep).all():
                store.blobs.objects.delete(key_of(team, digest))
                sizes.append(size or 0)
    return sizes


def _drop_spent_tiling_jobs(db: Session, team: int, cutoff: datetime) -> None:
    """Delete old tiling jobs. They hold their tiles until a dataset does, after a whole batch."""
    tiling = (Job.team_id == team, Job.kind == "tile")
    under_way = Job.state.in_(ACTIVE_STATES) | (Job.wanted_at >= cutoff)
    if not db.scalar(select(exists().where(*tiling, under_way))):
        db.execute(delete(Job).where(*tiling))


def _drop_results_of_forgotten_weights(db: Session, team: int, cutoff: datetime) -> None:
    in_a_run = (
        select(Checkpoint.weights)
        .join(Run)
        .where(Run.team_id == team, Checkpoint.weights.is_not(None))
    )
    floors = select(Run.floor).where(Run.team_id == team, Run.floor.is_not(None))
    recent = select(Blob.digest).where(Blob.team_id == team, Blob.wanted_at >= cutoff)
    forgotten = select(Result.weights).filter_by(team_id=team).except_(in_a_run, floors, recent)
    db.execute(delete(Result).where(Result.team_id == team, Result.weights.in_(forgotten)))


def _referenced(db: Session, team: int) -> set[str | None]:
    kept = select(Checkpoint.weights).join(Run).where(Run.team_id == team, ~Checkpoint.pruned)
    digests = set(db.scalars(kept))
    for manifest in db.scalars(select(Dataset.manifest).filter_by(team_id=team)):
        digests.update(Manifest.model_validate(manifest).blobs())
    for artifacts in db.scalars(select(Result.artifacts).filter_by(team_id=team)):
        digests.update(artifacts.values())
    for job in db.execute(select(Job.state, Job.inputs, Job.artifacts).filter_by(team_id=team)):
        digests.update(job.artifacts.values(), job.inputs if job.state != "done" else ())
    digests.update(db.scalars(select(Training.state).join(Run).where(Run.team_id == team)))
    return digests


def prunable(db: Session, run: Run, keep: Collection[int] = ()) -> Prunable:
    stored = {c.epoch: c for c in db.scalars(with_weights(run).order_by(Checkpoint.epoch))}
    if unknown := [epoch for epoch in keep if epoch not in stored]:
        raise InputError(f"Run {run.name} has no weights for {run.axis} {truncated_list(unknown)}.")
    wanted = _wanted(db, run, stored) | dict.fromkeys(keep, "you asked to keep")
    kept = {e: why for e, c in stored.items() if (why := wanted.get(e) or _why_no_spare(c))}
    epochs = [epoch for epoch in stored if epoch not in kept]

    of_the_team = select(Checkpoint).join(Run).where(Run.team_id == run.team_id)
    unwanted, held = [], []
    for row in db.scalars(of_the_team.order_by(Checkpoint.epoch)):
        if row.run_id == run.id and row.epoch not in wanted:
            unwanted.append(row)
        elif not row.pruned:
            held.append(row)
    # Another run may read the same file for other weights, and by another path.
    needed = {row.weights for row in held}
    needed |= {name for row in held if row.place for name in (row.place.path, row.place.state)}
    freed = {stored[epoch].weights for epoch in epochs} - needed - {stored[e].weights for e in kept}
    sizes = select(Blob.size).where(Blob.team_id == run.team_id, Blob.digest.in_(freed))
    return Prunable(
        epochs=epochs,
        bytes=sum(filter(None, db.scalars(sizes))),
        kept=kept,
        files=[
            place.path
            for row in unwanted
            if (place := row.place) and needed.isdisjoint([row.weights, place.path, place.state])
        ],
    )


def _wanted(db: Session, run: Run, stored: Mapping[int, Checkpoint]) -> dict[int, str]:
    """Say why each epoch that may still be used is needed. The later reasons are the better."""
    plain, smoothed = (selection_of(db, run, smooth=smooth) for smooth in (False, True))
    if plain.provisional:
        raise ConflictError(f"Run {run.name} has scores still due, so nothing is pruned yet.")
    unfinished = select(Checkpoint.epoch).join(Job).where(Job.run_id == run.id, Job.state != "done")
    wanted = dict.fromkeys(db.scalars(unfinished), "has an unfinished job")
    wanted[max(stored, default=0)] = "is the last"
    if recommended := required(plain).recommended:
        wanted |= dict.fromkeys(recommended.tied, "cannot be told from the recommended one")
    flagged = {*_chosen_with_flags(db, plain, run)}
    wanted |= {e: "you chose with other options" for e, c in stored.items() if c.weights in flagged}
    chosen = [(name, choice.epoch) for name, choice in smoothed.choices().items()]
    chosen += [(name, alias.epoch or 0) for name, alias in current_aliases(db, run).items()]
    chosen += [(name, choice.epoch) for name, choice in reversed(plain.choices().items())]
    return wanted | {epoch: f"is the {name} pick" for name, epoch in chosen}


def _chosen_with_flags(db: Session, plain: Selection, run: Run) -> Iterator[str | None]:
    """Find the weights chosen by stored selections in which a column had another say than now."""
    for document in db.scalars(select(models.Selection.document).filter_by(run_id=run.id)):
        earlier = Selection.model_validate(document)
        for old, new in ((earlier.columns, plain.columns), (earlier.directions, plain.directions)):
            if any(old[name] != new[name] for name in old.keys() & new.keys()):
                yield from (choice.weights for choice in earlier.choices().values())


def _why_no_spare(checkpoint: Checkpoint) -> str | None:
    """Say why histopick holds no spare copy of it. A client checks the files on its own machine."""
    if checkpoint.in_place:
        return "is scored in place, so that there is no copy to free"
    place = checkpoint.place
    is_unchecked = checkpoint.file and not place
    if is_unchecked or (place and place.host is None and place.condition() != "unchanged"):
        return LAST_COPY
    return None


def prune(db: Session, run: Run, epochs: list[int]) -> list[str]:
    """Let go of the epochs' weights, and return their digests. The caller holds the run's lock."""
    if needed := [f"{run.at(e)} {why}" for e, why in prunable(db, run).kept.items() if e in epochs]:
        raise ConflictError(f"Nothing was pruned, since {truncated_list(needed)} by now.")
    checkpoints = db.scalars(with_weights(run).where(Checkpoint.epoch.in_(epochs))).all()
    for checkpoint in checkpoints:
        checkpoint.pruned = True
        db.execute(delete(Job).filter_by(checkpoint_id=checkpoint.id, kind="embed"))  # their bags
    return [str(checkpoint.weights) for checkpoint in checkpoints]
