"""`histopick report`"""

from collections.abc import Sequence
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

import typer

from histopick.errors import InputError
from histopick.files import atomic_write
from histopick.schemas.runs import CheckpointInfo
from histopick.schemas.selections import Selection, TableOptions
from histopick_cli import options
from histopick_cli.commands.select import run_named, table_path
from histopick_cli.terminal import print_result

if TYPE_CHECKING:
    from histopick.client import Client, Run


def report(
    source: Annotated[str, typer.Argument(metavar="RUN|FILE", help="A run, or a metric table.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.html")],
    charts: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also save each chart as PNG and SVG.")
    ] = None,
    overlays: Annotated[
        bool,
        typer.Option("--overlays", help="Add the picks' overlays, which show tiles and slides."),
    ] = False,
    classification: options.Classification = None,
    segmentation: options.Segmentation = None,
    other: options.Other = None,
    rank: options.Rank = None,
    ignore: options.Ignore = None,
    lower: options.Lower = None,
    axis: options.RowAxis = None,
    smooth: options.Smooth = False,
    as_json: options.Json = False,
) -> None:
    """Write a selection and its charts as one HTML file, which works offline."""
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The output must end in .html, and is {output}.")
    roles, pictures = (
        dict(TableOptions.among(locals())),
        {},
    )
    if path := table_path(source):
        from histopick.selection import select

        if overlays:
            raise InputError("--overlays needs a run: a table has no pictures.")
        selection, evaluations = select(path, smooth, **roles), []
    else:
        with options.connect() as client:
            selection = (run := run_named(client, source)).select(smooth, **roles)
            pictures = _pictures(client, run, selection) if overlays else {}
            evaluations = client.api.run_info(run.id).evaluations
    files = write_report(
        selection, path.name if path else source, output, charts, pictures, evaluations
    )
    print_result(as_json, files, "\n".join(f"Wrote {file}." for file in files))


def write_report(
    selection: Selection,
    title: str,
    output: Path,
    charts: Path | None,
    pictures: dict[str, str],
    evaluations: Sequence[object] = (),
) -> list[Path]:
    from histopick.charts.figures import selection_figures
    from histopick.charts.rendering import MEDIA_TYPES, rendered
    from histopick.pages import data_url, render

    specs = selection_figures(selection)
    figures = {
        name: data_url(rendered(spec, "svg"), MEDIA_TYPES["svg"]) for name, spec in specs.items()
    }
    page = render(
        "report.html",
        selection=selection,
        title=title,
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
    from histopick.pages import data_url

    pictures, http = {}, client.api.http
    for epoch in sorted({choice.epoch for choice in selection.choices().values()}):
        checkpoint = http.fetch(
            CheckpointInfo, "GET", route := f"/runs/{run.id}/checkpoints/{epoch}"
        )
        for evaluation, result in checkpoint.results.items():
            for name in result.pictures():
                reply = http.send("GET", f"{route}/artifacts/{quote(evaluation)}/{name}")
                url = data_url(reply.content, reply.headers["content-type"])
                pictures[f"{selection.axis.capitalize()} {epoch}, {evaluation}: {name}"] = url
    return pictures
