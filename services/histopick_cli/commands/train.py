"""`histopick train`"""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from histopick.errors import HistopickError, InputError
from histopick.evaluation.methods import command_table
from histopick.schemas.training import ModelName, TrainingInfo, TrainingRequest, TrainSettings
from histopick_cli import options
from histopick_cli.selection_view import print_selection
from histopick_cli.terminal import exit_with, print_result

if TYPE_CHECKING:
    from histopick.client import Client
    from histopick.evaluation.drafting import SuiteOptions


def train(
    run: Annotated[
        str, typer.Option(metavar="NAME", help="The run's name. If it has begun, training resumes.")
    ],
    tiles: Annotated[
        str,
        typer.Option(
            metavar="DATA",
            help="The tiles to train on: a dataset from `histopick tile`, a folder, or tar shards.",
        ),
    ],
    model: Annotated[
        ModelName | None,
        typer.Option(
            help="The architecture. By default, vit_small. With --init it is that checkpoint's."
        ),
    ] = None,
    config: options.Config = None,
    benchmark: options.Benchmarks = None,
    held_out: options.HeldOut = None,
    rank_tiles: Annotated[
        str | None,
        typer.Option(
            metavar="DATA",
            help="Tiles for the rank metrics. By default, those of the slides that `tile` held "
            "out.",
        ),
    ] = None,
    branch: options.Branch = None,
    profile: options.ProfileName = None,
    rank_metrics: options.RankMetrics = None,
    group_regex: options.GroupRegex = None,
    no_groups: options.NoGroups = False,
    skip_corrupt: options.SkipCorrupt = False,
    queue: Annotated[
        bool,
        typer.Option(
            "--queue", help="Queue the training for a worker, and do not train in this process."
        ),
    ] = False,
    as_json: options.Json = False,
    init: Annotated[
        str | None,
        typer.Option(
            metavar="CHECKPOINT",
            help="Start from this ViT's weights, such as hf:facebook/dinov2-small. They "
            "become epoch 0.",
        ),
    ] = None,
    key: Annotated[
        str | None,
        typer.Option("--key", metavar="KEY", help="The key under which --init holds the encoder."),
    ] = None,
) -> None:
    """Pre-train an encoder with DINO, evaluate each saved epoch, and say which to use.

    For several GPUs: torchrun --nproc-per-node N --no-python -- histopick train ...
    """
    from histopick.evaluation.drafting import SuiteOptions
    from histopick.workflows.submission import Submission, stopped_jobs, wait_and_select

    flags = {"model": model, "init": init}
    table = command_table(config, "train") | {k: v for k, v in flags.items() if v is not None}
    if key and "init" not in table:
        raise InputError("--key says where the encoder lies in --init. Give that too.")
    # Here `tiles`, `model` and `key` are about the training, and not about what is scored.
    scored = {"tiles": rank_tiles, "model": None, "key": None}
    suite = SuiteOptions.among(
        locals() | options.parsed(benchmark, held_out, rank_metrics) | scored
    )
    with options.connect() as client:
        problems, source = [], config and f"{config}, [train]"
        known = client.api.own_run(run)
        stopped = stopped_jobs(client.api, known.id) if known else []
        register = partial(_register, client, run, tiles, table, source, key, suite, queue=queue)
        if queue:
            info = register()
            if not client.api.http.embedded:  # otherwise its worker ends with this process
                text = f"Job {info.job} trains {run}. See `histopick job list` and `select {run}`."
                print_result(as_json, info, f"{run} is trained." if info.finished else text)
                return
            if info.job:
                with client.api.reporter.task("Training", 1) as progress:
                    job = client.api.wait_for(client.api.job(info.job), progress.update)
                problems += [job.error] if job.error else []
        else:
            from histopick_cli.direct_training import process_group, train_here

            with process_group() as is_first:
                if is_first:
                    register()
                try:
                    train_here(client.api, run)
                except HistopickError as error:
                    if not client.api.run(run).checkpoints or not is_first:
                        raise
                    problems.append(str(error))  # the epochs before it may still serve
            if not is_first:
                return
        submission = Submission(client.run(run), stopped, problems=problems)
        selection = wait_and_select(client.api, submission)
    print_result(as_json, selection, print_selection)
    exit_with(selection.problems)


def _register(
    client: "Client",
    name: str,
    tiles: str,
    table: dict[str, Any],
    source: object,
    key: str | None,
    suite: "SuiteOptions",
    *,
    queue: bool,
) -> TrainingInfo:
    from histopick.client.datasets import training_tiles
    from histopick.client.suites import draft_suite
    from histopick.workflows.continuing import continuing
    from histopick_cli.direct_training import begin_with

    api, found = client.api, client.api.own_run(name)
    current = api.run_info(found.id).suite if found else None
    draft = draft_suite(api, current, suite)  # refuses bad benchmarks before the long packing
    start = continuing(api, table, source, draft.suite, key) if "init" in table else None
    settings = start.settings if start else TrainSettings.checked(table, source)
    for description in draft.descriptions():
        api.reporter.note(description)
    dataset = training_tiles(api, tiles, suite.skip_corrupt)
    draft.suite.tiles = draft.suite.tiles or dataset.full_name
    draft.suite.mpp = [dataset.manifest.mpp] if dataset.manifest.mpp else draft.suite.mpp
    registered, run = draft.register(), client.run(name)
    request = TrainingRequest(tiles=dataset.full_name, settings=settings, queue=queue)
    if start and not api.checkpoints(run.id):
        # A worker must find the first weights, so the job is queued only after them.
        unqueued = request.model_copy(update={"queue": False})
        begin_with(api, run.id, api.start_training(run.id, unqueued), start)
    info = api.start_training(run.id, request)
    api.put_suite(run.id, registered)
    return info
