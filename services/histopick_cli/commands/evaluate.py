"""`histopick evaluate`"""

from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from histopick.errors import InputError
from histopick.schemas.suites import Suite
from histopick_cli import options, suite_flags
from histopick_cli.conclusion import conclude
from histopick_cli.terminal import exit_with, print_result

if TYPE_CHECKING:
    from histopick.client import Client
    from histopick.client.suites import SuiteDraft
    from histopick.client.sweep import Sweep


def evaluate(
    checkpoints: Annotated[list[str], typer.Argument(help="Files, folders or hf:OWNER/NAME.")],
    run: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default, made from the first path.")
    ] = None,
    tiles: Annotated[
        str | None, typer.Option(metavar="DATA", help="Unlabelled tiles for the rank metrics.")
    ] = None,
    benchmark: suite_flags.Benchmarks = None,
    held_out: suite_flags.HeldOut = None,
    branch: suite_flags.Branch = None,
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
    from histopick.client.suites import draft_suite
    from histopick.client.sweep import Sweep, default_run_name
    from histopick.encoders.discovery import find_checkpoints
    from histopick_cli.dry_run import estimate, print_estimate

    benchmarks = suite_flags.named_data(benchmark)
    suite_options = {
        "profile": profile,
        "branch": branch,
        "mpp": mpp or None,
        "budget": budget,
        "config": suite_flags.evaluation_config(config),
        "rank_metrics": suite_flags.rank_metric_names(rank_metrics),
    }
    if watch and (absent := [source for source in checkpoints if not Path(source).is_dir()]):
        raise InputError(f"--watch follows folders, and {absent[0]} is none.")
    files = [] if watch and not dry_run else find_checkpoints(checkpoints)
    name = default_run_name(checkpoints[0]) if run is None else run

    with options.connect() as client:
        api = client.api
        found = api.own_run(name)
        existing = api.run_info(found.id) if found else None
        current = existing.suite if existing else None
        draft = draft_suite(
            api,
            current,
            tiles=tiles,
            benchmarks=benchmarks,
            held_out=suite_flags.named_data(held_out),
            options=suite_options,
            group_regex=group_regex,
            skip_corrupt=skip_corrupt,
        )
        _require_a_benchmark(draft, lenient=len(files) == 1 or existing is not None)
        for description in draft.descriptions():
            api.reporter.note(description)
        sweep = Sweep(api, files)
        if dry_run:
            plan = estimate(draft, sweep, existing)
            print_result(as_json, plan, print_estimate)
            exit_with(sweep.problems)
        for dropped in sorted({*current.tasks()} - {*draft.suite.tasks()}) if current else ():
            api.reporter.note(f"{dropped} leaves the suite. Its scores return if you add it again.")
        if watch:
            _watch(client, name, draft, checkpoints, idle, as_json)
        if (suite := draft.register()) == current and found:  # then pruned epochs lack no score
            sweep.pruned = {c.weights for c in api.checkpoints(found.id) if c.pruned}
        _evaluate(client, name, suite, sweep, as_json)


def _watch(
    client: "Client",
    name: str,
    draft: "SuiteDraft",
    folders: list[str],
    idle: float | None,
    as_json: bool,
) -> NoReturn:
    from histopick_cli.watch import watch

    if draft.suite.budget:
        raise InputError(
            "A budget would be spent on the first epochs. With --watch, use --budget 0."
        )
    suite, run = draft.register(), client.run(name)
    client.api.put_suite(run.id, suite)
    watch(client, run, folders, idle, as_json)


def _evaluate(client: "Client", name: str, suite: Suite, sweep: "Sweep", as_json: bool) -> None:
    epochs = sweep.epochs()
    if not (first := list(islice(epochs, 1))) and not sweep.pruned:
        exit_with(sweep.problems, status=2)
    api, run = client.api, client.run(name)
    api.put_suite(run.id, suite)
    if not sweep.record(run.id, chain(first, epochs)) and not sweep.pruned:
        exit_with(sweep.problems, status=2)

    conclude(client, run, sweep.problems, as_json)


def _require_a_benchmark(draft: "SuiteDraft", *, lenient: bool) -> None:
    """One model needs no choosing, and an existing run may have reported scores."""
    from histopick.evaluation.planning import has_a_voting_benchmark

    suite = draft.suite
    if not suite.benchmarks and not (lenient and (suite.tiles or suite.held_out)):
        lack = "no benchmark (give --benchmark NAME=DATA)"
    elif suite.mpp and not lenient and not has_a_voting_benchmark(suite, draft.manifests()):
        lack = f"no benchmark at {suite.mpp[0]:g} µm/px (add one, or leave out --mpp)"
    else:
        if suite.tiles is None and not lenient:
            draft.api.reporter.note("The paper's picks need rank metrics too: give --tiles DATA.")
        return
    raise InputError(f"Nothing could be picked: there is {lack}.")
