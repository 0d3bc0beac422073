"""Real `histopick` processes."""

import os
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path


def start(*arguments, prefix=(), **variables):
    environment = os.environ | {f"HISTOPICK_{k.upper()}": str(v) for k, v in variables.items()}
    command = [*prefix, sys.executable, "-m", "histopick_cli", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def finish(process, status=0):
    """Returns only when the process's children, which share its pipes, have ended too."""
    out, err = process.communicate(timeout=300)
    assert process.returncode == status, err
    assert "Traceback" not in err, err
    return out, err


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def listening(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def children(process):
    """The ids of its computing children, each of which leads a session."""
    with suppress(OSError):  # threads and helper processes come and go
        tasks = Path(f"/proc/{process.pid}/task").glob("*/children")
        pids = [int(pid) for task in tasks for pid in task.read_text().split()]
        return [pid for pid in pids if os.getsid(pid) == pid]
    return []


def count(home, rows):
    if not (home / "blobs").exists():
        return 0
    with closing(sqlite3.connect(home / "histopick.db", timeout=60)) as db:
        made = db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]
        return made and db.execute(f"SELECT count(*) FROM {rows}").fetchone()[0]
