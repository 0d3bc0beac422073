"""Stream blobs from a caller into the store, and out to one, who may resume by Range."""

import mimetypes
import re
from collections.abc import Callable, Iterator
from functools import partial

from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from histopick._utils.environment import check_limit
from histopick._utils.files import Chunks
from histopick.errors import InputError
from histopick.schemas.datasets import Index, Manifest
from histopick_store.access import Caller, Scope
from histopick_store.blobs import size_of
from histopick_store.blobs.objects import staged_in

BINARY_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
    }
}


async def receive_blob(request: Request, caller: Caller, expected: str | None = None) -> str:
    """Store the body only if all of it came and it matches `expected`, and return its digest."""
    check_limit("max_checkpoint_bytes", int(request.headers.get("content-length", 0)), "The upload")
    blobs = caller.store.blobs
    with staged_in(blobs.incoming) as staged:
        async for chunk in request.stream():
            await run_in_threadpool(staged.write, chunk)
        if not staged.size:
            raise InputError("The upload is empty.")
        if expected not in (None, staged.digest):
            raise InputError(f"The upload's SHA-256 is {staged.digest}, not {expected}.")
        return await run_in_threadpool(blobs.keep, caller.team_id, staged)


def blob_response(
    request: Request,
    scope: Scope,
    team: int,
    digest: str,
    media_type: str = "application/octet-stream",
) -> StreamingResponse:
    read = partial(scope.caller.store.blobs.read, team, digest)
    return _ranged(request, digest, size_of(scope.db, team, digest), read, media_type)


def stream_response(request: Request, digest: str, size: int, chunks: Chunks) -> StreamingResponse:
    """Respond with content that can be read only from its start."""

    def read(start: int, length: int) -> Iterator[bytes]:
        for chunk in chunks:
            yield chunk[max(0, start) : max(0, start + length)]
            start -= len(chunk)

    return _ranged(request, digest, size, read, "application/octet-stream")


def _ranged(
    request: Request, digest: str, size: int, read: Callable[[int, int], Chunks], media_type: str
) -> StreamingResponse:
    """Respond with a range. The ETag is the SHA-256, by which the caller can check what it got."""
    headers = {"ETag": f'"{digest}"', "Accept-Ranges": "bytes", "X-Content-Type-Options": "nosniff"}
    start, last, status = 0, size - 1, 200
    wanted = re.fullmatch(r"bytes=([0-9]{1,18})-([0-9]{0,18})", request.headers.get("range", ""))
    if wanted and request.headers.get("if-range", headers["ETag"]) == headers["ETag"]:
        start, last, status = int(wanted[1]), min(last, int(wanted[2] or last)), 206
        if start > last:
            raise HTTPException(
                416, f"The file has {size} bytes.", {"Content-Range": f"bytes */{size}"}
            )
        headers["Content-Range"] = f"bytes {start}-{last}/{size}"
    headers["Content-Length"] = str(length := last - start + 1)
    return StreamingResponse(read(start, length), status, headers, media_type)


def media_type_of(name: str) -> str:
    return mimetypes.guess_type(name)[0] or "application/octet-stream"


def read_whole(scope: Scope, team: int, digest: str) -> bytes:
    size = size_of(scope.db, team, digest)
    check_limit("max_table_bytes", size, "The dataset's index")
    return b"".join(scope.caller.store.blobs.read(team, digest, 0, size))


def read_index(scope: Scope, team: int, manifest: Manifest) -> Index:
    return Index.of(manifest, partial(read_whole, scope, team))
