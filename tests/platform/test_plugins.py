"""The example plug-in, installed by pip, in real processes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.platform.conftest import SharedLab
from tests.processes import finish, start
from tools.fixtures.miniatures import write_toml

EXAMPLE = Path(__file__).parents[2] / "examples/plugin"


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Deleting this folder uninstalls the plug-in."""
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
    ]
    subprocess.run([*pip, "--target", tmp_path / "site", EXAMPLE], check=True, capture_output=True)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    return tmp_path / "site"


def histopick(*words, status=0, **variables):
    out, err = finish(start(*words, **variables), status)
    return json.loads(out) if "--json" in words and not status else out + err


@pytest.fixture
def evaluate(checkpoints, tiles, tmp_path):
    config = write_toml(tmp_path / "c.toml", centroid={"cosine": False, "repeats": 2})
    suite = ["--tiles", tiles, "--rank-metrics", "crowding", f"--benchmark=crc:centroid={tiles}"]
    return ["evaluate", checkpoints, "--run", "plugged", *suite, "--config", config, "--json"]


def check(selection):
    assert {name: role for name, role in selection["columns"].items() if "stderr" not in name} == {
        "crowding": "rank",
        "crc_error": "classification",
    }
    assert selection["directions"] == {"crowding": "lower", "crc_error": "lower"}
    assert selection["picks"]["all_round"]["scores"]["crc_error"] == min(
        selection["table"]["crc_error"]
    )
    assert "spread between seeds" in selection["notes"][0]


def test_embedded_and_after_it_is_uninstalled(site, home, evaluate, checkpoints, tiles, tmp_path):
    check(selection := histopick(*evaluate))
    histopick("embed", checkpoints / "checkpoint0000.pth", tiles, "-o", tmp_path / "z.npz")
    z = np.load(tmp_path / "z.npz")["features"]
    cosines = z @ z.T / np.outer(*[np.linalg.norm(z, axis=1)] * 2)
    assert selection["table"]["crowding"][0] == pytest.approx(cosines.mean(), rel=1e-4)
    typo = write_toml(tmp_path / "typo.toml", centroid={"cosin": False})
    assert "the nearest is cosine" in histopick(*evaluate, "--config", typo, status=2)

    shutil.rmtree(site)
    assert histopick("select", "plugged", "--json") | {"id": 0} == selection | {"id": 0}
    shown = histopick("run", "show", "plugged", "--json")
    assert shown["evaluations"][1]["protocol"]["settings"]["cosine"] is False
    assert "crc_error" in histopick("compare", "plugged")
    assert "centroid" in histopick("evaluate", checkpoints, "--run", "plugged", status=2)


def test_on_the_real_stack_and_after_it_is_uninstalled(site, servers, home, evaluate, tmp_path):
    with SharedLab(servers, tmp_path) as lab, lab.http:
        remote, worker = {"url": lab.url, "token": lab.token}, lab.start_worker()
        check(selection := histopick(*evaluate, **remote))

        suite = lab.http.get("/v1/runs/1").json()["suite"]
        suite["benchmarks"]["crc"]["method"] = "histopick_example:centroid"
        refusal = lab.http.put("/v1/runs/1/suite", json=suite)
        assert (refusal.status_code, "There is no method" in refusal.text) == (422, True)

        for process in (lab.api, worker):
            process.kill()
            process.wait()
        shutil.rmtree(site)
        lab.start_api()
        assert histopick("select", "plugged", "--json", **remote)["table"] == selection["table"]
        lab.http.post("/sign-in", data={"token": lab.token}, headers={"Origin": lab.url})
        for page in (
            "/runs/1",
            "/runs/1/checkpoints/1",
            "/compare?run=1",
            "/v1/runs/1/metrics.csv",
        ):
            assert "crc" in lab.http.get(page).raise_for_status().text


def test_a_broken_plugin_stops_only_itself_and_none_replaces_a_built_in(
    site, home, checkpoints, tiles
):
    [entries] = site.glob("*.dist-info/entry_points.txt")
    entries.write_text(
        f"{entries.read_text()}broken = absent:x\nlinear = histopick_example:centroid\n"
    )
    command = ["evaluate", checkpoints, "--run", "r", "--dry-run", "--json"]
    assert "No module named 'absent'" in histopick(
        *command, f"--benchmark=a:broken={tiles}", status=2
    )
    cosine = write_toml(site / "c.toml", linear={"cosine": False})  # a setting of the impostor
    refusal = histopick(*command, f"--benchmark=a={tiles}", "--config", cosine, status=2)
    assert "linear.cosine: no such field" in refusal
    assert "another method has its name" in refusal
