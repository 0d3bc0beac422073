"""`histopick metrics`"""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from histopick._utils.text import counted
from histopick.schemas.runs import ImportReport, RunImport
from histopick.schemas.selections import TableOptions
from histopick_cli import options
from histopick_cli.terminal import print_json, print_table, say

if TYPE_CHECKING:
    from histopick.tables.table import ScoreTable

app = options.group("Take a run's metrics out, or bring your own in.")


@app.command()
def export(name: options.RunName, as_json: options.Json = False) -> None:
    """Print a CSV table: the epoch, then a column per metric, at full precision."""
    with options.connect() as client:
        run = client.run(name, create=False)
        if as_json:
            print_json(run.metrics())
        else:
            sys.stdout.buffer.write(
                client.api.http.send("GET", f"/runs/{run.id}/metrics.csv").content
            )


@app.command("import")
def import_(
    name: options.RunName,
    file: Annotated[str, typer.Argument(help="CSV, TSV, xlsx, JSON, JSON Lines, or a tracker.")],
    epoch_offset: Annotated[
        int, typer.Option(metavar="N", help="Add N to the table's epochs.")
    ] = 0,
    skip_unmatched: Annotated[
        bool, typer.Option("--skip-unmatched", help="Drop the rows of epochs that were not saved.")
    ] = False,
    classification: options.Classification = None,
    segmentation: options.Segmentation = None,
    other: options.Other = None,
    rank: options.Rank = None,
    ignore: options.Ignore = None,
    lower: options.Lower = None,
    axis: options.RowAxis = None,
    as_json: options.Json = False,
) -> None:
    """Add a table's columns to a run, which is made if it is new."""
    from histopick.tables.reading import read_table
    from histopick.workflows.selection import tabular

    flags = TableOptions.among(locals())
    with options.connect() as client:
        found = client.api.own_run(name)
        run_axis = found.axis if found and found.checkpoints else None
        table = read_table(tabular(file), flags, run_axis)
        body = _import_body(table, epoch_offset) | {"skip_unmatched": skip_unmatched}
        if run_axis and not table.is_numbered:
            body |= {"epochs": None, "axis": None}
        request = RunImport.checked(body | {"run": name}, file)
        report = client.api.http.fetch(ImportReport, "POST", "/imports", request)
    report.warnings += [notice.text for notice in table.notices]
    if as_json:
        print_json(report)
        return
    say(f"Imported {counted(report.checkpoints, table.axis)} into {name}.\n")
    better = table.directions()
    rows = (
        (n, role, better.get(n) if role != "ignored" else None)
        for n, role in report.columns.items()
    )
    print_table(["column", "role", "better"], rows)
    for warning in report.warnings:
        say(f"Warning: {warning}", "yellow")


def _import_body(table: "ScoreTable", epoch_offset: int) -> dict[str, object]:
    filled = [name for name, column in table.columns.items() if column.known.any()]
    values, stated = table.to_columns(), table.stated
    files = [table.files.get(epoch, "").rpartition("../")[2] or None for epoch in table.epochs]
    return {
        "axis": table.axis,
        "epochs": [epoch + epoch_offset for epoch in table.epochs],
        "files": files if table.files else None,
        "columns": {name: values[name] for name in filled},
        "roles": {name: stated.roles[name] for name in filled if name in stated.roles},
        "directions": {
            name: stated.directions[name] for name in filled if name in stated.directions
        },
    }
