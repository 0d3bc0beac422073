"""`histopick select`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from histopick.errors import InputError, NotFoundError
from histopick.schemas.selections import TableOptions
from histopick_cli import options
from histopick_cli.selection_view import print_selection
from histopick_cli.terminal import print_result

if TYPE_CHECKING:
    from histopick.client import Client, Run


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
    roles = dict(TableOptions.among(locals()))
    if path := table_path(source):
        from histopick.selection import select

        selection = select(path, smooth, **roles)
    else:
        with options.connect() as client:
            selection = run_named(client, source).select(smooth, **roles)
    print_result(as_json, selection, print_selection)


def table_path(source: str) -> Path | None:
    """None for a run. A folder often has its run's name, so only a file wins over that."""
    path = Path(source)
    looks_like_a_path = source.count("/") > 1 or source.startswith((".", "/"))
    if looks_like_a_path and path.is_dir():
        raise InputError(
            f"{source} is a folder. To pick among checkpoints, use `histopick evaluate`."
        )
    return path if looks_like_a_path or (path.exists() and not path.is_dir()) else None


def run_named(client: "Client", source: str) -> "Run":
    try:
        return client.run(source, create=False)
    except NotFoundError as error:
        raise NotFoundError(f"{source} is no file. {error}") from None
