"""On pretend GPUs, which only a process of their own can have."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from perf.gpu_check import CHECKS
from tests.processes import count, finish, start, until
from tools import pretend_gpu
from tools.fixtures.miniatures import write_dino_run

NO_KERNELS = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    if not (shutil.which("gcc") or os.environ.get("CI")):
        pytest.skip("gcc not found")
    for name, value in pretend_gpu.variables(tmp_path / "gpus", count=3).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    return tmp_path / "gpus"


def test_every_cuda_path_within_a_process(gpus, tmp_path):
    skipped = ["sweep", "nccl"]  # the next test sweeps, and NCCL cannot be pretended
    check = [sys.executable, "-m", "perf.gpu_check", tmp_path / "figures.json", "--small"]
    done = subprocess.run([*check, "--skip", *skipped], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert [name for name in CHECKS if name not in figures] == skipped
    assert 0 < figures["float16_scores"]["shift"]["rankme"] < 0.1


def test_a_device_that_fails_just_before_the_end_is_told_of(client, monkeypatch, caplog):
    with client.api.polling("cpu") as pause:
        pause()
        monkeypatch.setattr(client.api.http.embedded._workers, "_broken", {0: "GPU 0 is gone."})
    assert "GPU 0 is gone. The others take its jobs." in caplog.text


def test_a_gpu_that_fails_stops_its_worker_and_no_job(gpus, home, tmp_path, suite):
    (gpus / "fault-2").write_text(NO_KERNELS)
    folder = write_dino_run(tmp_path / "run", range(1, 6))
    process = start("evaluate", folder, *suite, "--devices", "all", "--in-place", "--json")
    until(lambda: count(home, "jobs WHERE state = 'running' AND worker LIKE '%gpu1%'"))
    (gpus / "fault-1").write_text("CUDA error: uncorrectable ECC error encountered")
    out, err = finish(process)
    assert f"GPU 2 cannot be used ({NO_KERNELS})" in err
    assert "GPU 1 cannot be used (CUDA error: uncorrectable ECC" in err
    assert "so the CPU is" not in err
    assert None not in json.loads(out)["table"]["crc_f1"]
    assert count(home, "jobs WHERE state = 'done' AND losses = 0 AND worker LIKE '%gpu0%'") == 6
    assert len([*gpus.glob("used-0-*")]) == 3, "the probe, and two jobs at a time"
    with closing(sqlite3.connect(home / "histopick.db")) as db:
        assert db.execute("SELECT pool, precision FROM runs").fetchall() == [("gpu", "float16")]
