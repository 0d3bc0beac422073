"""`histopick export` and `histopick prune`"""

import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

import histopick
from histopick.errors import InputError
from histopick.schemas.runs import CheckpointInfo, Prunable, Prune
from histopick.schemas.selections import AliasName
from histopick.text import counted, truncated_list
from histopick_cli import options
from histopick_cli.terminal import err, plain, print_result


def export(
    name: Annotated[str, typer.Argument(metavar="RUN", help="A run, or avg:RUN@FIRST..LAST.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")
    ],
    pick: Annotated[
        AliasName,
        typer.Option(help="`recommended` is histopick's choice. The others are the paper's picks."),
    ] = "all_round",
    epoch: Annotated[
        int | None, typer.Option(min=0, help="Export this epoch, and not a pick.")
    ] = None,
    smooth: options.Smooth = False,
    as_json: options.Json = False,
) -> None:
    """Save a checkpoint's encoder for timm or transformers, with a card of how it was chosen.

    Example: histopick export luad --pick recommended -o encoder
    """
    with options.connect() as client:
        done = histopick.export(name, output, pick=pick, epoch=epoch, smooth=smooth, client=client)
    what = name if done.epoch is None else f"{done.axis} {done.epoch}"
    text = f"Wrote {what} to {output}. Its README.md says how to load it."
    print_result(as_json, done, text)


def prune(
    name: options.RunName,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    as_json: options.Json = False,
) -> None:
    """Delete histopick's copies of the checkpoints that were not chosen.

    It keeps the recommended and picked ones, their ties and the last. All scores stay, and your
    own files are never deleted.
    """
    with options.connect() as client:
        run = client.api.run(name)
        route = f"/runs/{run.id}/prune"
        plan = client.api.http.fetch(Prunable, "GET", route)
        for reason in dict.fromkeys(plan.kept.values()):
            epochs = [epoch for epoch, why in plan.kept.items() if why == reason]
            err.print(plain(f"Keeping {run.axis} {truncated_list(epochs, 20)}, which {reason}."))
        plan.files = _still_there(plan.files, client.api.checkpoints(run.id))
        amount = f"{counted(len(plan.epochs), 'checkpoint')} ({decimal(plan.bytes)})"
        if plan.epochs and not plan.bytes:
            err.print(
                plain(
                    "No disk space is freed, because histopick has no copy of these weights or "
                    "another checkpoint shares it."
                )
            )
        if plan.epochs:
            err.print(plain(f"To free: {amount}: {run.axis} {truncated_list(plan.epochs, 60)}."))
            if not (yes or sys.stdin.isatty()):
                raise InputError(
                    "Nothing was freed. Pass --yes, since there is no terminal to ask."
                )
            if not yes:
                typer.confirm("Free them? This cannot be undone.", abort=True, err=True)
            client.api.http.send("POST", route, Prune(epochs=plan.epochs))
    lines = [f"Freed {amount}."]
    if plan.files:
        size = decimal(sum(Path(file).stat().st_size for file in plan.files))
        lines += [
            f"No run here needs these files of yours ({size}). histopick never deletes them, but "
            "you can:"
        ]
    print_result(as_json, plan, "\n".join([*lines, *plan.files]))


def _still_there(paths: list[str], checkpoints: list[CheckpointInfo]) -> list[str]:
    """With their shards. A file that has changed may hold what was never scored."""
    places = [c.location for c in checkpoints if c.location and c.location.path in paths]
    return [str(f) for place in places if place.condition() == "unchanged" for f in place.files()]
