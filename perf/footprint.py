"""Peak anonymous memory of a command and its children, from Linux's /proc."""

import re
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path


def peak_megabytes(command: Sequence[object]) -> float:
    process = subprocess.Popen([*map(str, command)], stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        peak = max(peak, sum(map(anonymous_bytes, family(process.pid))))
        time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return peak / 1e6


def anonymous_bytes(pid: int) -> int:
    with suppress(OSError, TypeError):  # the process ended meanwhile
        return (
            int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024
        )
    return 0


def family(pid: int) -> list[int]:
    with suppress(OSError):
        tasks = Path(f"/proc/{pid}/task").glob("*/children")
        children = [int(child) for task in tasks for child in task.read_text().split()]
        return [pid, *(member for child in children for member in family(child))]
    return [pid]
