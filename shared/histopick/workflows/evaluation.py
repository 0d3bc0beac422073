"""Evaluate a run's checkpoints, and wait for its selection."""

from collections.abc import Iterable, Mapping, Sequence

from histopick.client import Client
from histopick.evaluation.config import Config
from histopick.evaluation.drafting import Data, SuiteOptions
from histopick.reporting import Reporter
from histopick.schemas.selections import Axis
from histopick.views import Selection
from histopick.workflows.placement import Placement
from histopick.workflows.preparation import Source, prepare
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
    skip_corrupt: bool = False,
    in_place: bool | None = None,
    devices: str | int | Sequence[str | int] | None = None,
    results: Source | None = None,
    shard: str | tuple[int, int] | None = None,
    client: Client | None = None,
) -> Selection:
    """Evaluate every checkpoint, and say which to use. Only what is new is computed.

        >>> selection = histopick.evaluate("checkpoints", run="luad", benchmarks={"crc": "tiles"})
        >>> selection.table["epoch"]
        [1, 5, 9]

    Data is a path or a registered dataset. In a run that exists, omitted options stay as they are.

    Args:
        checkpoints: Files, folders or `hf:OWNER/NAME`.
        run: The run's name. By default it is made from the first path.
        tiles: Unlabelled tiles for the rank metrics.
        benchmarks: Labelled data, by `NAME` or `NAME:METHOD`.
        held_out: The same for tasks with no vote.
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
        skip_corrupt: Go on without unreadable images.
        in_place: Score the files where they lie, and store no copy of their weights.
        devices: A worker for each of `all`, `0,1` or `cpu,cpu`. By default, the first GPU.
        results: A folder that shards write their results to, and that those are gathered from.
        shard: `I/N`, counted from 0: score only that share, into `results`, and pick nothing.
        client: By default, one for `HISTOPICK_URL` or else for this machine's home.

    Returns:
        The selection. A file or job that failed stops only itself, and is in its `problems`.
    """
    options, placement = SuiteOptions.among(locals()), Placement.among(locals())
    if placement.shard:
        reporter = client.api.reporter if isinstance(client, Client) else Reporter()
        return score_share(checkpoints, options, axis, placement, reporter)
    with connected(client) as client, placement.applied(client.api):
        prepared = prepare(client, checkpoints, run, options, axis, placement.in_place)
        return sweep(client, prepared, placement)
