"""`histopick compare`"""

import csv
import sys
from typing import Annotated, Literal

import typer

import histopick
from histopick.schemas.comparisons import ComparedRow, Comparison
from histopick.selection.wording import estimate, latex_table, markdown, markdown_table
from histopick_cli import options
from histopick_cli.terminal import exit_with, print_json, print_table, say

LEGEND = (
    "In brackets: 95% bootstrap intervals over the test set. A dash means that there is no "
    "score. A picked checkpoint's benchmark scores are a little too high, because it was picked "
    "for them. Its held-out scores are not."
)
DIFFERENCE = "from the best"
OF_DIFFERENCES = "Differences are in measured mean score, with paired 95% intervals."

Table = tuple[list[str], list[list[str]]]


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
    as_json: options.Json = False,
) -> None:
    """Set runs and reference models side by side, with their differences from the best.

    A reference model is evaluated on the first run's benchmarks and held-out tasks.
    """
    with options.connect() as client:
        comparison = histopick.compare(sources, client=client)
        for warning in comparison.warnings if form in ("csv", "latex") and not as_json else ():
            client.api.reporter.note(warning)
    tables = [_table(comparison, comparison.runs, of_runs=True)] if len(comparison.runs) > 1 else []
    # With one run, the question is how its picks fare.
    has_one_run = sum(row.pick != "reference" for row in comparison.runs) == 1
    if picks or not tables or (has_one_run and form != "latex"):
        tables.append(_table(comparison, comparison.rows, of_runs=False))
    remarks = [f"{LEGEND} {OF_DIFFERENCES}", comparison.verdict] if comparison.verdict else [LEGEND]
    if as_json:
        print_json(comparison)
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
        + [estimate(row.difference if place else None, "+.3f")]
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
