"""A selection and its charts as one file."""

import os
import shlex
from collections.abc import Sequence
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from histopick._utils.files import as_path, atomic_write
from histopick.errors import InputError
from histopick.render.charts.curves import runs_figure, series_of
from histopick.render.charts.figures import selection_figures
from histopick.render.charts.rendering import FILE_WIDTH, MEDIA_TYPES, PHONE_WIDTH, rendered
from histopick.render.pages import data_url, render
from histopick.schemas.common import Axis
from histopick.schemas.selections import ColumnNames, Selection, TableOptions
from histopick.workflows.selection import connected, is_a_table, run_named, select

if TYPE_CHECKING:
    from histopick.client import Client, Run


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
        source: A run's name, a table as `select` takes it, or a selection.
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
    if not is_a_table(source):
        with connected(client) as client:
            selection = (run := run_named(client, source)).select(smooth, **dict(options))
            pictures = _pictures(client, run, selection) if overlays else {}
            evaluations = client.api.run_info(run.id).evaluations
        return _write(selection, source, page, folder, pictures, evaluations, what_if)
    if overlays:
        raise InputError("--overlays needs a run: a table has no pictures.")
    if not isinstance(source, Selection):
        title = Path(source).name if isinstance(source, str | os.PathLike) else page.stem
        return _write(select(source, smooth, **dict(options)), title, page, folder, {}, (), what_if)
    if what_if:
        raise InputError("A selection is reported as it is. Give those options to `select`.")
    return _write(source, source.run or page.stem, page, folder, {}, (), what_if)


def _as_flags(options: TableOptions, smooth: bool) -> str:
    given = {name: [value] if isinstance(value, str) else value or [] for name, value in options}
    words = [word for name, own in given.items() for value in own for word in (f"--{name}", value)]
    return shlex.join(words + ["--smooth"] * smooth)


def _write(
    selection: Selection,
    title: str,
    output: Path,
    charts: Path | None,
    pictures: dict[str, str],
    evaluations: Sequence[object],
    what_if: str,
) -> list[Path]:
    specs = selection_figures(selection)
    if selection.runs:
        specs = {"runs": runs_figure([*series_of(selection)])[0]} | specs
    figures = {
        name: [
            data_url(rendered(spec, "svg", w), MEDIA_TYPES["svg"])
            for w in (FILE_WIDTH, PHONE_WIDTH)
        ]
        for name, spec in specs.items()
    }
    page = render(
        "report.html",
        selection=selection,
        title=title,
        what_if=what_if,
        figures=figures,
        pictures=pictures,
        evaluations=evaluations,
        version=version("histopick"),
        today=date.today(),
    )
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


def _pictures(client: "Client", run: "Run", selection: Selection) -> dict[str, str]:
    pictures, http = {}, client.api.http
    for epoch in sorted({choice.epoch for choice in selection.choices().values()}):
        checkpoint = client.api.checkpoint(run.id, epoch)
        for evaluation, result in checkpoint.results.items():
            for name in result.pictures():
                reply = http.send(
                    "GET",
                    f"/runs/{run.id}/checkpoints/{epoch}/artifacts/{quote(evaluation)}/{name}",
                )
                url = data_url(reply.content, reply.headers["content-type"])
                pictures[f"{selection.at(epoch).title()}, {evaluation}: {name}"] = url
    return pictures
