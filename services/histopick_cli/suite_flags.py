"""The flags that describe a suite."""

from pathlib import Path
from typing import Annotated, Any

import typer

from histopick.errors import InputError
from histopick.schemas.settings import Profile
from histopick.schemas.suites import BranchName

Benchmarks = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME[:METHOD]=DATA", help="A labelled dataset. May be repeated."),
]
HeldOut = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME[:METHOD]=DATA",
        help="A task with no vote, for the picks and the final checkpoint. May be repeated.",
    ),
]
Branch = Annotated[BranchName | None, typer.Option(help="By default, student.")]
Model = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="MODEL",
        help="The architecture, if the files name none: timm:NAME, hf:OWNER/NAME or "
        "py:MODULE:FUNCTION.",
    ),
]
Key = Annotated[
    str | None,
    typer.Option(
        "--key", metavar="KEY", help="Where the encoder lies in a file, such as target_encoder."
    ),
]
ProfileName = Annotated[Profile | None, typer.Option(help="By default, paper.")]
Config = Annotated[
    Path | None, typer.Option(metavar="FILE.toml", help="Settings that override the defaults.")
]
RankMetrics = Annotated[
    str | None,
    typer.Option(
        metavar="LIST",
        help="By default, rankme,lidar,alpha_req. stain_stability and patch_locality have no vote.",
    ),
]


def parsed(
    benchmarks: list[str] | None, held_out: list[str] | None, rank_metrics: str | None
) -> dict[str, Any]:
    """As the arguments of `histopick.evaluate`."""
    return {
        "benchmarks": _named_data(benchmarks),
        "held_out": _named_data(held_out),
        "rank_metrics": _rank_metric_names(rank_metrics),
    }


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
