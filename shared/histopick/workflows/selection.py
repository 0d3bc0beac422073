"""A selection from tables, trackers or runs."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from csv import DictReader
from dataclasses import replace
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

from histopick._utils.text import truncated_list
from histopick.errors import InputError, NotFoundError
from histopick.render import Explanation, Selection
from histopick.schemas.common import Axis
from histopick.schemas.selections import ColumnNames, SelectionRequest, TableOptions
from histopick.selection.selecting import make_selection, required
from histopick.selection.summary import Summary
from histopick.selection.verdict import choose
from histopick.tables.reading import read_table, read_tables
from histopick.tables.records import Records
from histopick.tables.table import ScoreTable
from histopick.trackers import address_of, is_an_address, read_history

if TYPE_CHECKING:
    from histopick.client import Client, Run


def select(
    table: Any,
    smooth: bool = False,
    *,
    classification: ColumnNames = (),
    segmentation: ColumnNames = (),
    other: ColumnNames = (),
    rank: ColumnNames = (),
    ignore: ColumnNames = (),
    lower: ColumnNames = (),
    axis: Axis | None = None,
    client: "Client | None" = None,
) -> Selection:
    """Recommend a checkpoint, of one run or of several, from the scores so far.

        >>> table = {"epoch": [10, 20, 30, 40], "crc_f1": [0.70, 0.88, 0.91, 0.62]}
        >>> histopick.select(table).recommended.epoch
        30
        >>> worse = {"epoch": [10, 20], "crc_f1": [0.60, 0.65]}
        >>> histopick.select({"lr1": table, "lr2": worse}).recommended.run
        'lr1'

    Args:
        table: A path, a mapping of columns, a DataFrame, a tracker or a run's name. A column's
            name gives its role. For several runs, a list of those, or a mapping of them by name.
        smooth: Make the paper's picks from denoised curves.
        classification: Columns that are classification scores, whatever their names.
        segmentation: The same for segmentation scores.
        other: The same for benchmarks that vote in the recommendation alone.
        rank: The same for rank metrics.
        ignore: Columns, or benchmarks, with no vote.
        lower: Columns in which lower is better.
        axis: Whether rows go by `epoch` or by `step`.
        client: For runs. By default, one for `HISTOPICK_URL` or else for this machine's home.
    """
    options, sources = TableOptions.among(locals()), named_sources(table)
    with ExitStack() as stack:
        runs = {}
        if maybe_runs := {n: source for n, source in sources.items() if not is_a_table(source)}:
            client = stack.enter_context(connected(client))
            client.flush()
            runs = {n: run for n, s in maybe_runs.items() if (run := _run_or_events(client, s))}
        if client and len(runs) == len(sources):
            first, *others = (run.id for run in runs.values())
            request = {"run": first, "others": others, "smooth": smooth, **dict(options)}
            return Selection.of(client.api.select(SelectionRequest.checked(request)))
        stored = {name: _table_of(client, run, options) for name, run in runs.items() if client}
    tables = tables_in(sources, options, stored)
    return Selection.of(
        required(choose(tables, lambda n: make_selection(tables[n], smooth=smooth)))
    )


def explain(
    table: Any,
    *,
    classification: ColumnNames = (),
    segmentation: ColumnNames = (),
    other: ColumnNames = (),
    rank: ColumnNames = (),
    ignore: ColumnNames = (),
    lower: ColumnNames = (),
    axis: Axis | None = None,
    client: "Client | None" = None,
) -> Explanation:
    """Say whether each benchmark can tell the checkpoints apart, and what changed after the best.

        >>> table = {"epoch": range(10), "crc_f1": [0.70 + n / 100 for n in range(10)]}
        >>> histopick.explain(table).benchmarks["crc_f1"].verdict
        'informative'

    `table`, `classification`, `segmentation`, `other`, `rank`, `ignore`, `lower`, `axis` and
    `client` are those of `select`, for one run.
    """
    selection = select(table, **dict(TableOptions.among(locals())), client=client)
    if selection.runs:
        runs = truncated_list(standing.run for standing in selection.runs)
        raise InputError(f"These are several runs ({runs}). Explain one at a time.")
    if selection.explanation is None:
        raise InputError("No checkpoint has a benchmark score yet, so there is nothing to explain.")
    stopped = filter(None, [Summary(selection).stopped])
    warnings = [n.text for n in selection.notices if n.level == "warning" or n.code == "no_floor"]
    return Explanation(
        **dict(selection.explanation),
        provisional=selection.provisional,
        warnings=[*stopped, *warnings],
    )


def tables_in(
    sources: dict[str, Any], options: TableOptions, known: dict[str, ScoreTable]
) -> dict[str, ScoreTable]:
    """Read the table of every run in them, by name. Those that are `known` are not read again."""
    tables = {}
    for name, source in sources.items():
        found = {"": known[name]} if name in known else read_tables(tabular(source), options)
        for part, table in found.items():
            is_alone = part and len(sources) == 1
            tables[part if is_alone else f"{name} {part}" if len(found) > 1 else name] = table
    return tables


def tabular(source: Any) -> Any:
    """Return a tracker's records, or else the source as it is."""
    return read_history(address) if (address := address_of(source)) else source


