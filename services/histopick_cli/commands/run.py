"""`histopick run`"""

import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

import typer

from histopick._utils.files import atomic_write, read_range
from histopick._utils.text import number, truncated_list
from histopick.errors import NotFoundError
from histopick.schemas.runs import AliasInfo, Rewind, RunInfo
from histopick.schemas.suites import Suite
from histopick.schemas.teams import Sharing
from histopick_cli import options
from histopick_cli.terminal import confirm, print_fields, print_json, print_result, print_table, say

if TYPE_CHECKING:
    from histopick.client.api import Api

app = options.group("Look at runs, rewind them and delete them.")


@app.command("list")
def list_(as_json: options.Json = False) -> None:
    """List the runs."""
    with options.connect() as client:
        runs = client.api.runs()
    if as_json:
        print_json(runs)
    elif not runs:
        say("There are no runs yet. Make one with `histopick evaluate`.")
    else:
        print_table(
            ["name", "checkpoints", "last", "recommended", "created", "unfinished"],
            (
                (
                    r.full_name,
                    r.model or r.checkpoints,
                    *(
                        None if e is None or r.model else r.at(e)
                        for e in (r.last_epoch, r.recommended)
                    ),
                    r.created_at.astimezone().date(),
                    ", ".join(r.unfinished().values()) or None,
                )
                for r in runs
            ),
        )


@app.command()
def show(name: options.RunName, as_json: options.Json = False) -> None:
    """Show a run's suite, checkpoints and jobs."""
    with options.connect() as client:
        api, run = client.api, client.run(name, create=False)
        info, checkpoints, progress = (
            api.run_info(run.id),
            api.checkpoints(run.id),
            api.progress(run.id),
        )
        aliases = list(api.http.pages(AliasInfo, f"/runs/{run.id}/aliases"))
    if as_json:
        print_json({**dict(info), "jobs": progress.jobs, "epochs": checkpoints, "aliases": aliases})
        return
    print_fields(
        {
            "name": info.name,
            "id": info.id,
            "profile": info.suite and info.suite.profile,
            "branch": info.suite and info.suite.branch,
            "precision": info.precision,
            "repeats": info.repeats,
            "jobs": ", ".join(
                f"{count} {state}" for state, count in progress.jobs.items() if count
            ),
        }
    )
    if info.evaluations:
        say()
        print_table(
            ["evaluation", "method", "dataset", "protocol"],
            (
                (e.name, e.protocol.method, e.dataset, e.protocol.digest[:12])
                for e in info.evaluations
            ),
        )
    say()
    print_table(
        [info.axis, "file", "loss", "weights", "evaluated"],
        (
            (
                c.epoch,
                c.file,
                number(c.loss),
                "pruned"
                if c.pruned
                else c.weights and c.weights[:12] + (" in place" if c.in_place else ""),
                c.weights and f"{len(c.results)} of {len(info.evaluations)}",
            )
            for c in checkpoints
        ),
    )
    if aliases:
        say()
        moves = ((f"{a.created_at.astimezone():%Y-%m-%d %H:%M}", a.name, a.epoch) for a in aliases)
        print_table(["since", "alias", info.axis], moves)
    for warning in info.warnings:
        say(f"Warning: {warning}", "yellow")


@app.command()
def download(
    name: options.RunName,
    epoch: Annotated[int, typer.Option("--epoch", "--step", help="The checkpoint.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")
    ],
    as_json: options.Json = False,
) -> None:
    """Save a checkpoint's encoder, its nuclei overlays, and its prediction for each test item."""
    with options.connect() as client:
        run = client.run(name, create=False)
        found = [c for c in client.api.checkpoints(run.id) if c.epoch == epoch and c.weights]
        at = client.api.run_info(run.id).at(epoch)
        if not found:
            raise NotFoundError(f"Run {name} has no weights for {at}.")
        files = [] if found[0].pruned else [_save_encoder(client.api, run.id, epoch, output)]
        routes = {
            f"{at.axis}{epoch}-{evaluation}-{artifact}": f"artifacts/{quote(evaluation)}/{artifact}"
            for evaluation, result in found[0].results.items()
            for artifact in result.artifacts
        }
        files += [
            client.api.transfers.download(
                f"/runs/{run.id}/checkpoints/{epoch}/{route}", output / Path(file).name
            )
            for file, route in routes.items()
        ]
    print_result(as_json, files, "\n".join(map(str, files)))


def _save_encoder(api: "Api", run: int, epoch: int, folder: Path) -> Path:
    from histopick.checkpoints.as_scored import as_scored

    route, info = f"/runs/{run}/checkpoints/{epoch}/weights", api.run_info(run)
    # By way of the whole file, whose download resumes and is checked.
    with tempfile.TemporaryDirectory(dir=api.scratch()) as scratch:
        size = (whole := api.transfers.download(route, Path(scratch, "weights"))).stat().st_size
        encoder = as_scored(read_range(whole, 0, size), size, info.suite or Suite())
        with atomic_write(path := folder / f"{info.axis}{epoch}{encoder.suffix}") as file:
            file.writelines(encoder.chunks)
    return path


@app.command()
def rewind(
    name: options.RunName,
    to: Annotated[int, typer.Option(metavar="EPOCH", min=0, help="The last epoch to keep.")],
    yes: options.Yes = False,
    as_json: options.Json = False,
) -> None:
    """Forget the checkpoints after an epoch, as when training restarts from it."""
    with options.connect() as client:
        before = client.api.run_info(client.run(name, create=False).id)
        body = Rewind.checked({"to": to})
        if later := [c.epoch for c in client.api.checkpoints(before.id) if c.epoch > to]:
            what = f"{before.axis} {truncated_list(later, 20)}"
            confirm(f"Forget {what}, with their stored weights and reported scores?", yes=yes)
        after = client.api.http.fetch(RunInfo, "POST", f"/runs/{before.id}/rewind", body)
    dropped = before.checkpoints - after.checkpoints
    print_result(as_json, after, f"Dropped {dropped} checkpoints after {after.axis} {to}.")


@app.command()
def share(
    name: options.RunName, visibility: options.SharedWith = "lab", as_json: options.Json = False
) -> None:
    """Let every team read a run, or only your own."""
    with options.connect() as client:
        client.api.http.send(
            "PATCH", f"/runs/{client.run(name, create=False).id}", Sharing(visibility=visibility)
        )
    print_result(as_json, {"visibility": visibility}, f"The {visibility} can read {name}.")


@app.command()
def delete(name: options.RunName, yes: options.Yes = False, as_json: options.Json = False) -> None:
    """Delete a run with its jobs and selections. Your own files are not touched."""
    with options.connect() as client:
        run = client.run(name, create=False)
        # A script's `delete` says plainly enough what it means.
        confirm(f"Delete {name}, with its stored weights?", yes=yes or not sys.stdin.isatty())
        client.api.http.send("DELETE", f"/runs/{run.id}")
    print_result(as_json, {"deleted": name}, f"Deleted the run {name}.")
