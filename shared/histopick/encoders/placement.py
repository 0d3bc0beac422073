"""Which of torch's devices this process computes on, and how much of a GPU it takes."""

import logging
from functools import cache

import torch

from histopick._utils.devices import is_out_of_memory
from histopick._utils.environment import Environment

CPU = torch.device("cpu")
SHARED_FROM_BYTES = 2 * 2**30  # more than this process's context and a desktop take


def best_device(pool: str | None = None) -> torch.device:
    """Return the CPU for that pool's work, and otherwise the GPU, if it works."""
    # By default cuDNN convolves float32 in TF32, which would tie scores to the device.
    torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda" if pool != "cpu" and _gpu_works() else "cpu")


def worker_device(pool: str) -> torch.device:
    """Choose a job's device. Beside another program, a job leaves it half of the free memory."""
    if pool == "gpu" and not _gpu_works(is_needed=True):
        raise RuntimeError("the GPU does not work")  # upon which the worker tries it, and stops
    if (device := best_device(pool)).type == "cuda":
        free, total = torch.cuda.mem_get_info()
        free += torch.cuda.memory_reserved()
        most = free / 2 if total - free > SHARED_FROM_BYTES else total
        most = Environment().gpu_memory_bytes or most
        torch.cuda.set_per_process_memory_fraction(min(1.0, most / total))
    return device


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    # Within a caller's own autocast, its cache would keep the weights of the first step for good.
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


@cache
def _gpu_works(*, is_needed: bool = False) -> bool:
    if not torch.cuda.is_available():  # it warns by itself of a driver that is too old
        return False
    try:
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        if is_needed or is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0]
        logging.getLogger("histopick").warning(f"The GPU cannot be used ({cause}), so the CPU is.")
        return False
    return True
