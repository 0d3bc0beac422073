"""The commands that answer from the scores so far: `select`, `explain`, `plot` and their kin."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import histopick
from histopick.schemas.selections import TableOptions
from histopick_cli import options
from histopick_cli.comparison_view import print_comparison
from histopick_cli.selection_view import print_explanation, print_selection
from histopick_cli.terminal import (
    TerminalReporter,
    exit_with,
    print_json,
    print_result,
)

if TYPE_CHECKING:
    from histopick.client import Client

Sources = Annotated[
    list[str], typer.Argument(metavar="RUN|FILE...", help="Runs, metric tables or trackers.")
]
Named = Annotated[
    list[str],
    typer.Argument(
        metavar="[NAME=]RUN...",
        help="Runs or tables, and reference models: hf:OWNER/NAME, random:MODEL, avg: or a path. "
        "Runs that are given one name are seeds of a recipe.",
    ),
]
Metrics = Annotated[
    list[str] | None,
    typer.Option(
        "--metric",
        metavar="[TITLE=]METRIC",
        help="Show only this metric, perhaps under another title. May be repeated.",
    ),
]


def select(
    source: Sources,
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
    """Say which checkpoint to use, of one run or of several, from the scores so far.

    Example: histopick select metrics.csv

    A tracker is tensorboard:DIR, mlflow:RUN_ID or wandb:ENTITY/PROJECT/RUN_ID.
    """
    roles = dict(TableOptions.among(locals()))
    with _client_for(source) as client:
        selection = histopick.select(source, smooth, **roles, client=client)
    print_result(as_json, selection, print_selection)


def explain(
    source: Annotated[str, typer.Argument(metavar="RUN|FILE", help="A run, or a metric table.")],
    classification: options.Classification = None,
    segmentation: options.Segmentation = None,
    other: options.Other = None,
    rank: options.Rank = None,
    ignore: options.Ignore = None,
    lower: options.Lower = None,
    axis: options.RowAxis = None,
    as_json: options.Json = False,
) -> None:
    """Say whether each benchmark can tell the checkpoints apart, and what changed."""
    roles = dict(TableOptions.among(locals()))
    with _client_for([source]) as client:
        explanation = histopick.explain(source, **roles, client=client)
    print_result(as_json, explanation, print_explanation)


def plot(
    source: Named,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.pdf|svg|png", help="The file to write.")
    ],
    metrics: Metrics = None,
    classification: options.Classification = None,
    segmentation: options.Segmentation = None,
    other: options.Other = None,
    rank: options.Rank = None,
    ignore: options.Ignore = None,
    lower: options.Lower = None,
    axis: options.RowAxis = None,
    as_json: options.Json = False,
) -> None:
    """Draw the scores of runs with error bands, and those of models as level lines."""
    from histopick.workflows.comparison import selection_of

    selection, names = selection_of(source, TableOptions.among(locals()), options.connect)
    selection.plot(output, metrics=metrics or (), names=names)
    for warning in selection.warnings:
        TerminalReporter().note(warning)
    print_result(as_json, [output], f"Wrote {output}.")
    exit_with(selection.problems)


def _client_for(sources: list[str]) -> "AbstractContextManager[Client | None]":
    from histopick.workflows.selection import is_a_table

    return nullcontext() if all(map(is_a_table, sources)) else options.connect()


def compare(
    sources: Named,
    metrics: Metrics = None,
    form: Annotated[
        Literal["text", "csv", "markdown", "latex"],
        typer.Option("--format", help="How to print the table."),
    ] = "text",
    picks: Annotated[
        bool, typer.Option("--picks", help="Also list each run's picks and final checkpoint.")
    ] = False,
    published: Annotated[
        str | None, typer.Option(metavar="eva", help="Set them among that leaderboard's models.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE.pdf|svg|png", help="Plot that too."),
    ] = None,
    classification: options.Classification = None,
    segmentation: options.Segmentation = None,
    other: options.Other = None,
    rank: options.Rank = None,
    ignore: options.Ignore = None,
    lower: options.Lower = None,
    axis: options.RowAxis = None,
    as_json: options.Json = False,
) -> None:
    """Set runs and reference models side by side, with their differences from the best.

    A reference model is evaluated on the first run's benchmarks and held-out tasks.
    """
    roles = dict(TableOptions.among(locals()))
    with options.connect() as client:
        comparison = histopick.compare(
            sources,
            metrics=metrics or (),
            published=published,
            output=output,
            **roles,
            client=client,
        )
        comparison.warnings += comparison.published.warnings if comparison.published else []
        for warning in comparison.warnings if form in ("csv", "latex") and not as_json else ():
            client.api.reporter.note(warning)
    if as_json:
        print_json(comparison)
    else:
        print_comparison(comparison, form, picks=picks)
    exit_with(comparison.problems)


def report(
    source: Sources,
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
    """Write the answer, its charts and its methods as one HTML file, which works offline."""
    roles = dict(TableOptions.among(locals()))
    files = histopick.report(
        source, output, charts=charts, overlays=overlays, smooth=smooth, **roles
    )
    print_result(as_json, files, "\n".join(f"Wrote {file}." for file in files))
