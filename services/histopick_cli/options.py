"""What several commands share: flags, and the client."""

from typing import TYPE_CHECKING, Annotated

import typer

from histopick._utils.reporting import reporting_to
from histopick.schemas.selections import Axis
from histopick.schemas.teams import Visibility
from histopick_cli.terminal import TerminalReporter

if TYPE_CHECKING:
    from histopick.client import Client


def _columns(flag: str, meaning: str) -> object:
    return typer.Option(flag, metavar="COL", help=f"{meaning} May be repeated.")


Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask first.")]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="The run's name.")]
Classification = Annotated[
    list[str] | None, _columns("--classification", "Take this column as a classification score.")
]
Segmentation = Annotated[
    list[str] | None, _columns("--segmentation", "Take this column as a segmentation score.")
]
Other = Annotated[
    list[str] | None,
    _columns(
        "--other",
        "Take this column as a benchmark for the recommendation, but not for the paper's picks.",
    ),
]
Lower = Annotated[list[str] | None, _columns("--lower", "In this column, lower is better.")]
RowAxis = Annotated[
    Axis | None,
    typer.Option("--axis", help="Whether a table's rows are numbered by epoch or by step."),
]
Rank = Annotated[list[str] | None, _columns("--rank", "Take this column as a rank metric.")]
Ignore = Annotated[
    list[str] | None, _columns("--ignore", "Leave this column or benchmark out of the choice.")
]
GroupRegex = Annotated[
    str | None,
    typer.Option(
        metavar="RE",
        help="A regular expression that finds the patient in a tile's name, if histopick "
        "does not. A patient's tiles stay in one split.",
    ),
]
NoGroups = Annotated[
    bool,
    typer.Option(
        "--no-groups",
        help="The tiles really are independent, so do not look for slides in their names.",
    ),
]
SkipCorrupt = Annotated[
    bool, typer.Option("--skip-corrupt", help="List unreadable images and go on without them.")
]
SlideMpp = Annotated[
    float | None,
    typer.Option(
        metavar="X", help="The slides' micrometres per pixel, in place of what their files state."
    ),
]
Smooth = Annotated[
    bool, typer.Option("--smooth", help="Smooth the curves before making the paper's picks.")
]
Devices = Annotated[
    str | None,
    typer.Option(
        metavar="all|0,1|cpu,cpu",
        help="Start a worker on each of these devices. By default there is one, on the first GPU.",
    ),
]
SharedWith = Annotated[Visibility, typer.Option("--with", help="Who may read it.")]


def group(description: str) -> typer.Typer:
    return typer.Typer(help=description, no_args_is_help=True)


def connect() -> "Client":
    from histopick.client import Client

    with reporting_to(TerminalReporter()):
        return Client()
