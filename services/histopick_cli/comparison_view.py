"""A comparison as text, Markdown, LaTeX or CSV."""

import csv
import sys

from histopick._utils.markup import latex_table, markdown, markdown_table
from histopick.render.comparison import legend_of, parts_of
from histopick.schemas.comparisons import Comparison
from histopick_cli.terminal import print_table, say

Table = tuple[str, list[str], list[list[str]]]  # its title, its header and its rows


def print_comparison(comparison: Comparison, form: str, *, picks: bool) -> None:
    if form == "csv":
        _print_csv(comparison)
        return
    tables, legend, verdict = (
        _tables(comparison, form, picks),
        legend_of(comparison),
        comparison.verdict,
    )
    if board := comparison.published:
        cells = [[r.model, *(f"{x:.3f}" for x in (*r.scores.values(), r.mean))] for r in board.rows]
        tables = [("Among published models", ["model", *board.rows[0].scores, "mean"], cells)]
        legend = f"Balanced accuracy, and its mean over the validation splits. From {board.source}."
        verdict = None
    remarks = [*filter(None, [legend, verdict])]
    if form == "latex":
        print(*map(_comment, remarks), sep="\n")
        print(
            *(f"{_comment(title)}\n{latex_table(h, rows)}" for title, h, rows in tables), sep="\n"
        )
    elif form == "markdown":
        print(
            *(f"{markdown(t)}:\n\n{markdown_table(header, rows)}" for t, header, rows in tables),
            sep="\n",
        )
        print("\n\n".join(map(markdown, (*remarks, *comparison.warnings))))
    else:
        for title, header, rows in tables:
            say(f"{title}\n", "bold")
            print_table(header, rows)
            say()
        say(legend)
        for warning in comparison.warnings:
            say(f"Warning: {warning}", "yellow")
        if verdict:
            say(f"\n{verdict}", "bold")


def _tables(comparison: Comparison, form: str, picks: bool) -> list[Table]:
    # With one run, the question is how its picks fare.
    has_one_run = sum(row.pick != "reference" for row in comparison.runs) == 1
    picks = picks or len(comparison.runs) < 2 or (has_one_run and form != "latex")
    parts = (part for part in parts_of(comparison) if picks or part.key in ("runs", "differences"))
    return [(part.title, part.header, part.cells) for part in parts]


def _comment(text: str) -> str:
    return f"% {' '.join(text.split())}"


def _print_csv(comparison: Comparison) -> None:
    from histopick.tables.writing import as_text  # slow to import

    writer = csv.writer(sys.stdout, lineterminator="\n")
    if board := comparison.published:
        writer.writerow(["model", *board.rows[0].scores, "mean"])
        writer.writerows([as_text(row.model), *row.scores.values(), row.mean] for row in board.rows)
        return
    names, ends = (
        [c.name for c in comparison.columns],
        {"value": "", "low": "_low", "high": "_high"},
    )
    held_out = [column.name for column in comparison.columns if column.held_out]
    header = [
        *names,
        "difference",
        *(f"{n}_difference" for n in names),
        *(f"{n}_change" for n in held_out),
    ]
    writer.writerow(
        [
            "run",
            "pick",
            "epoch",
            *(as_text(n + end) for n in header for end in ends.values()),
            "name",
            "axis",
        ]
    )
    for row in comparison.rows:
        cells = [
            *map(row.scores.get, names),
            row.difference,
            *map(row.differences.get, names),
            *map(row.changes.get, held_out),
        ]
        values = [getattr(cell, key, None) for cell in cells for key in ends]
        writer.writerow(
            [
                as_text(row.run),
                row.pick,
                None if row.seeds else row.epoch,
                *values,
                as_text(row.name),
                row.axis,
            ]
        )
