"""Packed datasets."""

from collections.abc import Sequence
from functools import partial

from fastapi import Request
from fastapi.responses import StreamingResponse
from sqlalchemy import ColumnElement, select

from histopick._utils.text import truncated_list
from histopick.errors import ConflictError, InputError, NotFoundError
from histopick.schemas.common import Name, Page
from histopick.schemas.datasets import About, DatasetCreate, DatasetInfo, Manifest
from histopick.schemas.teams import Sharing
from histopick_registry.transfers import blob_response, read_index
from histopick_store.access import Scope
from histopick_store.blobs import require
from histopick_store.database import insert
from histopick_store.models import Dataset, Run
from histopick_store.web import Authenticated, DigestInPath, Paging, RowId, closed_router

router = closed_router("datasets")


@router.post("/datasets", status_code=201)
def create_dataset(caller: Authenticated, body: DatasetCreate) -> DatasetInfo:
    """Name a manifest whose blobs are uploaded. Repeating it renews only its `about`."""
    with caller.transaction() as scope:
        _require_blobs(scope, body.manifest)
        new = insert(scope.db, Dataset).values(
            team_id=scope.team_id, **body.model_dump(mode="json")
        )
        if scope.db.scalar(new.on_conflict_do_nothing().returning(Dataset.id)):
            scope.record(f"added dataset {body.name}")
        dataset = scope.dataset_named(body.name)
        if (
            known := Manifest.model_validate(dataset.manifest)
        ).identity() != body.manifest.identity():
            raise ConflictError(
                f"There is already a dataset named {body.name}, with other contents. "
                "Choose another name, or delete that one first."
            )
        if known != body.manifest and body.manifest.about != About():
            dataset.manifest = body.manifest.model_dump(mode="json")
            scope.record(f"added dataset {body.name} again")
        return _infos(scope, [dataset])[0]


@router.get("/datasets")
def list_datasets(
    caller: Authenticated, paging: Paging, name: Name | None = None
) -> Page[DatasetInfo]:
    with caller.transaction() as scope:
        datasets = scope.visible(Dataset).filter_by(**{"name": name} if name else {})
        return paging.page(scope.db, datasets, Dataset.id, partial(_infos, scope))


@router.get("/datasets/{dataset_id}")
def get_dataset(caller: Authenticated, dataset_id: RowId) -> DatasetInfo:
    with caller.transaction() as scope:
        return _infos(scope, [scope.get(Dataset, dataset_id)])[0]


@router.patch("/datasets/{dataset_id}")
def share_dataset(caller: Authenticated, dataset_id: RowId, body: Sharing) -> DatasetInfo:
    with caller.transaction() as scope:
        dataset = scope.to_change(Dataset, dataset_id)
        if body.visibility == "team":
            _require_unused_by_others(scope, dataset)
        dataset.visibility = body.visibility
        scope.record(f"made dataset {dataset.name} visible to the {body.visibility}")
        return _infos(scope, [dataset])[0]


@router.delete("/datasets/{dataset_id}", status_code=204)
def delete_dataset(caller: Authenticated, dataset_id: RowId) -> None:
    with caller.transaction() as scope:
        dataset = scope.to_change(Dataset, dataset_id)
        _require_unused_by_others(scope, dataset)
        if runs := scope.db.scalars(select(Run.name).where(_uses(dataset))).all():
            raise ConflictError(
                f"The dataset {dataset.name} is used by {truncated_list(runs)}. "
                "Change their suites or delete those runs first."
            )
        scope.db.delete(dataset)
        scope.record(f"deleted dataset {dataset.name}")


@router.get("/datasets/{dataset_id}/blobs/{digest}", response_class=StreamingResponse)
def download_blob(
    caller: Authenticated, request: Request, dataset_id: RowId, digest: DigestInPath
) -> StreamingResponse:
    """Download the index or a shard."""
    with caller.transaction() as scope:
        dataset = scope.get(Dataset, dataset_id)
        if digest not in Manifest.model_validate(dataset.manifest).blobs():
            raise NotFoundError(f"The dataset {dataset.name} has no blob {digest}.")
        return blob_response(request, scope, dataset.team_id, digest)


def _require_blobs(scope: Scope, manifest: Manifest) -> None:
    require(scope.db, scope.team_id, manifest.blobs(), "manifest")
    items = len(read_index(scope, scope.team_id, manifest).paths)
    if items != manifest.count:
        raise InputError(f"The index has {items} items, and the shards {manifest.count}.")


def _require_unused_by_others(scope: Scope, dataset: Dataset) -> None:
    if scope.db.scalar(select(Run.id).where(_uses(dataset), Run.team_id != scope.team_id).limit(1)):
        raise ConflictError(f"Another team uses {dataset.name}. Ask them to stop first.")


def _uses(dataset: Dataset) -> ColumnElement[bool]:
    return Run.evaluations.any(dataset_id=dataset.id) | Run.training.has(dataset_id=dataset.id)


def _infos(scope: Scope, datasets: Sequence[Dataset]) -> list[DatasetInfo]:
    return [
        DatasetInfo(
            id=dataset.id,
            name=dataset.name,
            team=dataset.team.name,
            own=dataset.team_id == scope.team_id,
            visibility=dataset.visibility,
            count=manifest.count,
            manifest=manifest,
            created_at=dataset.created_at,
        )
        for dataset in datasets
        for manifest in [Manifest.model_validate(dataset.manifest)]
    ]
