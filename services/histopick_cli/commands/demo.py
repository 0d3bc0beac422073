"""`histopick demo`"""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import histopick
from histopick.schemas.common import Notice
from histopick.schemas.training import TrainingRequest, TrainSettings
from histopick_cli import options
from histopick_cli.selection_view import print_selection
from histopick_cli.terminal import exit_with, print_json, say

if TYPE_CHECKING:
    from histopick.client import Client, Run

RUN, DASHBOARD = "demo-synthetic", "http://127.0.0.1:8000"
CAVEAT = "The data is synthetic and the encoder tiny: these scores say nothing about real tissue."
# Small crops keep it quick, and their scales keep a pixel about as large as in a whole tile.
TRAINING = {
    "model": "vit_tiny",
    "epochs": 24,
    "save_every": 3,
    "batch": 32,
    "prototypes": 256,
    "hidden": 256,
    "bottleneck": 64,
    "learning_rate": 2e-3,
    "warm_up_epochs": 2,
    "teacher_momentum": 0.98,
    "teacher_temperature": 0.03,
    "final_teacher_temperature": 0.03,
    "centre_momentum": 0.9,
    "final_weight_decay": 0.1,
    "crops": {
        "global_size": 96,
        "global_scale": (0.15, 0.3),
        "local_count": 2,
        "local_size": 48,
        "local_scale": (0.04, 0.08),
        "brightness": 0.2,
        "contrast": 0.2,
        "hue": 0.05,
        "solarise": 0,
    },
}
EVALUATION = {
    "lidar": {"tiles": 100, "views": 3},
    "nuclei": {"light": {"steps": 100, "width": 32, "batch": 8}},
}
TILES_PER_CLASS = {"training": 100, "held-out": 110, "classes": 60}


def demo(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.html", help="Where to write the report.")
    ] = Path("demo.html"),
    as_json: options.Json = False,
) -> None:
    """Generate tissue-like tiles, train a tiny encoder, evaluate its checkpoints, and pick."""
    from histopick.workflows.submission import Submission, stopped_jobs, wait_and_select

    serve = "histopick serve" if shutil.which("histopick") else f"{sys.argv[0]} serve"
    with options.connect() as client:
        client.api.reporter.note(CAVEAT)
        with tempfile.TemporaryDirectory(dir=client.api.scratch()) as folder:
            run = _trained_run(client, Path(folder))
        selection = wait_and_select(client.api, Submission(run, stopped_jobs(client.api, run.id)))
    selection.notices.insert(0, Notice("synthetic", CAVEAT))
    histopick.report(selection, output)
    if as_json:
        print_json({**dict(selection), "report": output})
    else:
        print_selection(selection)
        say(f"\n{CAVEAT}", "yellow")
        say(f"The report is {output}. For the dashboard, run `{serve}` and open {DASHBOARD}.")
    exit_with(selection.problems)


def _trained_run(client: "Client", folder: Path) -> "Run":
    from histopick.client.datasets import training_tiles
    from histopick.datasets import synthetic
    from histopick_cli.direct_training import train_here

    client.api.reporter.status("Generating tiles.")
    training, held_out, classes = (
        synthetic.write_class_folders(folder / f"synthetic-{name}", count, seed)
        for seed, (name, count) in enumerate(TILES_PER_CLASS.items())
    )
    nuclei = synthetic.write_images_and_masks(folder / "synthetic-nuclei", 4, seed=3)
    run, tiles = client.run(RUN), training_tiles(client.api, training, skip_corrupt=False)
    settings = TrainSettings.checked(TRAINING)
    client.api.start_training(
        run.id, TrainingRequest(tiles=tiles.name, settings=settings, queue=False)
    )
    train_here(client.api, RUN)
    # Only now, since a laptop's cores would otherwise be shared with the evaluations.
    run.set_suite(
        held_out, {"tissue": classes, "nuclei": nuclei}, profile="quick", config=EVALUATION
    )
    return run
