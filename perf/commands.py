"""Run `histopick` as a user does, in a home of its own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path


def command(home: Path, *arguments: object) -> list[str]:
    words = ["env", f"HISTOPICK_HOME={home}", sys.executable, "-m", "histopick_cli", *arguments]
    return [*map(str, words)]


def timed(home: Path, *arguments: object) -> tuple[float, dict]:
    """Its seconds, and what it prints as JSON."""
    started = time.perf_counter()
    done = subprocess.run(command(home, *arguments, "--json"), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return time.perf_counter() - started, json.loads(done.stdout)


def bytes_in(folder: Path) -> int:
    """While files come and go."""
    total = 0
    for root, _, names in os.walk(folder):
        for name in names:
            try:
                total += Path(root, name).stat().st_size
            except FileNotFoundError:
                continue
    return total
