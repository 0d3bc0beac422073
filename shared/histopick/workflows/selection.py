"""A selection from a table, or from a run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from histopick.errors import InputError, NotFoundError
from histopick.schemas.selections import Axis, ColumnNames, TableOptions
from histopick.selection.selecting import make_selection, required
from histopick.tables.reading import read_table
from histopick.views import Selection

if TYPE_CHECKING:
    from histopick.client import Client, Run


def select(
    table: Any,
    smooth: bool = False,
    *,
    classification: ColumnNames = (),
    segmentation: ColumnNames = (),
    other: ColumnNames = (),
    rank: ColumnNames = (),
    ignore: ColumnNames = (),
    lower: ColumnNames = (),
    axis: Axis | None = None,
) -> Selection:
    """Recommend a checkpoint, and make the paper's picks, from scores that you have.

        >>> table = {"epoch": [10, 20, 30, 40], "crc_f1": [0.70, 0.88, 0.91, 0.62]}
        >>> histopick.select(table).recommended.epoch
        30

    Args:
        table: A path, a mapping of columns or a DataFrame. A column's name gives its role.
        smooth: Make the paper's picks from denoised curves.
        classification: Columns that are classification scores, whatever their names.
        segmentation: The same for segmentation scores.
        other: The same for benchmarks that vote in the recommendation alone.
        rank: The same for rank metrics.
        ignore: Columns, or benchmarks, with no vote.
        lower: Columns in which lower is better.
        axis: Whether rows go by `epoch` or by `step`.
    """
    metrics = read_table(table, TableOptions.among(locals()))
    return Selection.of(required(make_selection(metrics, smooth=smooth)))


def is_a_table(source: object) -> bool:
    """Or else a run. A folder often has its run's name, so only a file wins over that."""
    if not isinstance(source, str):
        return True
    path = Path(source)
    looks_like_a_path = source.count("/") > 1 or source.startswith((".", os.sep))
    if looks_like_a_path and path.is_dir():
        raise InputError(
            f"{source} is a folder. To pick among checkpoints, use `histopick evaluate`."
        )
    return looks_like_a_path or (path.exists() and not path.is_dir())


def run_named(client: "Client", source: str) -> "Run":
    try:
        return client.run(source, create=False)
    except NotFoundError as error:
        raise NotFoundError(f"{source} is no file. {error}") from None


@contextmanager
def connected(client: "Client | None") -> Iterator["Client"]:
    """The caller's client, or else one for this call."""
    from histopick.client import Client  # slow to import, and a table needs none

    if client is None:
        with Client() as own:
            yield own
    elif isinstance(client, Client):
        yield client
    else:
        raise InputError(f"The client must be a histopick.Client, not {type(client).__name__}.")
