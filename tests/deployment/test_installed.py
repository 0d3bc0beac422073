"""What users install, run outside the checkout."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deployment.definitions import ROOT
from tests.deployment.installing import installed
from tools.fixtures.miniatures import write_class_folders, write_dino_run


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_from_checkpoints_to_an_export_and_a_report(source, wheel, tmp_path, home):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    package = wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    programs = installed(package, Path(sys.prefix), tmp_path / "environment")
    write_dino_run(tmp_path / "run", [1, 2])
    write_class_folders(tmp_path / "tiles")

    def run(program, *words):
        done = subprocess.run([programs / program, *words], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    assert run("python", "-c", "import histopick; print(histopick.__file__)").startswith(
        str(tmp_path)
    )
    selection = json.loads(
        run("histopick", "evaluate", "run", "--run=r", "--benchmark=crc=tiles", "--json")
    )
    epoch = selection["recommended"]["epoch"]
    assert f"Wrote epoch {epoch}" in run(
        "histopick", "export", "r", "--pick=recommended", "-o", "m"
    )
    run("histopick", "report", "r", "-o", "r.html")
    assert f"Use epoch {epoch}" in (tmp_path / "r.html").read_text()
