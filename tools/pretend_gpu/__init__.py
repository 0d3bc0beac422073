"""GPUs for a machine that has none, so that the CUDA paths run in the tests.

Their tensors say that they are on `cuda` and compute on the CPU. torch's autocast, gradient scaler
and autograd take them for real, and mixing devices fails. Kernels, speed and NCCL are not tested.
"""

import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent


def variables(folder: Path, count: int = 1) -> dict[str, str]:
    """For a process that is to see them, and its children.

    A file `fault-N` in the folder makes every computation on GPU N raise its text. Each process
    that computes on GPU N leaves a file `used-N-PID`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    driver = folder / "libcuda.so.1"
    build = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{driver.name}", "-o", driver]
    subprocess.run([*build, HERE / "driver.c"], check=True)
    return {
        "LD_PRELOAD": str(driver),
        "PYTHONPATH": os.pathsep.join([str(HERE / "startup"), str(HERE.parents[1])]),
        "PRETEND_GPUS": str(count),
        "PRETEND_GPU_FOLDER": str(folder),
        "HISTOPICK_DEFAULT_POOL": "",
    }
