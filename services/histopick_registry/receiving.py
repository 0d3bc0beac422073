"""Stream a request's body into the blob store."""

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from histopick._utils.environment import check_limit
from histopick.errors import InputError
from histopick_store.access import Caller
from histopick_store.blobs.staging import staged_in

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
