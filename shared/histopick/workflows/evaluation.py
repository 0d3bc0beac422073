"""Evaluate the checkpoints of a run or of a folder of runs, and wait for the selection."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack

from histopick._utils.files import as_path, as_paths
from histopick.client import Client
from histopick.client.api import Api
from histopick.client.tracking import mirrored
from histopick.errors import InputError
from histopick.evaluation.drafting import Data, SuiteOptions
from histopick.evaluation.methods import Config
from histopick.render import Selection
from histopick.schemas.common import Axis, Notice
from histopick.schemas.selections import SelectionRequest
from histopick.schemas.suites import Budget
from histopick.trackers import trackers_at
from histopick.workflows.comparison import add_averages
from histopick.workflows.dry_run import DryRun, estimate_cost
from histopick.workflows.execution import ExecutionOptions
from histopick.workflows.leaderboard import standing
from histopick.workflows.planning import RunPlan, Source, group_into_runs, plan_run
from histopick.workflows.selection import connected
from histopick.workflows.sharding import score_share, shard_client
from histopick.workflows.submission import Submission, drop_hopeless, submit, wait_and_select
from histopick.workflows.watching import require_one_run_of_folders, submit_as_written

Finish = Callable[[Selection], list[str]]  # ends a run's logging, and returns its warnings


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the answer so far."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection


def evaluate(
    checkpoints: Source | Iterable[Source],
    run: str | None = None,
    tiles: Data | None = None,
    benchmarks: Mapping[str, Data] | None = None,
    *,
    held_out: Mapping[str, Data] | None = None,
    suite: Data | None = None,
    only: str | Iterable[str] | None = None,
    data: Data | None = None,
    init: Source | None = None,
    profile: str | None = None,
    branch: str | None = None,
    model: str | None = None,
    key: str | None = None,
    axis: Axis | None = None,
    rank_metrics: Iterable[str] | None = None,
    mpp: float | Iterable[float] | None = None,
    budget: Budget | None = None,
    config: Config | None = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    group_regex: str | None = None,
    no_groups: bool = False,
    skip_corrupt: bool = False,
    in_place: bool | None = None,
    devices: str | int | Sequence[str | int] | None = None,
    results: Source | None = None,
    shard: str | tuple[int, int] | None = None,
    average: int | None = None,
    log_to: str | Iterable[str] | None = None,
    watch: bool = False,
    idle: float | None = None,
    dry_run: bool = False,
    client: Client | None = None,
) -> Selection | DryRun:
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
        held_out: The same for tasks with no vote. `NAME:from:BENCHMARK` tests that benchmark's
            own heads on another cohort.
        suite: `paper`, `eva` or a TOML file of benchmarks, which `benchmarks` add to.
        only: Those of the suite's benchmarks to take.
        data: The folder of the suite's public datasets. By default it is `HISTOPICK_DATA`.
        init: The checkpoint that training began from. It is a candidate too, at epoch or step 0.
        profile: `paper`, or `quick` for smaller samples.
        branch: `student` or `teacher`.
        model: `timm:NAME`, `hf:OWNER/NAME` or `py:MODULE:FUNCTION`, if the files name none.
        key: Where the encoder lies in a file, such as `target_encoder`.
        axis: `epoch` or `step`. By default it is the step where epochs collide.
        rank_metrics: By default RankMe, LiDAR and α-ReQ.
        mpp: The µm/px of the run's training tiles.
        budget: Give the benchmarks to so many checkpoints: 0 for all, or `auto` for as many as
            settle the answer.
        config: Settings, as a mapping or a TOML file.
        columns: The columns of a dataset's table by role, such as `{"label": "subtype"}`.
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
        watch: Keep running, and score new checkpoints as a trainer writes them.
        idle: End `watch` after so many seconds without a new checkpoint.
        dry_run: Compute nothing. Return the `jobs`, and estimates in `seconds` and `disk_bytes`.
        client: By default, one for `HISTOPICK_URL` or else for this machine's home.

    Returns:
        The selection. A file or job that failed stops only itself, and is in its `problems`.
    """
    options, execution = (
        SuiteOptions.among(locals()).with_its_suite(),
        ExecutionOptions.among(locals()),
    )
    sources = as_paths(checkpoints, "A checkpoint")
    run = None if run is None else as_path(run, "The run")
    if execution.shard and options.budget:
        raise InputError("A budget chooses as scores come in, so shards cannot share one.")
    connection = shard_client(client) if execution.shard else connected(client)
    with connection as client, execution.applied(client.api) as workers:
        runs = group_into_runs(
            client.api, sources, run, options.reading_options(None), execution.init
        )
        if watch:
            require_one_run_of_folders(runs)
        plans = (
            plan_run(client.api, name, own, options, execution, runs) for name, own in runs.items()
        )
        if dry_run:
            return estimate_cost(plans, workers, execution.results)
        if execution.shard:  # the command that gathers the shards averages and logs
            return score_share(client, plans, execution)
        try:
            selection = _evaluate_runs(client, [*runs], plans, execution)
        except KeyboardInterrupt:
            if so_far := _so_far(client.api, runs):
                raise Interrupted(so_far) from None
            raise
        if average and not (watch and selection.provisional):
            add_averages(client, selection, average)
        selection.notices += standing(client.api, selection)
        return selection


