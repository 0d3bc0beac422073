"""The flags that describe a suite."""

from pathlib import Path
from typing import Annotated, Any

import typer

from histopick.errors import InputError
from histopick.schemas.settings import Profile
from histopick.schemas.suites import BranchName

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
        "checkpoints and the last one. May be repeated.",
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


def parsed(
    benchmarks: list[str] | None, held_out: list[str] | None, rank_metrics: str | None
) -> dict[str, Any]:
    """Turn these flags into the arguments of `histopick.evaluate`."""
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
