"""`histopick evaluate`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from histopick.errors import InputError
from histopick.schemas.selections import Axis
from histopick.text import counted
from histopick.wording import duration
from histopick_cli import options, suite_flags
from histopick_cli.selection_view import show
from histopick_cli.terminal import TerminalReporter, exit_with, print_result, print_table, say

if TYPE_CHECKING:
    from histopick.workflows.dry_run import Estimate


def evaluate(
    checkpoints: Annotated[
        list[str], typer.Argument(help="Files, folders of one run or of several, or hf:OWNER/NAME.")
    ],
    run: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default, made from the first path.")
    ] = None,
    tiles: Annotated[
        str | None, typer.Option(metavar="DATA", help="Unlabelled tiles for the rank metrics.")
    ] = None,
    benchmark: suite_flags.Benchmarks = None,
    held_out: suite_flags.HeldOut = None,
    branch: suite_flags.Branch = None,
    model: suite_flags.Model = None,
    key: suite_flags.Key = None,
    axis: Annotated[
        Axis | None, typer.Option(help="By default, step where epochs collide, and else epoch.")
    ] = None,
    profile: suite_flags.ProfileName = None,
    config: suite_flags.Config = None,
    rank_metrics: suite_flags.RankMetrics = None,
    mpp: Annotated[
        list[float] | None,
        typer.Option(
            help="The µm/px of the run's training tiles. "
            "With just one, benchmarks at another have no vote."
        ),
    ] = None,
    group_regex: options.GroupRegex = None,
    skip_corrupt: options.SkipCorrupt = False,
    budget: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="Give the benchmarks to N checkpoints; 0 for all."),
    ] = None,
    in_place: Annotated[
        bool | None,
        typer.Option(
            "--in-place/--copy", help="Score the files where they lie, and store no weights."
        ),
    ] = None,
    devices: options.Devices = None,
    results: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where shards write results, and they are gathered from."),
    ] = None,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Score only this share, counted from 0.")
    ] = None,
    average: Annotated[
        int | None,
        typer.Option(
            metavar="K",
            min=2,
            help="Also score the means of the last K checkpoints, and of K around the best.",
        ),
    ] = None,
    log_to: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TRACKER", help="tensorboard:DIR, mlflow:RUN_ID or wandb:ENTITY/PROJECT/RUN_ID."
        ),
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Follow the folders while a trainer writes to them.")
    ] = False,
    idle: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", min=0, help="End --watch when nothing is new for so long."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the jobs, the disk and the time, and stop.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Evaluate every checkpoint, and say which to use.

    DATA is a registered dataset or a path. Only what is new is computed, and for a run that
    exists, omitted options keep their values.
    """
    from histopick.client.tracking import mirrored
    from histopick.evaluation.drafting import SuiteOptions
    from histopick.trackers import trackers_at
    from histopick.workflows.averages import add_averages
    from histopick.workflows.dry_run import estimate, together
    from histopick.workflows.evaluation import evaluate_with
    from histopick.workflows.placement import Placement
    from histopick.workflows.preparation import divide, prepare
    from histopick.workflows.sharding import score_share
    from histopick_cli.watch import follow

    suite = SuiteOptions.among(locals() | suite_flags.parsed(benchmark, held_out, rank_metrics))
    if watch and (absent := [source for source in checkpoints if not Path(source).is_dir()]):
        raise InputError(f"--watch follows folders, and {absent[0]} is none.")
    placement = Placement.among(locals())
    if (watch and results) or (shard and dry_run):
        raise InputError("--watch takes no --results, and --dry-run no --shard.")
    if shard:
        share = score_share(checkpoints, suite, axis, placement, TerminalReporter())
        print_result(as_json, share, " ".join(share.notes))
        exit_with(share.problems)
    with options.connect() as client, placement.applied(client.api) as workers:
        runs = divide(client, checkpoints, run, suite)
        if dry_run:
            every = [
                prepare(client, own, name, suite, axis, in_place) for name, own in runs.items()
            ]
            plan = together(
                {each.name: estimate(each, workers, placement.results) for each in every}
            )
            print_result(as_json, plan, _print_estimate)
            exit_with([problem for each in every for problem in each.scan.problems])
        if not watch:
            show(
                evaluate_with(client, runs, suite, axis, placement, average, log_to or []), as_json
            )
        if len(runs) > 1:
            raise InputError("--watch follows one run. Start it once for each folder.")
        trackers = trackers_at(log_to or [], client.api.home)
        prepared = prepare(
            client, checkpoints, next(iter(runs)), suite, axis, in_place, may_be_empty=True
        )
        selection = mirrored(
            client.api, prepared.name, trackers, lambda: follow(client, prepared, checkpoints, idle)
        )
        if average and not selection.provisional:
            add_averages(client, selection, average)
        show(selection, as_json)


def _print_estimate(plan: "Estimate") -> None:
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