def _run_or_events(client: "Client", source: str) -> "Run | None":
    """Find a run, or return None if that name is only a folder with TensorBoard's events."""
    try:
        return run_named(client, source)
    except InputError:
        if address_of(source):
            return None
        raise


def _table_of(client: "Client", run: "Run", options: TableOptions) -> ScoreTable:
    """Fetch a run's table, to set beside a file's. Only what was reported can be like that."""
    text = client.api.http.send("GET", f"/runs/{run.id}/metrics.csv").text
    table = read_table(Records.of_rows(run.name, enumerate(DictReader(StringIO(text)))), options)
    for evaluation in client.api.run_info(run.id).evaluations:
        for name in evaluation.metric_names.values():
            if column := table.columns.get(name):
                table.columns[name] = replace(column, protocol=evaluation.protocol.measurement())
    return table


def is_a_table(source: object) -> bool:
    """Tell a table from a run. A folder often has its run's name, so only a file wins over that."""
    if not isinstance(source, str) or is_an_address(source):
        return True
    path = Path(source)
    looks_like_a_path = (
        source.count("/") > 1 or source.startswith((".", os.sep)) or source.endswith("/")
    )
    if looks_like_a_path and path.is_dir() and not address_of(source):
        raise InputError(
            f"{source} is a folder. To pick among checkpoints, use `histopick evaluate`."
        )
    return looks_like_a_path or (path.exists() and not path.is_dir())


def run_named(client: "Client", source: str) -> "Run":
    try:
        return client.run(source, create=False)
    except NotFoundError as error:
        raise NotFoundError(f"{source} is no file. {error}") from None


@contextmanager
def connected(client: "Client | None") -> Iterator["Client"]:
    """Yield the caller's client, or else one for this call."""
    from histopick.client import Client  # slow to import, and a table needs none

    if client is None:
        with Client() as own:
            yield own
    elif isinstance(client, Client):
        yield client
    else:
        raise InputError(f"The client must be a histopick.Client, not {type(client).__name__}.")


def named_sources(given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping) and given and all(map(_is_a_source, given.values())):
        return {str(name): source for name, source in given.items()}
    if not isinstance(given, list | tuple):
        return {"": given}
    if not given or not all(isinstance(source, str | os.PathLike) for source in given):
        raise InputError(
            "A list must hold paths or runs' names. Give several tables as a mapping, by name."
        )
    texts = [*dict.fromkeys(map(os.fspath, given))]
    paths = {text: Path(text).absolute() for text in texts if Path(text).exists()}
    names = dict(zip(paths, _short_names([*paths.values()]), strict=True))
    if len({*(every := [names.get(text, text) for text in texts])}) < len(texts):
        every = texts
    return dict(zip(every, texts, strict=True))


def _is_a_source(value: object) -> bool:
    """Tell a source from a column, which may map to single values, as in pandas's `to_dict`."""
    if isinstance(value, Mapping):
        return all(
            hasattr(column, "__len__") and not isinstance(column, str) for column in value.values()
        )
    return isinstance(value, str | os.PathLike) or hasattr(value, "columns")


def _short_names(paths: list[Path]) -> list[str]:
    """Name the paths without the folders and the file name that all of them share."""
    parts = [[*path.parent.parts, path.name if path.is_dir() else path.stem] for path in paths]
    for end in (0, -1):
        while parts and all(len(own) > 1 and own[end] == parts[0][end] for own in parts):
            for own in parts:
                own.pop(end)
    return ["/".join(own) for own in parts]
