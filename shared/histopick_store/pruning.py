"""The weights that no pick of a run needs."""

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from histopick.errors import ConflictError
from histopick.schemas.runs import Prunable
from histopick.selection.selecting import required
from histopick.text import truncated_list
from histopick_store.aliases import current_aliases
from histopick_store.models import Blob, Checkpoint, Job, Run
from histopick_store.reconcile import with_weights
from histopick_store.selections import selection_of


def prunable(db: Session, run: Run) -> Prunable:
    plain, smoothed = (selection_of(db, run, smooth=smooth) for smooth in (False, True))
    if plain.provisional:
        raise ConflictError(f"Run {run.name} has scores still due, so nothing is pruned yet.")
    stored = {c.epoch: c for c in db.scalars(with_weights(run).order_by(Checkpoint.epoch))}
    unfinished = select(Checkpoint.epoch).join(Job).where(Job.run_id == run.id, Job.state != "done")
    kept = dict.fromkeys(db.scalars(unfinished), "has an unfinished job")
    kept[max(stored, default=0)] = "is the last"
    picks = [(n, p) for s in (smoothed, required(plain)) for n, p in s.picks.items() if p]
    for name, pick in picks:
        rivals = pick.confidence.tied if pick.confidence else list(stored)
        kept |= dict.fromkeys(rivals, f"cannot be told from the {name} pick")
    if recommended := plain.recommended:
        kept |= dict.fromkeys(recommended.tied, "cannot be told from the recommended one")
    chosen = [(name, alias.epoch or 0) for name, alias in current_aliases(db, run).items()]
    chosen += [(name, choice.epoch) for name, choice in reversed(plain.choices().items())]
    kept |= {epoch: f"is the {name} pick" for name, epoch in chosen}

    epochs = [epoch for epoch in stored if epoch not in kept]
    elsewhere = select(Checkpoint.weights).join(Run)
    elsewhere = elsewhere.where(Run.team_id == run.team_id, ~Checkpoint.pruned)
    elsewhere = elsewhere.where(Checkpoint.id.not_in([stored[epoch].id for epoch in epochs]))
    held = db.execute(elsewhere).all()
    let_go = select(Checkpoint).filter_by(run_id=run.id).where(Checkpoint.epoch.not_in(kept))
    needed = {row.weights for row in held}  # and not their paths, which links can disguise
    places = [
        c.place for c in db.scalars(let_go.order_by(Checkpoint.epoch)) if c.weights not in needed
    ]
    freed = {stored[epoch].weights for epoch in epochs} - needed
    sizes = select(Blob.size).where(Blob.team_id == run.team_id, Blob.digest.in_(freed))
    return Prunable(
        epochs=epochs,
        bytes=sum(filter(None, db.scalars(sizes))),
        kept={epoch: kept[epoch] for epoch in stored if epoch in kept},
        files=[place.path for place in places if place],
    )


def prune(db: Session, run: Run, epochs: list[int]) -> list[str]:
    """The caller holds the run's lock. Gives the digests of the weights that the run lets go of."""
    if needed := [
        f"{run.axis} {e} {why}" for e, why in prunable(db, run).kept.items() if e in epochs
    ]:
        raise ConflictError(f"Nothing was pruned, since {truncated_list(needed)} by now.")
    checkpoints = db.scalars(with_weights(run).where(Checkpoint.epoch.in_(epochs))).all()
    for checkpoint in checkpoints:
        checkpoint.pruned = True
        db.execute(delete(Job).filter_by(checkpoint_id=checkpoint.id, kind="embed"))  # their bags
    return [str(checkpoint.weights) for checkpoint in checkpoints]
