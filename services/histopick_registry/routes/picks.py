"""What follows from a run's picks: their aliases, and pruning."""

from collections.abc import Sequence
from typing import Annotated

from fastapi import Query
from sqlalchemy import select

from histopick.errors import NotFoundError
from histopick.schemas.common import Epoch, Page
from histopick.schemas.runs import AliasInfo, Prunable, Prune
from histopick.schemas.selections import AliasName
from histopick_store import gc
from histopick_store.gc import discard
from histopick_store.models import Alias, Run
from histopick_store.reconcile import current_aliases
from histopick_store.web import Authenticated, Paging, RowId, closed_router

router = closed_router("picks")


@router.get("/runs/{run_id}/aliases")
def list_aliases(caller: Authenticated, run_id: RowId, paging: Paging) -> Page[AliasInfo]:
    """List every move of the picks, oldest first."""
    with caller.transaction() as scope:
        history = select(Alias).filter_by(run_id=scope.get(Run, run_id).id)
        return paging.page(scope.db, history, Alias.id, _infos)


@router.get("/runs/{run_id}/aliases/{pick}")
def get_alias(caller: Authenticated, run_id: RowId, pick: AliasName) -> AliasInfo:
    """Return where the recommendation or a pick was when no score was last due."""
    with caller.transaction() as scope:
        run = scope.get(Run, run_id)
        if (alias := current_aliases(scope.db, run).get(pick)) is None:
            raise NotFoundError(f"Run {run.name} has no {pick} pick yet. See `histopick select`.")
        return _infos([alias])[0]


@router.get("/runs/{run_id}/prune")
def get_prunable(
    caller: Authenticated,
    run_id: RowId,
    keep: Annotated[list[Epoch] | None, Query(description="Epochs to keep anyway.")] = None,
) -> Prunable:
    """List the epochs whose weights nothing needs."""
    with caller.transaction() as scope:
        return gc.prunable(scope.db, scope.get(Run, run_id), keep or ())


@router.post("/runs/{run_id}/prune", status_code=204)
def prune_run(caller: Authenticated, run_id: RowId, body: Prune) -> None:
    """Free the weights of those epochs, unless one is needed by now. Their scores stay."""
    with caller.transaction() as scope:
        digests = gc.prune(scope.db, run := scope.to_change(Run, run_id), body.epochs)
        scope.record(f"pruned {len(digests)} checkpoints of run {run.name}")
    discard(caller.store, caller.team_id, digests)


def _infos(aliases: Sequence[Alias]) -> list[AliasInfo]:
    return [AliasInfo.model_validate(alias, from_attributes=True) for alias in aliases]
