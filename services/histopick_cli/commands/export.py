"""`histopick export` and `histopick prune`"""

import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from histopick.errors import InputError, counted, some
from histopick.schemas.runs import Prunable, Prune
from histopick.schemas.selections import AliasName, SelectionRequest
from histopick_cli import options
from histopick_cli.model_card import provenance
from histopick_cli.terminal import err, plain, print_result


def export(
    name: options.RunName,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR")],
    pick: AliasName = "all_round",
    epoch: Annotated[int | None, typer.Option(min=0, help="This one, and not a pick.")] = None,
    smooth: options.Smooth = False,
    as_json: options.Json = False,
) -> None:
    """Save a pick's encoder for timm, with a model card of how it was chosen."""
    from histopick.client.aliases import stored_checkpoint
    from histopick.encoders.checkpoint import read_checkpoint
    from histopick.encoders.export import FILES, export

    config = output / "config.json"
    is_ours = config.is_file() and b'"histopick"' in config.read_bytes()
    if not is_ours and (taken := [name for name in FILES if (output / name).exists()]):
        raise InputError(f"{output} has a {taken[0]} of its own. Give a new folder.")
    with options.connect() as client:
        run = client.run(name, create=False)
        request = SelectionRequest(run=run.id, smooth=smooth, allow_empty=epoch is not None)
        selection, info = client.api.select(request), client.api.run_info(run.id)
        if epoch is None:
            if (chosen := selection.choices().get(pick)) is None:
                remedy = "Pass --pick recommended" if selection.recommended else "Wait for scores"
                raise InputError(
                    f"Run {name} has no {pick} pick. {remedy}, or see `histopick select`."
                )
            if (recommended := selection.recommended) and recommended.epoch != chosen.epoch:
                client.api.reporter.note(
                    f"This is the paper's {pick} pick. For {info.axis} {recommended.epoch}, "
                    "which is recommended, pass --pick recommended."
                )
            if selection.provisional:
                client.api.reporter.note("The pick is provisional: scores are still due.")
            epoch = chosen.epoch
        file = stored_checkpoint(client.api, name, str(epoch))
    branch = read_checkpoint(file.path, file.label).branch("student")  # or the one that was scored
    card = provenance(info, selection, pick, epoch, branch.name)
    files = export(branch.encoder(), output, card)
    text = f"Wrote {info.axis} {epoch} to {output}. Its README.md says how to load it."
    print_result(as_json, {"epoch": epoch, "files": files}, text)


def prune(
    name: options.RunName,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    as_json: options.Json = False,
) -> None:
    """Free the stored weights that no pick, tie or resume needs. Scores and your own files stay."""
    with options.connect() as client:
        run = client.api.run(name)
        route = f"/runs/{run.id}/prune"
        plan = client.api.http.fetch(Prunable, "GET", route)
        for reason in dict.fromkeys(plan.kept.values()):
            epochs = [epoch for epoch, why in plan.kept.items() if why == reason]
            err.print(plain(f"Keeping {run.axis} {some(epochs, 20)}, which {reason}."))
        amount = f"{counted(len(plan.epochs), 'checkpoint')} ({decimal(plan.bytes)})"
        if plan.epochs and not plan.bytes:
            err.print(plain("Other checkpoints hold the same weights, so no disk is freed."))
        if plan.epochs:
            err.print(plain(f"To free: {amount}: {run.axis} {some(plan.epochs, 60)}."))
            if not (yes or sys.stdin.isatty()):
                raise InputError(
                    "Nothing was freed. Pass --yes, since there is no terminal to ask."
                )
            if not yes:
                typer.confirm("Free them? This cannot be undone.", abort=True, err=True)
            client.api.http.send("POST", route, Prune(epochs=plan.epochs))
    print_result(as_json, plan, f"Freed {amount}.")
