"""The weights that no pick of a run needs."""

from collections.abc import Collection, Iterator, Mapping

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from histopick._utils.text import truncated_list
from histopick.errors import ConflictError, InputError
from histopick.schemas.runs import LAST_COPY, Prunable
from histopick.schemas.selections import Selection
from histopick.selection.selecting import required
from histopick_store import models
from histopick_store.aliases import current_aliases
from histopick_store.models import Blob, Checkpoint, Job, Run
from histopick_store.reconcile import with_weights
from histopick_store.selections import selection_of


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
        for then, now in ((earlier.columns, plain.columns), (earlier.directions, plain.directions)):
            if any(then[name] != now[name] for name in then.keys() & now.keys()):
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
    if needed := [
        f"{run.axis} {e} {why}" for e, why in prunable(db, run).kept.items() if e in epochs
    ]:
        raise ConflictError(f"Nothing was pruned, since {truncated_list(needed)} by now.")
    checkpoints = db.scalars(with_weights(run).where(Checkpoint.epoch.in_(epochs))).all()
    for checkpoint in checkpoints:
        checkpoint.pruned = True
        db.execute(delete(Job).filter_by(checkpoint_id=checkpoint.id, kind="embed"))  # their bags
    return [str(checkpoint.weights) for checkpoint in checkpoints]
