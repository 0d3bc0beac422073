"""The supervisor's handle on its child process."""

import json
import os
import queue
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

from pydantic import BaseModel

from histopick._utils.devices import Device
from histopick_store.job_queue import Claim
from histopick_store.settings import StoreSettings

# Otherwise glibc gives every batch's activations back to the kernel, and faults them in again.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
_NO_COMPILER = {"TORCH_DISABLE_NATIVE_JIT": "1"}  # torch's Triton kernels would need one


class Setup(BaseModel):
    is_the_users_own: bool  # only then are the `py:` models run that the user has named
    turns: Path | None = None


class Reply(BaseModel):
    seconds: float = 0
    error: str | None = None
    retryable: bool = False  # the error, so that another attempt is worth making
    is_out_of_memory: bool = False
    has_crashed: bool = False  # or stalled
    traceback: str | None = None


class ChildProcess:
    """A fresh interpreter and not a fork, since CUDA does not survive one."""

    def __init__(self, settings: StoreSettings, device: Device, setup: Setup) -> None:
        self._process = subprocess.Popen(
            # -P keeps a `random.py` in the user's working folder from shadowing a library.
            [sys.executable, "-P", "-m", "histopick_worker.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_KEEP_FREED_MEMORY | _NO_COMPILER | dict(os.environ) | device.variables(),
            text=True,
            start_new_session=True,  # Ctrl-C goes to the supervisor, which hands the job back
        )
        self._stall_seconds, self._heard_at = settings.stall_seconds, time.monotonic()
        self._replies: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()
        self._write(settings.model_dump_json())
        self._write(setup.model_dump_json())

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def start(self, claim: Claim) -> None:
        self._heard_at = time.monotonic()
        self._write(json.dumps(claim))

    def reply(self, timeout: float) -> Reply | None:
        """Return the child's reply, or None while it is still at work."""
        try:
            line = self._replies.get(timeout=timeout)
        except queue.Empty:
            if time.monotonic() - self._heard_at < self._stall_seconds:
                return None
            self.kill()
            error = f"It made no progress for {self._stall_seconds:g} s."
            return Reply(error=error, retryable=True, has_crashed=True)
        if line is None:
            error = (
                f"Its process died with status {self._process.wait()}, perhaps for lack of memory."
            )
            return Reply(error=error, retryable=True, has_crashed=True)
        return Reply.model_validate_json(line)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(BrokenPipeError):
            cast(IO[str], self._process.stdin).close()

    def _write(self, line: str) -> None:
        with suppress(BrokenPipeError):  # `reply` reports the death
            print(line, file=self._process.stdin, flush=True)

    def _read(self) -> None:
        with cast(IO[str], self._process.stdout) as lines:
            for line in lines:
                self._heard_at = time.monotonic()
                if line.strip():
                    self._replies.put(line)
        self._replies.put(None)
