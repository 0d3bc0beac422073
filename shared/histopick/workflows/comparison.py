"""Set runs beside reference models, and beside the averages of their own checkpoints."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from histopick._utils.files import as_paths, digest_of
from histopick._utils.text import truncated_list
from histopick.checkpoints.discovery import (
    AVERAGE_PREFIX,
    PREFIXES,
    STORED,
    default_run_name,
    find_one_checkpoint,
)
from histopick.checkpoints.files import CheckpointFile
from histopick.client import Client
from histopick.client.api import Api
from histopick.client.scan import CheckpointScan, SavedEpoch
from histopick.client.weights import resolver
from histopick.errors import InputError, NotFoundError
from histopick.render import Selection
from histopick.render.comparison import Metrics, chosen_metrics, name_and_thing
from histopick.schemas.common import Axis, Notice
from histopick.schemas.comparisons import Comparison, ComparisonRequest
from histopick.schemas.runs import REFERENCE
from histopick.schemas.selections import ColumnNames, SelectionRequest, TableOptions
from histopick.schemas.suites import Suite
from histopick.selection import comparing
from histopick.selection.references import windows
from histopick.trackers import is_an_address
from histopick.workflows.leaderboard import among_the_published
from histopick.workflows.planning import Source
from histopick.workflows.selection import connected, is_a_table, named_sources, select, tables_in
from histopick.workflows.submission import Submission, stopped_jobs, wait_and_select

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl")


Sources = Source | Iterable[Source] | Mapping[str, Source | Iterable[Source]]


def compare(
    *sources: Sources,
    metrics: Metrics = (),
    published: str | None = None,
    output: Source | None = None,
    classification: ColumnNames = (),
    segmentation: ColumnNames = (),
    other: ColumnNames = (),
    rank: ColumnNames = (),
    ignore: ColumnNames = (),
    lower: ColumnNames = (),
    axis: Axis | None = None,
    client: Client | None = None,
) -> Comparison:
    """Set runs and reference models side by side: in `runs` best first, and in `rows` every pick.

        >>> [row.pick for row in histopick.compare("luad").rows]
        ['recommended', 'final']

    `classification`, `segmentation`, `other`, `rank`, `ignore`, `lower` and `axis` are the options
    of `select`.

    Args:
        sources: Runs' names, and references: `hf:OWNER/NAME`, `random:MODEL`, `avg:` or a path.
            A reference is evaluated on the first run's benchmarks and held-out tasks.
            Or only metric tables and trackers. `NAME=SOURCE`, or a mapping, names a row. Runs
            of one name are seeds of a recipe, and share a row.
        metrics: The columns to show. `TITLE=METRIC`, or a mapping, names one. All benchmarks
            still vote.
        published: `eva` also sets them among the models of its leaderboard.
        output: A .pdf, .svg or .png file for a plot of that.
        client: By default, one for `HISTOPICK_URL` or else for this machine's home.
    """
    options = TableOptions.among(locals())
    if (published or "").lower() != "eva" and (published or output):
        raise InputError("Give --published eva, the one leaderboard that is known. -o plots it.")
    named = _named(sources, _is_a_file_of_scores)
    if not published and named and all(map(_is_a_file_of_scores, named)):
        files = named_sources([*named])
        tables = tables_in(files, options, {})
        comparison = comparing.compare(tables, {key: named[file] for key, file in files.items()})
    elif files_of_scores := truncated_list(n for n in named if _is_a_file_of_scores(n)):
        raise InputError(
            f"A table ({files_of_scores}) can be compared only with tables. To set it beside runs, "
            "make a run of it with `histopick metrics import`."
        )
    else:
        with connected(client) as client:
            comparison = _of_runs(client, sources, options, published, output)
    columns = {column.name: column for column in comparison.columns}
    titles = chosen_metrics(metrics, {name: column.title for name, column in columns.items()})
    comparison.columns = [columns[n].model_copy(update={"title": t}) for n, t in titles.items()]
    return comparison


def _of_runs(
    client: Client,
    sources: Iterable[Sources],
    options: TableOptions,
    published: str | None,
    output: Source | None,
) -> Comparison:
    problems: list[str] = []
    runs = runs_of(client, sources, problems)
    comparison = client.api.comparison(
        ComparisonRequest.checked({"run": [*runs], "name": [*runs.values()], **dict(options)})
    )
    if published:
        if any(row.seeds for row in comparison.runs):
            raise InputError("A leaderboard has a row for each run, so give each its own name.")
        shown = (r for r in comparison.rows if r.pick in ("recommended", "final", "reference"))
        picks = ((row.run, row.name, row.pick, row.epoch) for row in shown)
        comparison.published = board = among_the_published(client.api, picks)
        if output:
            from histopick.render.charts import figures, plots  # these bring the renderer

            plots.Plot(figures.leaderboard(board)).save(output)
    return comparison.model_copy(update={"problems": problems})


def runs_of(client: Client, sources: Iterable[Sources], problems: list[str]) -> dict[int, str]:
    """Return each run's id, and its name if it is given one. Reference models are evaluated."""

    def exists(source: str) -> bool:
        if not (source.startswith(PREFIXES) or Path(source).exists()):
            try:
                client.api.run(source.rpartition("@")[0] if STORED.fullmatch(source) else source)
            except InputError:
                return False
        return True

    named = _named(sources, exists)
    runs = {source: _run_id(client, source) for source in named}
    if (first := next(filter(None, runs.values()), None)) is None:
        raise InputError("Name a run too, whose suite the reference models are evaluated on.")
    return {
        run or reference_run(client, source, first, problems): named[source]
        for source, run in runs.items()
    }


