"""`histopick export` and `histopick prune`"""

from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

import histopick
from histopick._utils.text import counted, truncated_list
from histopick.schemas.common import from_reply
from histopick.schemas.runs import LAST_COPY, CheckpointInfo, Prunable, Prune
from histopick.schemas.selections import AliasName
from histopick_cli import options
from histopick_cli.terminal import confirm, err, plain, print_result


def export(
    name: Annotated[str, typer.Argument(metavar="RUN", help="A run, or avg:RUN@FIRST..LAST.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")
    ],
    pick: Annotated[
        AliasName,
        typer.Option(help="Export one of the paper's picks, and not the recommended checkpoint."),
    ] = "recommended",
    epoch: Annotated[
        int | None,
        typer.Option("--epoch", "--step", min=0, help="Export this checkpoint, and not a pick."),
    ] = None,
    smooth: options.Smooth = False,
    as_json: options.Json = False,
) -> None:
    """Save the recommended encoder for timm or transformers, with a card of how it was chosen.

    Example: histopick export luad -o encoder
    """
    with options.connect() as client:
        done = histopick.export(name, output, pick=pick, epoch=epoch, smooth=smooth, client=client)
    what = name if done.epoch is None else f"{done.axis} {done.epoch}"
    text = f"Wrote {what} to {output}. Its README.md says how to load it."
    print_result(as_json, done, text)


def prune(
    name: options.RunName,
    keep: Annotated[
        list[int] | None,
        typer.Option(metavar="EPOCH", min=0, help="Keep this checkpoint too. May be repeated."),
    ] = None,
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Delete histopick's copies of the checkpoints that were not chosen.

    It keeps the chosen ones, their ties, the last, and any whose own file has gone. All scores
    stay, and your own files are never deleted.
    """
    with options.connect() as client:
        run, http = client.api.run(name), client.api.http
        route, checkpoints = f"/runs/{run.id}/prune", client.api.checkpoints(run.id)
        # A server cannot see the files on this machine.
        lost = [
            c.epoch
            for c in checkpoints
            if c.location
            and c.location.host
            and not c.pruned
            and c.location.condition() != "unchanged"
        ]
        reply = http.send("GET", route, params={"keep": [*(keep or ()), *lost]})
        plan = from_reply(Prunable, reply.json())
        plan.kept |= dict.fromkeys(lost, LAST_COPY)
        plan.files = _still_there(plan.files, checkpoints)
        for reason in dict.fromkeys(plan.kept.values()):
            epochs = [epoch for epoch, why in plan.kept.items() if why == reason]
            err.print(plain(f"Keeping {run.axis} {truncated_list(epochs, 20)}, which {reason}."))
        amount = f"{counted(len(plan.epochs), 'checkpoint')} ({decimal(plan.bytes)})"
        if plan.epochs:
            err.print(plain(f"To free: {amount}: {run.axis} {truncated_list(plan.epochs, 60)}."))
            if not plan.bytes:
                err.print("No disk space is freed, because other checkpoints share these weights.")
            if any(c.epoch in plan.epochs and not c.location for c in checkpoints):
                err.print("They came from no file of yours, so histopick's copy is the only one.")
            confirm("Free them?", yes=yes)
            http.send("POST", route, Prune(epochs=plan.epochs))
    lines = [f"Freed {amount}."]
    if plan.files:
        size = decimal(sum(Path(file).stat().st_size for file in plan.files))
        lines += [
            f"No run here needs these files of yours ({size}). histopick never deletes them, but "
            "you can:"
        ]
    print_result(as_json, plan, "\n".join([*lines, *plan.files]))


def _still_there(paths: list[str], checkpoints: list[CheckpointInfo]) -> list[str]:
    """Return the unchanged files, with their shards.

    A changed one may hold what was never scored.
    """
    places = [c.location for c in checkpoints if c.location and c.location.path in paths]
    return [str(f) for place in places if place.condition() == "unchanged" for f in place.files()]
