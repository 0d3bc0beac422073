"""The commands that answer from the scores so far: `select`, `explain`, `plot` and their kin."""

import csv
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import histopick
from histopick._utils.markup import latex_table, markdown, markdown_table
from histopick.schemas.selections import ComparedRow, Comparison, TableOptions
from histopick.selection.summary import estimate
from histopick_cli import options
from histopick_cli.selection_view import print_explanation, print_selection
from histopick_cli.terminal import (
    TerminalReporter,
    exit_with,
    print_json,
    print_result,
    print_table,
    say,
)

if TYPE_CHECKING:
    from histopick.client import Client
    from histopick.render import Selection

Sources = Annotated[
    list[str], typer.Argument(metavar="RUN|FILE...", help="Runs, metric tables or trackers.")
]
LEGEND = (
    "In brackets: 95% bootstrap intervals over the test set. A dash means that there is no "
    "score. A picked checkpoint's benchmark scores are a little too high, because it was picked "
    "for them. Its held-out scores are not."
)
DIFFERENCE = "from the best"
OF_DIFFERENCES = "Differences are in measured mean score, with paired 95% intervals."
Table = tuple[list[str], list[list[str]]]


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
    print_result(as_json, _selection(source, TableOptions.among(locals()), smooth), print_selection)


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
    source: Sources,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.pdf|svg|png", help="The file to write.")
    ],
    classification: options.Classification = None,
    segmentation: options.Segmentation = None,
    other: options.Other = None,
    rank: options.Rank = None,
    ignore: options.Ignore = None,
    lower: options.Lower = None,
    axis: options.RowAxis = None,
    as_json: options.Json = False,
) -> None:
    """Draw the scores of one run or of several, with error bands."""
    selection = _selection(source, TableOptions.among(locals()), smooth=False)
    selection.plot(output)
    for warning in selection.warnings:
        TerminalReporter().note(warning)
    print_result(as_json, [output], f"Wrote {output}.")


def _selection(sources: list[str], roles: TableOptions, smooth: bool) -> "Selection":
    with _client_for(sources) as client:
        return histopick.select(sources, smooth, **dict(roles), client=client)


def _client_for(sources: list[str]) -> "AbstractContextManager[Client | None]":
    from histopick.workflows.selection import is_a_table

    return nullcontext() if all(map(is_a_table, sources)) else options.connect()


def compare(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN...",
            help="Runs, and reference models: hf:OWNER/NAME, random:MODEL, avg: or a path.",
        ),
    ],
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
    as_json: options.Json = False,
) -> None:
    """Set runs and reference models side by side, with their differences from the best.

    A reference model is evaluated on the first run's benchmarks and held-out tasks.
    """
    with options.connect() as client:
        comparison = histopick.compare(sources, published=published, output=output, client=client)
        comparison.warnings += comparison.published.warnings if comparison.published else []
        for warning in comparison.warnings if form in ("csv", "latex") and not as_json else ():
            client.api.reporter.note(warning)
    tables = [_table(comparison, comparison.runs, of_runs=True)] if len(comparison.runs) > 1 else []
    # With one run, the question is how its picks fare.
    has_one_run = sum(row.pick != "reference" for row in comparison.runs) == 1
    if picks or not tables or (has_one_run and form != "latex"):
        tables.append(_table(comparison, comparison.rows, of_runs=False))
    remarks = [f"{LEGEND} {OF_DIFFERENCES}", comparison.verdict] if comparison.verdict else [LEGEND]
    if board := comparison.published:
        cells = [[r.model, *(f"{x:.3f}" for x in (*r.scores.values(), r.mean))] for r in board.rows]
        tables = [(["model", *board.rows[0].scores, "mean"], cells)]
        remarks = [
            f"Balanced accuracy, and its mean over the validation splits. From {board.source}."
        ]
    if as_json:
        print_json(comparison)
    elif form == "csv" and board:
        from histopick.tables.writing import as_text

        rows = ([as_text(row.model), *row.scores.values(), row.mean] for row in board.rows)
        csv.writer(sys.stdout, lineterminator="\n").writerows([tables[0][0], *rows])
    elif form == "csv":
        _print_csv(comparison)
    elif form == "latex":
        print(
            *(f"% {' '.join(r.split())}" for r in remarks),
            *(latex_table(*t) for t in tables),
            sep="\n",
        )
    elif form == "markdown":
        paragraphs = map(markdown, (*remarks, *comparison.warnings))
        print(*(markdown_table(*table) for table in tables), "\n\n".join(paragraphs), sep="\n")
    else:
        _print_text(tables, remarks, comparison.warnings)
    exit_with(comparison.problems)


def _table(comparison: Comparison, rows: list[ComparedRow], *, of_runs: bool) -> Table:
    names = [column.name for column in comparison.columns]
    header = ["run", "pick", comparison.axis_title(), *names, DIFFERENCE]
    cells = [
        [row.run, row.pick, "-" if row.pick == "reference" else str(row.epoch)]
        + [estimate(row.scores.get(name)) for name in names]
        + [estimate(row.difference if place else None, "+")]
        for place, row in enumerate(rows)
    ]
    for line in (header, *cells):  # runs are told apart by a difference, and picks by their names
        del line[1 if of_runs else -1]
    return header, cells


def _print_text(tables: list[Table], remarks: list[str], warnings: list[str]) -> None:
    for table in tables:
        print_table(*table)
        say()
    say(remarks[0])
    for warning in warnings:
        say(f"Warning: {warning}", "yellow")
    for verdict in remarks[1:]:
        say(f"\n{verdict}", "bold")


def _print_csv(comparison: Comparison) -> None:
    from histopick.tables.writing import as_text

    names, ends = (
        [c.name for c in comparison.columns],
        {"value": "", "low": "_low", "high": "_high"},
    )
    writer = csv.writer(sys.stdout, lineterminator="\n")
    header = (as_text(name + end) for name in [*names, "difference"] for end in ends.values())
    writer.writerow(["run", "pick", "epoch", *header])
    for row in comparison.rows:
        cells = [*map(row.scores.get, names), row.difference]
        values = [getattr(cell, key, None) for cell in cells for key in ends]
        writer.writerow([as_text(row.run), row.pick, row.epoch, *values])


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
