"""The process that computes. It stays warm between jobs, and dies with its supervisor.

Standard input brings the settings, the setup, then a claim per line. Standard output answers each
claim with a `Reply`, after an empty line for each sign of progress.
"""

import gc
import json
import os
import pkgutil
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import cache
from typing import NoReturn, cast

from histopick._utils.devices import explaining_gpu_memory
from histopick.encoders import factories
from histopick.errors import (
    MORE_MEMORY,
    GpuMemoryError,
    HistopickError,
    UnavailableError,
    from_os_error,
)
from histopick.schemas.jobs import EVALUATING, JobKind
from histopick_store.job_queue import Claim, LostClaimError
from histopick_store.settings import StoreSettings
from histopick_store.store import Store
from histopick_worker.attempt import Attempt, free_gpu_memory
from histopick_worker.supervisor import Reply, Setup

# Named, since importing one takes seconds, and may fail.
HANDLERS: dict[JobKind, str] = {
    "evaluate": "histopick_worker.evaluate:evaluate",
    "embed": "histopick_worker.evaluate:embed",
    "miso": "histopick_worker.training:miso",
    "tile": "histopick_worker.tile:tile",
    "train": "histopick_worker.training:train",
}
WARM_SECONDS = 5  # for which a model stays loaded when no job comes


def main() -> NoReturn:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a library prints is no reply

    def answer(line: str = "") -> None:
        try:
            print(line, file=replies)
        except BrokenPipeError:  # orphaned
            os._exit(0)

    lines: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_read_until_orphaned, args=[lines], daemon=True).start()
    store = Store(StoreSettings(**json.loads(lines.get())))
    setup = Setup.model_validate_json(lines.get())
    if setup.is_the_users_own:
        factories.trust_home(store.settings.home)
    if store.settings.broker_url and store.is_shared:
        from histopick_store.broker import Broker  # slow to import

        store.wake = Broker(store.settings).wake  # for the jobs that a saved epoch queues
    warm: dict[str, object] = {}
    while True:
        try:
            claim = Claim(*json.loads(lines.get(timeout=WARM_SECONDS if warm else None)))
        except queue.Empty:
            warm.clear()
        else:
            answer(run(Attempt(store, claim, answer, setup.turns, warm)).model_dump_json())
        free_gpu_memory()


def run(attempt: Attempt) -> Reply:
    started = time.monotonic()
    reply = Reply()
    try:
        with attempt.transaction() as (_, job):
            handler = HANDLERS[job.kind]
        if job.kind not in EVALUATING:
            attempt.warm.clear()
        attempt.store.blobs.cache.trim()
        with explaining_gpu_memory():
            _imported(handler)(attempt)
    except LostClaimError:
        reply.error = "The job was taken away."  # the supervisor's own check discards this
    except HistopickError as error:
        reply.error, reply.is_out_of_memory = str(error), isinstance(error, GpuMemoryError)
        reply.retryable = reply.is_out_of_memory or isinstance(error, UnavailableError)
    except OSError as error:
        reply.error = str(from_os_error(error))
    except Exception as error:
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):  # torch's
            reply.error = f"It ran out of memory. {MORE_MEMORY}"
            return reply
        reply.error = f"Unexpected {type(error).__name__}: {error}. The job's log has the details."
        reply.traceback = traceback.format_exc()
    reply.seconds = time.monotonic() - started
    return reply


@cache
def _imported(handler: str) -> Callable[[Attempt], None]:
    """Import a handler, and keep the collector off the million lasting objects that this makes."""
    gc.disable()
    try:
        return cast(Callable[[Attempt], None], pkgutil.resolve_name(handler))
    finally:
        gc.freeze()
        gc.enable()


def _read_until_orphaned(lines: "queue.SimpleQueue[str]") -> NoReturn:
    for line in sys.stdin:
        lines.put(line)
    os._exit(0)


if __name__ == "__main__":
    main()
