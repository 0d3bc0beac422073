"""A selection and its charts as one file."""

import os
import shlex
from contextlib import ExitStack, suppress
from datetime import date
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from histopick._utils.files import as_path, atomic_write
from histopick._utils.text import listed
from histopick.errors import InputError, NotFoundError
from histopick.render.charts.figures import selection_figures
from histopick.render.charts.plots import runs_figure, series_of
from histopick.render.charts.rendering import FILE_WIDTH, MEDIA_TYPES, PHONE_WIDTH, rendered
from histopick.render.methods import Data, methods
from histopick.render.pages import data_url, render
from histopick.schemas.common import Axis
from histopick.schemas.datasets import Index
from histopick.schemas.runs import RunInfo
from histopick.schemas.selections import ColumnNames, Selection, TableOptions
from histopick.workflows.selection import connected, is_a_table, named_sources, select

if TYPE_CHECKING:
    from histopick.client import Client
    from histopick.client.api import Api


def report(
    source: Any,
    output: str | os.PathLike[str],
    *,
    charts: str | os.PathLike[str] | None = None,
    overlays: bool = False,
    smooth: bool = False,
    classification: ColumnNames = (),
    segmentation: ColumnNames = (),
    other: ColumnNames = (),
    rank: ColumnNames = (),
    ignore: ColumnNames = (),
    lower: ColumnNames = (),
    axis: Axis | None = None,
    client: "Client | None" = None,
) -> list[Path]:
    """Write a selection and its charts as one HTML file, which works offline.

        >>> [file.name for file in histopick.report("luad", "luad.html")]
        ['luad.html']

    `smooth`, `classification`, `segmentation`, `other`, `rank`, `ignore`, `lower` and `axis` are
    the options of `select`.

    Args:
        source: One run or table or several, as `select` takes them, or a selection.
        output: A path that ends in `.html`.
        charts: A folder in which to save each chart too, as PNG and SVG.
        overlays: Add a run's overlays, which show tiles and slides.
        client: By default, one for `HISTOPICK_URL` or else for this machine's home.

    Returns:
        The files that were written.
    """
    options = TableOptions.among(locals())
    page = Path(as_path(output, "The output"))
    folder = None if charts is None else Path(as_path(charts, "The folder for charts"))
    if page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The output must end in .html, and is {output}.")
    what_if = _as_flags(options, smooth)
    if isinstance(source, Selection) and what_if:
        raise InputError("A selection is reported as it is. Give those options to `select`.")
    sources = [] if isinstance(source, Selection) else [*named_sources(source).values()]
    with ExitStack() as stack:
        if has_runs := not all(map(is_a_table, sources)):
            client = stack.enter_context(connected(client))
        selection = select(source, smooth, **dict(options), client=client) if sources else source
        run = None
        if client and has_runs and selection.profile:
            # A model has no rank metrics, so a real run's settings say more.
            best = min(selection.runs, key=lambda each: bool(each.model), default=selection).run
            run = client.api.run_info(client.api.run(str(best if sources[1:] else sources[0])).id)
        if overlays and not has_runs:
            raise InputError("--overlays needs a run: a table has no pictures.")
        pictures = {}
        if overlays and client and run and run.model == selection.model:
            pictures = _pictures(client.api, run, selection)
        data = _datasets(client.api, run) if client and run else {}
    values = {
        "title": _title(selection, sources, page),
        "what_if": what_if,
        "pictures": pictures,
        "evaluations": run.evaluations if run else (),
        "methods": methods(selection, run, data, version("histopick")),
    }
    return _write(selection, page, folder, values)


def _title(selection: Selection, sources: list[Any], page: Path) -> str:
    if selection.runs:
        return listed((standing.label for standing in selection.runs), 4)
    file = next((Path(s).name for s in sources if isinstance(s, str | os.PathLike)), page.stem)
    return selection.model or selection.run or file


def _datasets(api: "Api", run: RunInfo) -> Data:
    """Fetch the run's datasets. Another team may have shared only the run."""

    def read(dataset: int, digest: str) -> bytes:
        return api.http.send("GET", f"/datasets/{dataset}/blobs/{digest}").content

    data = {}
    for name in run.suite.dataset_names() if run.suite else ():
        with suppress(NotFoundError):
            found = api.dataset(name if "/" in name else f"{run.team}/{name}")
            data[found.name] = found.manifest, Index.of(found.manifest, partial(read, found.id))
    return data


def _as_flags(options: TableOptions, smooth: bool) -> str:
    given = {name: [value] if isinstance(value, str) else value or [] for name, value in options}
    words = [word for name, own in given.items() for value in own for word in (f"--{name}", value)]
    return shlex.join(words + ["--smooth"] * smooth)


def _write(
    selection: Selection, output: Path, charts: Path | None, values: dict[str, Any]
) -> list[Path]:
    specs = selection_figures(selection)
    if selection.runs:
        specs = {"runs": runs_figure([*series_of(selection, {})])[0]} | specs
    figures = {
        name: [
            data_url(rendered(spec, "svg", w), MEDIA_TYPES["svg"])
            for w in (FILE_WIDTH, PHONE_WIDTH)
        ]
        for name, spec in specs.items()
    }
    values |= {"version": version("histopick"), "today": date.today()}
    page = render("report.html", selection=selection, figures=figures, **values)
    files = {output: page.encode()}
    if charts:
        specs |= {
            f"{n}_raw": s
            for n, s in selection_figures(selection, raw=True).items()
            if n == "metrics"
        }
        files |= {
            charts / f"{n}.{form}": rendered(s, form)
            for n, s in specs.items()
            for form in MEDIA_TYPES
        }
    for path, content in files.items():
        with atomic_write(path) as file:
            file.write(content)
    return list(files)


def _pictures(api: "Api", run: RunInfo, selection: Selection) -> dict[str, str]:
    pictures, http = {}, api.http
    for epoch in sorted({choice.epoch for choice in selection.choices().values()}):
        checkpoint = api.checkpoint(run.id, epoch)
        for evaluation, result in checkpoint.results.items():
            for name in result.pictures():
                reply = http.send(
                    "GET",
                    f"/runs/{run.id}/checkpoints/{epoch}/artifacts/{quote(evaluation)}/{name}",
                )
                url = data_url(reply.content, reply.headers["content-type"])
                pictures[f"{selection.at(epoch).title()}, {evaluation}: {name}"] = url
    return pictures
