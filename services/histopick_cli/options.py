"""What several commands share: flags, and the client."""

from typing import TYPE_CHECKING, Annotated

import typer

from histopick.schemas.selections import Axis
from histopick.schemas.teams import Visibility
from histopick_cli.terminal import TerminalReporter

if TYPE_CHECKING:
    from histopick.client import Client


def _columns(flag: str, meaning: str) -> object:
    return typer.Option(flag, metavar="COL", help=f"{meaning} May be repeated.")


Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="The run's name.")]
Classification = Annotated[
    list[str] | None, _columns("--classification", "A classification score.")
]
Segmentation = Annotated[list[str] | None, _columns("--segmentation", "A segmentation score.")]
Other = Annotated[
    list[str] | None, _columns("--other", "A benchmark that votes in the recommendation alone.")
]
Lower = Annotated[list[str] | None, _columns("--lower", "A score in which lower is better.")]
RowAxis = Annotated[Axis | None, typer.Option("--axis", help="What a table's rows go by.")]
Rank = Annotated[list[str] | None, _columns("--rank", "A rank metric.")]
Ignore = Annotated[list[str] | None, _columns("--ignore", "A column or a benchmark with no vote.")]
GroupRegex = Annotated[
    str | None,
    typer.Option(
        metavar="RE", help="Finds the patient or slide in a tile's name; splits keep them whole."
    ),
]
SkipCorrupt = Annotated[
    bool, typer.Option("--skip-corrupt", help="Name unreadable images and go on without them.")
]
SlideMpp = Annotated[
    float | None, typer.Option(metavar="X", help="The slides' µm/px, in place of what they state.")
]
Smooth = Annotated[
    bool, typer.Option("--smooth", help="Make the paper's picks from denoised curves.")
]
Devices = Annotated[
    str | None,
    typer.Option(metavar="all|0,1|cpu,cpu", help="A worker for each. By default, the first GPU."),
]
SharedWith = Annotated[Visibility, typer.Option("--with", help="Who may read it.")]


def group(description: str) -> typer.Typer:
    return typer.Typer(help=description, no_args_is_help=True)


def connect() -> "Client":
    from histopick.client import Client

    client = Client()
    client.api.reporter = TerminalReporter()
    return client
