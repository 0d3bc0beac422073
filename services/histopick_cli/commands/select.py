"""`histopick select`"""

from typing import Annotated

import typer

import histopick
from histopick.schemas.selections import TableOptions
from histopick_cli import options
from histopick_cli.selection_view import print_selection
from histopick_cli.terminal import print_result


def select(
    source: Annotated[str, typer.Argument(metavar="RUN|FILE", help="A run, or a metric table.")],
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
    """Say which checkpoint to use, from a run's scores, or from a table that you already have."""
    from histopick.workflows.selection import is_a_table, run_named

    roles = dict(TableOptions.among(locals()))
    if is_a_table(source):
        selection = histopick.select(source, smooth, **roles)
    else:
        with options.connect() as client:
            selection = run_named(client, source).select(smooth, **roles)
    print_result(as_json, selection, print_selection)
