"""From a live platform of the last release to this one, on real stores."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import histopick
from histopick.client import connection
from tests.deployment.definitions import ROOT, from_compose
from tests.deployment.host import FIRST_TOKEN, SERVICES, hosting
from tests.deployment.installing import installed
from tests.deployment.runtimes import Built, Installed
from tests.processes import until
from tools.fixtures.miniatures import write_class_folders, write_dino_run

RELEASE = "735e5b1efb30520e77c85f0b99f69bc8a7f25486"  # 0.2.0
LOG = """
import sys, histopick
with histopick.Client() as client:
    run = client.run("old")
    run.set_suite(None, {"crc": sys.argv[1]})
    for file in sys.argv[2:]:
        run.log_checkpoint(file)
"""


@pytest.fixture
def source(tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this clone lacks the release's commit")
    (source := tmp_path / "source").mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=source, check=True)
    return source


@pytest.fixture
def programs(source, tmp_path):
    return installed(source, Path(sys.prefix), tmp_path / "released")


@pytest.fixture
def released(runtime, source, programs):
    if isinstance(runtime, Installed):
        return Installed(programs, programs)
    build = ["make", "images", "BUILDER=buildah", "TARGETS=api worker", "TAG=0.2.0"]
    # buildah 1.28 cannot mount a cached stage, as that Dockerfile asks.
    build += ["BUILDAH_LAYERS=false", f"SOURCE={source}"]
    if subprocess.run(["buildah", "images", "histopick-worker:0.2.0"]).returncode:
        subprocess.run(build, cwd=ROOT, check=True)
    return Built("0.2.0", {"histopick-worker-cpu": "histopick-worker"})


def test_jobs_and_scores_outlive_an_upgrade(
    released, programs, runtime, tmp_path, home, monkeypatch
):
    def jobs():
        return [s for (s,) in host.servers.sql("SELECT state FROM jobs ORDER BY id", "histopick")]

    def results():
        return host.servers.sql("SELECT weights, scores::text FROM results", "histopick")

    def old_client(*command):
        variables = os.environ | {"HISTOPICK_URL": host.url, "HISTOPICK_TOKEN": token}
        return subprocess.check_output([programs / command[0], *command[1:]], env=variables)

    tiles = write_class_folders(tmp_path / "tiles", patient="")
    *files, later = sorted(write_dino_run(tmp_path / "run", range(1, 9)).glob("*.pth"))
    with hosting(from_compose(), from_compose(), tmp_path, runtime) as host:
        host.run("migrate", runtime=released)
        old = [host.start(name, runtime=released) for name in SERVICES]
        token = host.run("registry", FIRST_TOKEN, runtime=released).strip()
        host.until_healthy(*old)
        host.start_proxy()
        old_client("python", "-c", LOG, tiles, *files)
        with (
            histopick.Client(host.url, token) as client,
            pytest.raises(histopick.InputError, match="Upgrade the server"),
        ):
            client.run("new").set_suite(tiles, budget="auto")

        old.append(host.start("worker-cpu", runtime=released))
        until(lambda: {"done", "running", "queued"} <= {*jobs()})
        for process in old:
            process.terminate()
        for process in old:
            process.wait(60)
        before = results()
        assert {*jobs()} == {"done", "queued"}

        host.run("migrate")
        host.until_healthy(*map(host.start, (*SERVICES, "worker-cpu")))
        until(lambda: {*jobs()} <= {"done", "failed"})
        assert ({*jobs()}, {*before} < {*results()}) == ({"done"}, True)
        answer = old_client("histopick", "evaluate", later, "--run", "old", "--json")
        assert [score > 0 for score in json.loads(answer)["table"]["crc_f1"]] == [True] * 8

        monkeypatch.setattr(histopick, "__version__", "0.1.0")
        with (
            histopick.Client(host.url, token) as client,
            pytest.raises(histopick.HistopickError, match="Upgrade histopick here"),
        ):
            client.api.http.fetch(connection.Parts, "GET", "/me")
