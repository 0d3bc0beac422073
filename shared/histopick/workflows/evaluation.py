"""Evaluate the checkpoints of a run or of a folder of runs, and wait for the selection."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from histopick.client import Client
from histopick.client.tracking import NOT_LOGGED, mirrored
from histopick.errors import InputError
from histopick.evaluation.config import Config
from histopick.evaluation.drafting import Data, SuiteOptions
from histopick.files import as_path, as_paths
from histopick.reporting import Reporter
from histopick.schemas.selections import Axis, SelectionRequest
from histopick.trackers import trackers_at
from histopick.views import Selection
from histopick.workflows.averages import add_averages
from histopick.workflows.placement import Placement
from histopick.workflows.preparation import Source, divide, prepare
from histopick.workflows.selection import connected
from histopick.workflows.sharding import score_share
from histopick.workflows.sweep import sweep


def evaluate(
    checkpoints: Source | Iterable[Source],
    run: str | None = None,
    tiles: Data | None = None,
    benchmarks: Mapping[str, Data] | None = None,
    *,
    held_out: Mapping[str, Data] | None = None,
    init: Source | None = None,
    profile: str | None = None,
    branch: str | None = None,
    model: str | None = None,
    key: str | None = None,
    axis: Axis | None = None,
    rank_metrics: Iterable[str] | None = None,
    mpp: float | Iterable[float] | None = None,
    budget: int | None = None,
    config: Config | None = None,
    group_regex: str | None = None,
    no_groups: bool = False,
    skip_corrupt: bool = False,
    in_place: bool | None = None,
    devices: str | int | Sequence[str | int] | None = None,
    results: Source | None = None,
    shard: str | tuple[int, int] | None = None,
    average: int | None = None,
    log_to: str | Iterable[str] | None = None,
    client: Client | None = None,
) -> Selection:
    """Evaluate every checkpoint, and say which to use. Only what is new is computed.

        >>> selection = histopick.evaluate("checkpoints", run="luad", benchmarks={"crc": "tiles"})
        >>> selection.table["epoch"]
        [1, 5, 9]

    Data is a path or a registered dataset. In a run that exists, omitted options stay as they are.

    Args:
        checkpoints: Files, folders or `hf:OWNER/NAME`. Of a folder of runs, it finds the best.
        run: The run's name. By default it is made from the first path. Of several, their prefix.
        tiles: Unlabelled tiles for the rank metrics.
        benchmarks: Labelled data, by `NAME` or `NAME:METHOD`.
        held_out: The same for tasks with no vote.
        init: The checkpoint that training began from. It is a candidate too, at epoch or step 0.
        profile: `paper`, or `quick` for smaller samples.
        branch: `student` or `teacher`.
        model: `timm:NAME`, `hf:OWNER/NAME` or `py:MODULE:FUNCTION`, if the files name none.
        key: Where the encoder lies in a file, such as `target_encoder`.
        axis: `epoch` or `step`. By default it is the step where epochs collide.
        rank_metrics: By default RankMe, LiDAR and α-ReQ.
        mpp: The µm/px of the run's training tiles.
        budget: Give the benchmarks to so many checkpoints; 0 for all.
        config: Settings, as a mapping or a TOML file.
        group_regex: Finds the patient or slide in a tile's name, so that splits keep them whole.
        no_groups: Take the tiles as independent, whatever slides their names seem to give.
        skip_corrupt: Go on without unreadable images.
        in_place: Score the files where they lie, and store no copy of their weights.
        devices: A worker for each of `all`, `0,1` or `cpu,cpu`. By default, the first GPU.
        results: A folder that shards write their results to, and that those are gathered from.
        shard: `I/N`, counted from 0: score only that share, into `results`, and pick nothing.
        average: Also score the mean of the last so many checkpoints, and of those around the
            recommended one.
        log_to: `tensorboard:DIR`, `mlflow:RUN_ID` or `wandb:ENTITY/PROJECT/RUN_ID`.
        client: By default, one for `HISTOPICK_URL` or else for this machine's home.

    Returns:
        The selection. A file or job that failed stops only itself, and is in its `problems`.
    """
    options, placement = SuiteOptions.among(locals()), Placement.among(locals())
    if average is not None and not (type(average) is int and average >= 2):
        raise InputError(f"An average is of 2 checkpoints or more, and not of {average!r}.")
    init = None if init is None else as_path(init, "The start")
    addresses = [] if log_to is None else as_paths(log_to, "A tracker")
    if placement.shard:  # the gathering averages and logs
        reporter = client.api.reporter if isinstance(client, Client) else Reporter()
        return score_share(checkpoints, options, axis, init, placement, reporter)
    with connected(client) as client, placement.applied(client.api):
        runs = divide(client, checkpoints, run, options)
        return evaluate_with(client, runs, options, axis, init, placement, average, addresses)


def evaluate_with(
    client: Client,
    runs: dict[str, list[str]],
    options: SuiteOptions,
    axis: Axis | None,
    init: str | None,
    placement: Placement,
    average: int | None,
    addresses: list[str],
) -> Selection:
    made, problems = [], []
    for name, sources in runs.items():
        trackers = trackers_at(addresses, client.api.home, name if len(runs) > 1 else None)
        prepared = prepare(client, sources, name, options, axis, placement.in_place, init)
        try:
            made.append(
                mirrored(client.api, name, trackers, partial(sweep, client, prepared, placement))
            )
        except InputError as error:
            if len(runs) == 1:
                raise
            problems.append(f"Run {name}: {error}")
    if not made:
        raise InputError(problems[0])
    selection = made[0] if len(made) == 1 else _best_of(client, made)
    selection.problems += problems
    if average:
        add_averages(client, selection, average)
    return selection


def _best_of(client: Client, made: list[Selection]) -> Selection:
    first, *others = (client.api.run(str(own.run)).id for own in made)
    best = Selection.of(
        client.api.select(SelectionRequest(run=first, others=others, allow_empty=True))
    )
    best.problems = [f"Run {own.run}: {problem}" for own in made for problem in own.problems]
    unlogged = (w for own in made for w in own.warnings if w.startswith(NOT_LOGGED))
    best.warnings += unlogged
    return best