def selection_of(
    sources: Sequence[str], roles: TableOptions, connect: Callable[[], Client]
) -> tuple[Selection, dict[str, str]]:
    """Select among sources as `compare` takes them, and return the names that runs are given."""
    named = _named(sources, _is_a_file_of_scores)
    if any(map(_is_a_file_of_scores, named)) or all(map(is_a_table, named)):
        files = named_sources([*named])
        return select(files, **dict(roles)), {key: named[file] for key, file in files.items()}
    with connect() as client:
        runs = runs_of(client, sources, problems := list[str]())
        names = {client.api.run_info(run).full_name: name for run, name in runs.items()}
        selection = select([*names], **dict(roles), client=client)
    selection.problems += problems
    return selection, names


def _named(sources: Iterable[Sources], exists: Callable[[str], bool]) -> dict[str, str]:
    """Return the name that each source is given, or an empty one."""
    named: dict[str, str] = {}
    for each in sources:
        for name, own in each.items() if isinstance(each, Mapping) else [("", each)]:
            for text in as_paths(own, "A run or a model"):
                typed, source = (name, text) if name else name_and_thing(text, exists)
                if named.setdefault(source, typed or "") != (typed or ""):
                    raise InputError(f"{source} is given two names. It can have only one row.")
    return named


def _is_a_file_of_scores(source: str) -> bool:
    path = Path(source)
    is_named_so = path.suffix.lower() in TABLE_SUFFIXES and ("=" not in source or path.exists())
    return is_an_address(source) or is_named_so


def _run_id(client: Client, source: str) -> int | None:
    """Return a run's id, or None for a reference model."""
    if source.startswith(PREFIXES) or STORED.fullmatch(source):
        return None
    with suppress(InputError):
        return client.api.run(source).id
    if not Path(source).exists():
        raise NotFoundError(f"{source} is neither a run nor a model. See `histopick run list`.")
    return None


def reference_run(client: Client, source: str, like: int, problems: list[str]) -> int:
    """Make a run of that one model, evaluated on another run's benchmarks and held-out tasks."""
    api, info = client.api, client.api.run_info(like)
    if info.suite is None or not info.suite.tasks():
        raise InputError(f"Run {info.name} has no benchmarks to evaluate {source} on.")
    # It keeps its own pixel statistics and pooling, and is judged at every magnification.
    config = {key: value for key, value in info.suite.config.items() if key != "encoder"}
    config |= {"pool": info.pool, "precision": info.precision, "repeats": info.repeats}
    cleared = dict.fromkeys(["tiles", "model", "key"]) | {"mpp": [], "budget": 0, "detected": {}}
    suite = info.suite.model_copy(update={**cleared, "config": config}).without_floor()
    file = find_one_checkpoint(source, resolver(api), info.suite.reading_options())
    saved = _read_reference(api, file, suite, info.suite)
    if not info.own:
        suite = suite.renamed(
            {n: f"{info.team}/{n}" for n in suite.dataset_names() if "/" not in n}
        )
    name = REFERENCE + default_run_name(source)
    # A run's own average follows that run. Any other reference may serve an earlier comparison.
    if not source.startswith(f"{AVERAGE_PREFIX}{info.name}@") and _is_taken(
        api, name, suite, saved
    ):
        name += f"-{digest_of([suite.model_dump(mode='json'), saved.update.weights])[:6]}"
    stopped = stopped_jobs(api, (run := client.run(name)).id)
    asked = api.put_suite(run.id, suite).suite
    api.put_checkpoint(run.id, 0, saved.update.model_copy(update={"replace": True, "axis": None}))
    problems += wait_and_select(api, Submission(run, stopped, asked)).problems
    return run.id


def _is_taken(api: Api, name: str, suite: Suite, saved: SavedEpoch) -> bool:
    """Tell whether a run of that name holds other weights, or the scores of another suite."""
    if (run := api.own_run(name)) is None or not run.checkpoints:
        return False
    has_these_weights = [c.weights for c in api.checkpoints(run.id)] == [saved.update.weights]
    return not (has_these_weights and suite.asks_the_same_as(api.run_info(run.id).suite))


def _read_reference(api: Api, file: CheckpointFile, own: Suite, like: Suite) -> SavedEpoch:
    """Read a reference as it stands or, failing that, with the run's `model` and `key`."""
    problems: list[str] = []
    for suite in (own, like):
        if saved := next(CheckpointScan(api, [file], suite, problems=problems).epochs(), None):
            return saved
    raise InputError(problems[0])


def add_averages(client: Client, selection: Selection, count: int) -> None:
    api, best = client.api, selection.recommended
    run = api.run(str(selection.run))
    epochs = [checkpoint.epoch for checkpoint in api.checkpoints(run.id) if checkpoint.weights]
    if not best or len(epochs) < 2:
        selection.notices.append(
            Notice("no_average", "No average was made: it takes two checkpoints, and their scores.")
        )
        return
    if len(epochs) < count:
        selection.notices.append(
            Notice(
                "smaller_average",
                f"The average is of all {len(epochs)} checkpoints, and not of {count}.",
            )
        )
    stretches = {(own[0], own[-1]): None for own in windows(epochs, best.epoch, count).values()}
    for source in (f"{AVERAGE_PREFIX}{run.name}@{first}..{last}" for first, last in stretches):
        try:
            reference_run(client, source, run.id, selection.problems)
        except InputError as error:
            selection.problems.append(f"{source}: {error}")
    selection.averages = api.select(SelectionRequest(run=run.id, store=False)).averages
