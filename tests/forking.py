"""Start the tests' `histopick` processes by forking one that has imported the libraries already.

Importing takes each new interpreter about ten seconds. A forked process is still a child of whoever
started it, with its own pipes, variables and exit status. One with another PYTHONPATH or another
interpreter starts as usual, as do those of the deployment and plug-in tests.
"""

import ctypes
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading

MODULES = ("histopick_cli", "histopick_worker.child")
PRELOADED = (
    *("histopick_worker.evaluate", "histopick_worker.training", "histopick_worker.pooled"),
    *("histopick_local.embedded", "histopick.workflows.evaluation", "histopick.methods.linear"),
    "histopick_store.blobs.s3",
)
READ_AT_THE_START = ("PYTHONPATH", "LD_PRELOAD", "OMP_NUM_THREADS")
_SET_CHILD_SUBREAPER = 36
_fork_exec = subprocess._fork_exec


def install():
    """From now on, for every `subprocess.Popen` of this process."""
    if sys.platform == "linux":
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        launch = [sys.executable, "-P", __file__]
        subprocess.Popen(launch, stdin=theirs, stdout=subprocess.DEVNULL, start_new_session=True)
        _start_through(ours)


def _start_through(server):
    lock, fixed = threading.Lock(), [os.environ.get(name) for name in READ_AT_THE_START]
    prctl = ctypes.CDLL(None).prctl

    def fork_exec(*call):
        words, (folder, pairs), pipes = [*map(os.fsdecode, call[0])], call[4:6], call[6:12]
        words = [word for word in words if word != "-P"]
        given = dict(os.fsdecode(pair).split("=", 1) for pair in pairs) if pairs else {**os.environ}
        is_ours = words[:3] in ([sys.executable, "-m", module] for module in MODULES)
        is_ours &= "--only" not in words  # such a service must show that it needs no torch
        if not (is_ours and [given.get(name) for name in READ_AT_THE_START] == fixed):
            return _fork_exec(*call)
        streams = [n if fd == -1 else fd for n, fd in enumerate((pipes[0], pipes[3], pipes[5]))]
        request = [words[2:], given, os.path.abspath(folder or "."), call[15]]  # noqa: PTH100
        with lock:
            prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so that the orphan becomes our child
            try:
                socket.send_fds(server, [json.dumps(request).encode()], streams)
                return int(server.recv(32))
            finally:
                prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)

    subprocess._fork_exec = fork_exec


def _serve(client):
    """Returns only in a new process, with what that is to run."""
    while True:
        request, streams, *_ = socket.recv_fds(client, 2**20, 3)
        if not request:
            os._exit(0)
        read, write = os.pipe()
        if not (middle := os.fork()):
            if pid := os.fork():
                os.write(write, str(pid).encode())
                os._exit(0)
            client.close()
            return json.loads(request), streams
        os.waitpid(middle, 0)
        client.send(os.read(read, 32))
        for fd in (read, write, *streams):
            os.close(fd)


def _become(request, streams):
    words, variables, folder, is_a_session = request
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    if is_a_session:
        os.setsid()
    if words[0] == "histopick_cli":  # which needs a server of its own, for its workers
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if not os.fork():
            for fd in (ours.detach(), *streams):
                os.close(fd)
            return _become(*_serve(theirs))
        theirs.close()
        _start_through(ours)
    for number, fd in enumerate(streams):
        os.dup2(fd, number)
        os.close(fd)
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout, sys.stderr = (os.fdopen(fd, "w", 1, closefd=False) for fd in (1, 2))
    sys.argv, tempfile.tempdir = words, None
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.modules["histopick._utils.environment"].limits.cache_clear()
    return runpy.run_module(words[0], run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    _become(*_serve(socket.socket(fileno=os.dup(0))))
