"""The README's example, with five seeds. Its scores are kept, so only the first time is slow."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from histopick.schemas.selections import Selection
from tools.folders import KATHER, kept_folder, real_data
from tools.targets import report

SEEDS, EARLIEST = range(5), 17


def selection_with(seed: int) -> Selection:
    data = real_data()
    environment = {name: value for name, value in os.environ.items() if name != "HISTOPICK_URL"}
    environment["HISTOPICK_HOME"] = str(kept_folder() / "home")
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "seed.toml")).write_text(f"seed = {seed}")
        command = [
            *(sys.executable, "-m", "histopick_cli", "evaluate", data / "checkpoints/dino-run"),
            *("--run", f"seed{seed}", "--profile", "quick", "--config", config, "--json"),
            *("--tiles", data / KATHER, "--benchmark", f"kather={data / KATHER}"),
            *("--benchmark", f"monuseg={data / 'MoNuSeg'}"),
        ]
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    return Selection.model_validate_json(done.stdout)


chosen = []
for seed in SEEDS:
    selection = selection_with(seed)
    best, paper = selection.recommended, selection.picks["all_round"]
    chosen.append(best)
    print(
        f"    Seed {seed}: epoch {best.epoch} ({best.verdict}), tied {best.tied}; the paper's is "
        f"{paper.epoch}, chosen again {paper.confidence.chance:.0%}",
        flush=True,
    )
strays = sum(own.epoch not in other.tied for own in chosen for other in chosen)
report("Recommendations outside another seed's ties", [strays], "", at_most=0)
report("The earliest", [min(best.epoch for best in chosen)], "", at_least=EARLIEST)