def _evaluate_runs(
    client: Client, names: list[str], plans: Iterable[RunPlan], execution: ExecutionOptions
) -> Selection:
    """Submit each run and wait for it. Of several runs, one that fails stops only itself."""
    api, several = client.api, len(names) > 1
    # A mistyped tracker is refused before any data is listed.
    trackers = {n: trackers_at(execution.log_to, api.home, n, among_others=several) for n in names}
    submit_run = submit_as_written if execution.watch else submit
    selections, problems, notices = [], [], list[Notice]()
    scouted: list[tuple[Submission, Finish]] = []

    def conclude(submission: Submission, finish_logging: Finish) -> None:
        selections.append(wait_and_select(api, submission))
        notices.extend(Notice("not_logged", text) for text in finish_logging(selections[-1]))

    with ExitStack() as mirrors:
        for plan in plans:
            finish = mirrors.enter_context(mirrored(api, plan.name, trackers[plan.name]))
            plan.scan.is_scouted = several and plan.draft.suite.budget == "auto"
            try:
                if plan.scan.is_scouted:
                    scouted.append((submit(client, plan, execution), finish))
                    api.reconcile(scouted[-1][0].run.id)
                else:
                    conclude(submit_run(client, plan, execution), finish)
            except InputError as error:
                if not several:
                    raise
                problems.append(f"Run {plan.name}: {error}")
        notices += drop_hopeless(api, [submission for submission, _ in scouted])
        for each in scouted:
            conclude(*each)
    if not selections:
        raise InputError(problems[0])
    selection = selections[0] if len(selections) == 1 else _best_of(api, selections)
    selection.problems += problems
    selection.notices += notices
    return selection


def _so_far(api: Api, names: Iterable[str]) -> Selection | None:
    """Select among the runs that have a recommendation yet, or else give the first as it is."""
    runs = [run.id for run in map(api.own_run, names) if run]
    requests = (SelectionRequest(run=run, allow_empty=True, store=False) for run in runs)
    every = [Selection.of(api.select(request)) for request in requests]
    ready = [selection for selection in every if selection.recommended]
    return _best_of(api, ready) if len(ready) > 1 else next(iter(ready or every), None)


def _best_of(api: Api, selections: list[Selection]) -> Selection:
    first, *others = (api.run(str(own.run)).id for own in selections)
    best = Selection.of(api.select(SelectionRequest(run=first, others=others, allow_empty=True)))
    best.problems = [f"Run {own.run}: {problem}" for own in selections for problem in own.problems]
    return best
