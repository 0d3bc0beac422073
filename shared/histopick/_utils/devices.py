"""The devices that workers compute on. GPUs are tried in other processes, so no torch is needed."""

import ctypes
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

from histopick._utils.environment import cores
from histopick.errors import DeviceError, GpuMemoryError, InputError

VISIBLE = "CUDA_VISIBLE_DEVICES"
PROBE_SECONDS = 300  # importing torch from a busy network drive takes minutes

_COUNT = "torch.cuda.init(); print(torch.cuda.device_count())"
# `is_available` is true even where this torch has no kernels for the GPU.
_COMPUTE = (
    "print(torch.cuda.get_device_properties(0).uuid, flush=True); "
    "ones = torch.ones(2, 2, device='cuda'); assert (ones @ ones).sum().item() == 8"
)
# Making a context, cuBLAS and cuDNN each say it in their own way.
_NO_MEMORY = re.compile(r"out of memory|OutOfMemoryError|CU\w+_ALLOC(ATION)?_FAILED")


@dataclass(frozen=True)
class Device:
    name: str
    gpu: str | None = None  # as CUDA_VISIBLE_DEVICES takes it
    threads: int | None = None  # its share of the cores, where there are several devices

    def variables(self) -> dict[str, str]:
        """Return the environment of a process that is to compute on this device."""
        threads = os.environ.get("OMP_NUM_THREADS") or self.threads
        return {VISIBLE: self.gpu or ""} | ({"OMP_NUM_THREADS": str(threads)} if threads else {})


ALL_CORES = Device("cpu0")


def probed(gpu: str) -> Device:
    """Return the GPU, or raise `DeviceError` if it cannot compute. A full one counts as working."""
    said, error = _ask_torch(_COMPUTE, {VISIBLE: gpu})
    if error and not _NO_MEMORY.search(error):
        raise DeviceError(f"GPU {gpu} cannot be used ({error}).")
    # With its UUID, since under Slurm every job calls its own GPU 0.
    return Device(f"gpu{gpu[:12]}-{said[:8]}", gpu)


@cache
def default_device() -> tuple[Device, str | None]:
    """Return the first GPU if it works, or the CPU and, if there is a driver, what is wrong."""
    if not (_has_driver() and _visible() != []):
        return ALL_CORES, None
    try:
        return probed((_visible() or ["0"])[0]), None
    except DeviceError as error:
        return ALL_CORES, str(error)


def local_pool() -> Literal["cpu", "gpu"]:
    return "gpu" if default_device()[0].gpu else "cpu"


def usable_devices(asked: str | int | Iterable[str | int]) -> tuple[list[Device], list[str]]:
    """Return the devices that `all`, `0,1` or `cpu,cpu` means, and why any GPU is left out."""
    text = ",".join(map(str, asked)) if isinstance(asked, list | tuple | range) else str(asked)
    words = re.split(r"[,\s]+", text.strip(", "))
    if {word.lower() for word in words} == {"cpu"}:
        devices, problems = [Device(f"cpu{number}") for number in range(len(words))], list[str]()
    else:
        gpus = [gpu for word in words for gpu in _gpus_named(word, text)]
        if len({*gpus}) < len(gpus):
            raise InputError(f"The devices {text!r} name a GPU twice.")
        devices, problems = _working(gpus)
    share = max(1, cores() // len(devices)) if len(devices) > 1 else None
    return [replace(device, threads=share) for device in devices], problems


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(repr(error)))


@contextmanager
def explaining_gpu_memory(remedy: str = "Use a larger GPU.") -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise GpuMemoryError(
            f"The GPU's memory is too small. {remedy} If another program shares the GPU, end that "
            "or set HISTOPICK_GPU_MEMORY_BYTES."
        ) from None


def _gpus_named(word: str, text: str) -> list[str]:
    """Return the GPUs that a word names. Numbers count among the visible ones, as torch's do."""
    visible, number = _visible(), word.lower().removeprefix("cuda:")
    if word.startswith(("GPU-", "MIG-")):
        return [word]
    if number in ("all", "last"):
        every = _every_gpu() if visible is None else visible
        if not every:
            raise InputError(f"{VISIBLE} hides every GPU. Unset it, or give `cpu` as the device.")
        return every if number == "all" else every[-1:]
    if not (number.isascii() and number.isdecimal()):
        raise InputError(f"The devices must be like `all`, `0,1` or `cpu,cpu`, and are {text!r}.")
    if visible is not None and int(number) >= len(visible):
        raise InputError(f"There is no GPU {number}: {VISIBLE} shows {len(visible)}, from 0.")
    return [str(int(number)) if visible is None else visible[int(number)]]


def _working(gpus: list[str]) -> tuple[list[Device], list[str]]:
    _require_driver()
    with ThreadPoolExecutor(len(gpus)) as pool:
        probes = [pool.submit(probed, gpu) for gpu in gpus]
    problems = [str(probe.exception()) for probe in probes if probe.exception()]
    if len(problems) == len(gpus):
        raise DeviceError(" ".join(problems))
    return [probe.result() for probe in probes if not probe.exception()], problems


def _every_gpu() -> list[str]:
    _require_driver()
    count, error = _ask_torch(_COUNT, {})
    if error:
        raise DeviceError(f"No GPU can be used ({error}).")
    return [*map(str, range(int(count)))]


def _visible() -> list[str] | None:
    if (text := os.environ.get(VISIBLE)) is None:
        return None
    return [gpu for gpu in map(str.strip, text.split(",")) if gpu and not gpu.startswith("-")]


def _require_driver() -> None:
    if not _has_driver():
        raise DeviceError("This machine has no NVIDIA driver. Give `cpu` as the device.")


def _has_driver() -> bool:
    """Look for NVIDIA's driver.

    Every NVIDIA driver and container runtime brings this. torch takes seconds to say no.
    """
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return Path("/dev/kfd").exists()  # AMD's, which torch also calls CUDA
    return True


def _ask_torch(code: str, variables: dict[str, str]) -> tuple[str, str | None]:
    """Run code in another process, and return its output and the first line of its error."""
    script = f"try:\n import torch; {code}\nexcept Exception as e: raise SystemExit(f'\\0{{e!s}}')"
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", script],
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return "", f"no answer within {PROBE_SECONDS} s"
    error = (
        done.stderr.rpartition("\0")[2].strip().partition("\n")[0] or f"status {done.returncode}"
    )
    return done.stdout.strip().rpartition("\n")[2], error if done.returncode else None
