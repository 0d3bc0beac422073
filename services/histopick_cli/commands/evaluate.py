"""`histopick evaluate`"""

from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal

import histopick
from histopick._utils.reporting import reporting_to
from histopick._utils.text import counted, duration
from histopick.schemas.common import Axis
from histopick_cli import options
from histopick_cli.selection_view import print_selection
from histopick_cli.terminal import TerminalReporter, exit_with, print_result, print_table, say

if TYPE_CHECKING:
    from histopick.workflows.dry_run import DryRun


def evaluate(
    checkpoints: Annotated[
        list[str],
        typer.Argument(
            help="Checkpoint files, a run's folder, a folder of runs, or hf:OWNER/NAME."
        ),
    ],
    run: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The name to keep the scores under. By default it is made from the first path.",
        ),
    ] = None,
    tiles: Annotated[
        str | None,
        typer.Option(
            metavar="DATA",
            help="Unlabelled tiles for the rank metrics, which the paper's picks need.",
        ),
    ] = None,
    benchmark: options.Benchmarks = None,
    held_out: options.HeldOut = None,
    init: Annotated[
        str | None,
        typer.Option(
            metavar="CHECKPOINT",
            help="The weights that training began from. They are a candidate too, at epoch or "
            "step 0.",
        ),
    ] = None,
    branch: options.Branch = None,
    model: options.Model = None,
    key: options.Key = None,
    axis: Annotated[
        Axis | None,
        typer.Option(
            help="Number the checkpoints by epoch or by step. By default it is by step only if "
            "two share an epoch."
        ),
    ] = None,
    profile: options.ProfileName = None,
    config: options.Config = None,
    rank_metrics: options.RankMetrics = None,
    mpp: Annotated[
        list[float] | None,
        typer.Option(
            help="The micrometres per pixel of the tiles that the encoder was trained on. If "
            "you give one value, benchmarks at other magnifications do not affect the "
            "choice."
        ),
    ] = None,
    suite: Annotated[
        str | None,
        typer.Option(
            metavar="paper|eva|FILE.toml",
            help="Benchmarks by name. --benchmark and --held-out add to it.",
        ),
    ] = None,
    only: Annotated[
        str | None, typer.Option(metavar="NAME,...", help="Take only these of the suite.")
    ] = None,
    data: options.DataFolder = None,
    column: options.Column = None,
    group_regex: options.GroupRegex = None,
    no_groups: options.NoGroups = False,
    skip_corrupt: options.SkipCorrupt = False,
    budget: Annotated[
        str | None,
        typer.Option(
            metavar="auto|N",
            help="Save time. auto measures until the answer is settled, N gives the benchmarks to "
            "so many checkpoints, and 0 lifts the limit.",
        ),
    ] = None,
    in_place: Annotated[
        bool | None,
        typer.Option(
            "--in-place/--copy",
            help="Score your files where they are, or keep a copy of their weights. A new "
            "run copies them.",
        ),
    ] = None,
    devices: options.Devices = None,
    results: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="A shared folder: jobs with --shard write their results there, and the same "
            "command without --shard gathers them.",
        ),
    ] = None,
    shard: Annotated[
        str | None,
        typer.Option(
            metavar="I/N",
            help="Score every Nth checkpoint, starting at number I (from 0). For a cluster's job "
            "arrays.",
        ),
    ] = None,
    average: Annotated[
        int | None,
        typer.Option(
            metavar="K",
            min=2,
            help="Also score the averaged weights of the last K checkpoints, and of the K "
            "around the recommended one.",
        ),
    ] = None,
    log_to: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TRACKER",
            help="Also write the scores to tensorboard:DIR, mlflow:RUN_ID or "
            "wandb:ENTITY/PROJECT/RUN_ID.",
        ),
    ] = None,
    watch: Annotated[
        bool,
        typer.Option(
            "--watch", help="Keep running, and score new checkpoints as a trainer writes them."
        ),
    ] = False,
    idle: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", min=0, help="End --watch after this long without a new checkpoint."
        ),
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="Only list the jobs, and estimate their time and disk space."
        ),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Evaluate every checkpoint, and say which to use.

    Example: histopick evaluate runs/luad --run luad --benchmark crc=data/crc

    DATA is a path, or the name of a dataset from `histopick dataset add`. If you run the command
    again, only new checkpoints are scored, and the options that you omit keep their values.
    """
    given = locals() | options.parsed(benchmark, held_out, rank_metrics)
    given["columns"] = options.stated_columns(column) or None
    from histopick.workflows.dry_run import DryRun
    from histopick.workflows.evaluation import Interrupted

    arguments: dict[str, Any] = {
        name: given.get(name) for name in signature(histopick.evaluate).parameters
    }
    try:
        with reporting_to(TerminalReporter()):
            result = histopick.evaluate(**arguments)
    except Interrupted as interrupt:
        print_result(as_json, interrupt.selection, print_selection)
        TerminalReporter().status("Stopped. The scores are kept: run the same command to go on.")
        raise
    if isinstance(result, DryRun):
        print_result(as_json, result, _print_dry_run)
    else:
        print_result(as_json, result, " ".join(result.notes) if shard else print_selection)
    exit_with(result.problems)


def _print_dry_run(plan: "DryRun") -> None:
    if not plan.jobs:
        say("Nothing to compute.")
        return
    print_table(
        [plan.axis, "file", "evaluations", "forward passes"],
        ((j.epoch, j.file, ", ".join(j.evaluations), f"{j.forward_passes:,}") for j in plan.jobs),
    )
    workers = "one worker" if plan.workers == 1 else f"{plan.workers} workers"
    say(
        f"\n{counted(len(plan.jobs), 'job')}, about {decimal(plan.disk_bytes)} of disk, and about "
        f"{duration(plan.seconds)} with {workers} on this machine."
    )
