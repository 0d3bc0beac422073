"""Blobs, sent before the checkpoint or dataset that refers to them.

A large one is sent as parts, each a blob itself, and then joined. So an upload resumes by
skipping the parts that are stored, on any replica, with no session to keep.
"""

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from histopick._utils.environment import check_limit
from histopick.errors import NotFoundError
from histopick.schemas.common import Parts
from histopick_registry.transfers import (
    BINARY_BODY,
    receive_blob,
)
from histopick_store.access import Caller
from histopick_store.blobs import hold, require
from histopick_store.web import Authenticated, DigestInPath, closed_router

router = closed_router("uploads")


@router.head("/uploads/{digest}", status_code=204)
def check_upload(caller: Authenticated, digest: DigestInPath) -> None:
    with caller.transaction() as scope:
        sizes = hold(scope.db, scope.team_id, [digest])
    if not (sizes and caller.store.blobs.are_whole(caller.team_id, sizes)):
        raise NotFoundError(f"Nothing with the digest {digest} is stored.")


@router.put("/uploads/{digest}", status_code=204, openapi_extra=BINARY_BODY)
async def upload(caller: Authenticated, request: Request, digest: DigestInPath) -> None:
    await receive_blob(request, caller, expected=digest)


@router.post("/uploads/{digest}", status_code=204)
async def join_parts(caller: Authenticated, digest: DigestInPath, body: Parts) -> None:
    await run_in_threadpool(_join, caller, digest, body.parts)


def _join(caller: Caller, digest: str, parts: list[str]) -> None:
    team, blobs = caller.team_id, caller.store.blobs
    with caller.transaction() as scope:
        sizes = require(scope.db, team, parts, "parts")
    size = sum(sizes[part] for part in parts)
    check_limit("max_checkpoint_bytes", size, "The upload")
    chunks = (chunk for part in parts for chunk in blobs.read(team, part, 0, sizes[part]))
    blobs.write(team, digest, chunks, size)
