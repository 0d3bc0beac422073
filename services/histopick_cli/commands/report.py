"""`histopick report`"""

from pathlib import Path
from typing import Annotated

import typer

import histopick
from histopick.schemas.selections import TableOptions
from histopick_cli import options
from histopick_cli.terminal import print_result


def report(
    source: Annotated[str, typer.Argument(metavar="RUN|FILE", help="A run, or a metric table.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.html", help="The file to write.")
    ],
    charts: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also save each chart as PNG and SVG.")
    ] = None,
    overlays: Annotated[
        bool,
        typer.Option(
            "--overlays",
            help="Also show pictures of tiles and slides, with what the picks predicted.",
        ),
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
    """Write the recommendation and its charts as one HTML file, which works offline."""
    roles = dict(TableOptions.among(locals()))
    files = histopick.report(
        source, output, charts=charts, overlays=overlays, smooth=smooth, **roles
    )
    print_result(as_json, files, "\n".join(f"Wrote {file}." for file in files))
