import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def bench(folder, body, *arguments):
    script = f"import sys\nfrom tools.targets import report\nnan = float('nan')\n{body}"
    (folder / "trial.py").write_text(script)
    command = [sys.executable, "-m", "tools.bench", "trial", *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True).returncode


@pytest.mark.parametrize(
    ("values", "met"), [([0, 2, 9], True), ([0.5], False), ([4], False), ([math.nan], False)]
)
def test_a_benchmark_saves_its_figures_and_fails_on_a_miss(tmp_path, values, met):
    body = f"report(sys.argv[1], {values}, at_least=1, at_most=3); report('b', [0], at_most=0)"
    assert bench(tmp_path, body, "a") == (0 if met else 1)
    figures = json.loads((tmp_path / ".bench/trial.json").read_text())
    assert [(figure["title"], figure["met"]) for figure in figures] == [("a", met), ("b", True)]


@pytest.mark.parametrize("body", ["pass", "report('a', [1], at_most=1); 1 / 0"])
def test_a_benchmark_that_crashes_or_checks_nothing_fails_and_leaves_no_old_figures(tmp_path, body):
    assert bench(tmp_path, "report('a', [1], at_most=1)") == 0
    assert bench(tmp_path, body) == 1
    assert not (tmp_path / ".bench/trial.json").exists()
