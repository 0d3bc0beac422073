"""`histopick train`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from histopick.errors import HistopickError
from histopick.evaluation.config import command_table
from histopick.schemas.training import ModelName, TrainingInfo, TrainingRequest, TrainSettings
from histopick_cli import options, suite_flags
from histopick_cli.selection_view import show
from histopick_cli.terminal import print_result

if TYPE_CHECKING:
    from histopick.client import Client
    from histopick.encoders.weights import EncoderWeights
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
    config: suite_flags.Config = None,
    benchmark: suite_flags.Benchmarks = None,
    held_out: suite_flags.HeldOut = None,
    rank_tiles: Annotated[
        str | None,
        typer.Option(
            metavar="DATA",
            help="Tiles for the rank metrics. By default, those of the slides that `tile` held "
            "out.",
        ),
    ] = None,
    branch: suite_flags.Branch = None,
    profile: suite_flags.ProfileName = None,
    rank_metrics: suite_flags.RankMetrics = None,
    group_regex: options.GroupRegex = None,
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
) -> None:
    """Pre-train an encoder with DINO, evaluate each saved epoch, and say which to use.

    For several GPUs: torchrun --nproc-per-node N --no-python -- histopick train ...
    """
    from histopick.evaluation.drafting import SuiteOptions
    from histopick.workflows.sweep import settle

    suite = SuiteOptions.among(
        locals() | suite_flags.parsed(benchmark, held_out, rank_metrics) | {"tiles": rank_tiles}
    )
    with options.connect() as client:
        problems = []
        settings, start = _settings(client, config, model, init, suite)
        if queue:
            info = _register(client, run, tiles, settings, start, suite, queue=True)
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
                    _register(client, run, tiles, settings, start, suite, queue=False)
                try:
                    train_here(client.api, run)
                except HistopickError as error:
                    if not client.api.run(run).checkpoints or not is_first:
                        raise
                    problems.append(str(error))  # the epochs before it may still serve
            if not is_first:
                return
        show(settle(client, client.run(run), problems), as_json)


def _settings(
    client: "Client",
    config: Path | None,
    model: ModelName | None,
    init: str | None,
    suite: "SuiteOptions",
) -> tuple[TrainSettings, "EncoderWeights | None"]:
    """With the weights to start from, if any are named."""
    flags = {name: value for name, value in (("model", model), ("init", init)) if value is not None}
    table, source = command_table(config, "train") | flags, config and f"{config}, [train]"
    if "init" not in table:
        return TrainSettings.checked(table, source), None

    from histopick.workflows.continuing import continuing

    return continuing(client, table, source, suite)


def _register(
    client: "Client",
    name: str,
    tiles: str,
    settings: TrainSettings,
    start: "EncoderWeights | None",
    suite: "SuiteOptions",
    *,
    queue: bool,
) -> TrainingInfo:
    from histopick.client.datasets import training_tiles
    from histopick.client.suites import draft_suite

    api, found = client.api, client.api.own_run(name)
    current = api.run_info(found.id).suite if found else None
    draft = draft_suite(api, current, suite)  # refuses bad benchmarks before the long packing
    for description in draft.descriptions():
        api.reporter.note(description)
    dataset = training_tiles(api, tiles, suite.skip_corrupt)
    draft.suite.tiles = draft.suite.tiles or dataset.full_name
    draft.suite.mpp = [dataset.manifest.mpp] if dataset.manifest.mpp else draft.suite.mpp
    registered, run = draft.register(), client.run(name)
    request = TrainingRequest(tiles=dataset.full_name, settings=settings, queue=queue)
    if start:
        from histopick_cli.direct_training import begin_with

        # A worker must find the first weights, so the job is queued only after them.
        if not (found and api.checkpoints(run.id)):
            unqueued = request.model_copy(update={"queue": False})
            begin_with(api, run.id, api.start_training(run.id, unqueued), start)
    info = api.start_training(run.id, request)
    api.put_suite(run.id, registered)
    return info
