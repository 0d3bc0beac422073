"""What several commands share: flags, and the client."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from histopick._utils.reporting import reporting_to
from histopick._utils.text import listed
from histopick.errors import InputError
from histopick.schemas.common import Axis
from histopick.schemas.datasets import StatedColumns, StatedRole
from histopick.schemas.settings import Profile
from histopick.schemas.suites import BranchName
from histopick.schemas.teams import Visibility
from histopick_cli.terminal import TerminalReporter

if TYPE_CHECKING:
    from histopick.client import Client
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask first.")]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="The run's name.")]
RowAxis = Annotated[
    Axis | None,
    typer.Option("--axis", help="Whether a table's rows are numbered by epoch or by step."),
]
Column = Annotated[
    list[str] | None,
    typer.Option(
        metavar="ROLE=NAME",
        help="The column of a dataset's table that holds the path, label, patient, slide, site, "
        "split, fold, time, event or target. May be repeated.",
    ),
]
DataFolder = Annotated[
    Path | None,
    typer.Option(
        "--data", metavar="DIR", help="Where the public datasets lie. By default, HISTOPICK_DATA."
    ),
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
Benchmarks = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME[:METHOD]=DATA",
        help="A labelled dataset that helps to choose the checkpoint, such as crc=data/crc. "
        "METHOD follows from the data unless you name it. May be repeated.",
    ),
]
HeldOut = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME[:METHOD]=DATA",
        help="A benchmark that only checks the choice. It is scored on the picked "
        "checkpoints and the last one. NAME:from:BENCHMARK=DATA tests that benchmark's own heads "
        "on another cohort. May be repeated.",
    ),
]
Branch = Annotated[
    BranchName | None,
    typer.Option(help="Which of a checkpoint's two encoders to score. By default, the student."),
]
Model = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="MODEL",
        help="The model's architecture, if the files do not say: timm:NAME, hf:OWNER/NAME or "
        "py:MODULE:FUNCTION.",
    ),
]
Key = Annotated[
    str | None,
    typer.Option(
        "--key",
        metavar="KEY",
        help="The key under which a file holds the encoder, such as target_encoder.",
    ),
]
ProfileName = Annotated[
    Profile | None,
    typer.Option(
        help="paper, the default, has the paper's settings. quick takes fewer tiles and a "
        "light nuclei decoder."
    ),
]
Config = Annotated[
    Path | None,
    typer.Option(metavar="FILE.toml", help="A file of settings that override the defaults."),
]
RankMetrics = Annotated[
    str | None,
    typer.Option(
        metavar="LIST",
        help="The scores to compute on unlabelled tiles. By default, rankme,lidar,alpha_req. "
        "You can add stain_stability and patch_locality, which never affect the choice.",
    ),
]


def _columns(flag: str, meaning: str) -> object:
    return typer.Option(flag, metavar="COL", help=f"{meaning} May be repeated.")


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
Rank = Annotated[list[str] | None, _columns("--rank", "Take this column as a rank metric.")]
Ignore = Annotated[
    list[str] | None, _columns("--ignore", "Leave this column or benchmark out of the choice.")
]


def group(description: str) -> typer.Typer:
    return typer.Typer(help=description, no_args_is_help=True)


def connect() -> "Client":
    from histopick.client import Client

    with reporting_to(TerminalReporter()):
        return Client()


def parsed(
    benchmarks: list[str] | None, held_out: list[str] | None, rank_metrics: str | None
) -> dict[str, Any]:
    """Turn these flags into the arguments of `histopick.evaluate`."""
    return {
        "benchmarks": _named_data(benchmarks),
        "held_out": _named_data(held_out),
        "rank_metrics": _rank_metric_names(rank_metrics),
    }


def stated_columns(flags: list[str] | None) -> StatedColumns:
    stated: dict[Any, list[str]] = {}
    for role, _, name in (flag.partition("=") for flag in flags or ()):
        if not name or (role := role.strip().lower()) not in get_args(StatedRole):
            roles = listed(get_args(StatedRole), 20)
            raise InputError(
                f"--column is ROLE=NAME, such as label=subtype. The roles are {roles}."
            )
        stated.setdefault(role, []).append(name)
    return stated


def _named_data(flags: list[str] | None) -> dict[str, str] | None:
    benchmarks: dict[str, str] = {}
    for flag in flags or ():
        name, _, data = flag.partition("=")
        if not (name and data):
            raise InputError(f"A benchmark is NAME=DATA, such as crc=./tiles, not {flag!r}.")
        if benchmarks.setdefault(name, data) != data:
            raise InputError(f"Two benchmarks are named {name}. Rename one.")
    return benchmarks or None


def _rank_metric_names(text: str | None) -> list[str] | None:
    from histopick.evaluation.methods import installed
    from histopick.tables.names import meaning

    if text is None:
        return None
    names = filter(None, map(str.strip, text.split(",")))
    return [name if name in installed() else meaning(name).measure or name for name in names]
