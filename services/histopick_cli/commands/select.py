"""`histopick select` and `histopick plot`"""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import histopick
from histopick.schemas.selections import TableOptions
from histopick_cli import options
from histopick_cli.selection_view import print_selection
from histopick_cli.terminal import TerminalReporter, print_result

if TYPE_CHECKING:
    from histopick.render.views import Selection

Sources = Annotated[
    list[str], typer.Argument(metavar="RUN|FILE...", help="Runs, metric tables or trackers.")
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
    print_result(as_json, _selection(source, TableOptions.among(locals()), smooth), print_selection)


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
    from histopick.workflows.selection import is_a_table

    with nullcontext() if all(map(is_a_table, sources)) else options.connect() as client:
        return histopick.select(sources, smooth, **dict(roles), client=client)
