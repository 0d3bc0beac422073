"""`histopick compare`"""

import csv
import sys
from typing import Annotated, Literal

import typer

import histopick
from histopick.schemas.comparisons import Comparison, Estimate
from histopick.wording import markdown, markdown_table
from histopick_cli import options
from histopick_cli.terminal import exit_with, print_json, print_table, say

LEGEND = (
    "In brackets: 95% bootstrap intervals over the test set. A dash is no score. "
    "Benchmark scores at a pick are optimistic, since they chose it; held-out ones are not."
)


def compare(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN...",
            help="Runs, and reference models: hf:OWNER/NAME, random:MODEL or a path.",
        ),
    ],
    form: Annotated[Literal["text", "csv", "markdown"], typer.Option("--format")] = "text",
    as_json: options.Json = False,
) -> None:
    """Set recommendations, picks, final checkpoints and reference models side by side.

    A reference model is evaluated on the first run's benchmarks and held-out tasks.
    """
    with options.connect() as client:
        comparison = histopick.compare(sources, client=client)
        for warning in comparison.warnings if form == "csv" and not as_json else ():
            client.api.reporter.note(warning)
    printers = {"text": _print_text, "csv": _print_csv, "markdown": _print_markdown}
    (print_json if as_json else printers[form])(comparison)
    exit_with(comparison.problems)


def _cells(comparison: Comparison) -> tuple[list[str], list[list[str]]]:
    def cell(estimate: Estimate | None) -> str:
        if estimate is None:
            return "-"
        interval = "" if estimate.low is None else f" [{estimate.low:.3f}, {estimate.high:.3f}]"
        return f"{estimate.value:.3f}{interval}"

    names = [column.name for column in comparison.columns]
    return ["run", "pick", comparison.axis_title(), *names], [
        [row.run, row.pick, "-" if row.pick == "reference" else str(row.epoch)]
        + [cell(row.scores.get(name)) for name in names]
        for row in comparison.rows
    ]


def _print_text(comparison: Comparison) -> None:
    print_table(*_cells(comparison))
    say(f"\n{LEGEND}")
    for warning in comparison.warnings:
        say(f"Warning: {warning}", "yellow")


def _print_markdown(comparison: Comparison) -> None:
    paragraphs = map(markdown, (LEGEND, *comparison.warnings))
    print(markdown_table(*_cells(comparison)), "\n\n".join(paragraphs), sep="\n")


def _print_csv(comparison: Comparison) -> None:
    from histopick.tables.writing import as_text

    names, ends = (
        [c.name for c in comparison.columns],
        {"value": "", "low": "_low", "high": "_high"},
    )
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(
        ["run", "pick", "epoch", *(as_text(n + e) for n in names for e in ends.values())]
    )
    for row in comparison.rows:
        values = [getattr(row.scores.get(name), key, None) for name in names for key in ends]
        writer.writerow([as_text(row.run), row.pick, row.epoch, *values])
