"""The commands on one checkpoint: `inspect` and `embed`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from histopick._utils.files import atomic_write
from histopick._utils.text import truncated_list
from histopick.errors import InputError
from histopick.schemas.readings import ReadOptions
from histopick.schemas.suites import BranchName
from histopick_cli import options
from histopick_cli.terminal import print_fields, print_json, print_result, say

if TYPE_CHECKING:
    from histopick.checkpoints.opening import Inspection


def inspect(
    checkpoint: Annotated[str, typer.Argument(help="A file, a model's folder or hf:OWNER/NAME.")],
    model: options.Model = None,
    key: options.Key = None,
    as_json: options.Json = False,
) -> None:
    """Show what a checkpoint holds, and what would be assumed of it. Its weights are not read."""
    from histopick.checkpoints.discovery import find_one_checkpoint

    how = ReadOptions.checked({"model": model, "key": key})
    file = find_one_checkpoint(checkpoint, options=how)

    from histopick.checkpoints.opening import inspection_of  # brings torch

    print_result(as_json, inspection_of(file, how), _print)


def _print(found: "Inspection") -> None:
    facts = found.model_dump(include={"file", "epoch", "step", "loss"})
    print_fields(facts | {"skipped": truncated_list(found.skipped, 8)})
    for name, branch in found.branches.items():
        say(f"\n{name}{' (scored by default)' * (name == found.branch)}", "bold")
        settings = {
            setting: json.dumps(value) + (" (assumed)" if setting in found.assumed else "")
            for setting, value in branch.settings.items()
        }
        facts = {"key": branch.key, "model": branch.model, "parameters": f"{branch.parameters:,}"}
        print_fields(facts | {"projection head": "yes" if branch.has_head else "no"} | settings)
    for warning in found.warnings:
        say(f"\n{warning}", "yellow")


def embed(
    checkpoint: Annotated[str, typer.Argument(help="A file, a model's folder or hf:OWNER/NAME.")],
    data: Annotated[str, typer.Argument(help="A registered dataset, a folder or a manifest.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.npz", help="The file to write.")
    ],
    branch: Annotated[BranchName, typer.Option(help="Which of its encoders to use.")] = "student",
    model: options.Model = None,
    key: options.Key = None,
    init: Annotated[
        str | None, typer.Option(metavar="CHECKPOINT", help="The base of a LoRA adapter.")
    ] = None,
    config: options.Config = None,
    skip_corrupt: options.SkipCorrupt = False,
    as_json: options.Json = False,
) -> None:
    """Embed tiles with one checkpoint, and save their `features` and `paths`."""
    import numpy as np

    from histopick.checkpoints.discovery import find_one_checkpoint
    from histopick.client.datasets import tile_batches
    from histopick.evaluation.methods import evaluation_config, resolve

    if output.suffix.lower() != ".npz":
        raise InputError(f"The output must end in .npz, and is {output}.")
    how = ReadOptions.checked({"model": model, "key": key})
    overrides = resolve("paper", evaluation_config(config) or {}).encoder
    # Opened first, so that a path that cannot be written fails before the work.
    with options.connect() as client, atomic_write(output) as file:
        how = how.with_base(find_one_checkpoint(init).path if init else None)
        found = find_one_checkpoint(checkpoint, options=how)
        count, batches = tile_batches(client.api, data, skip_corrupt)

        from histopick.checkpoints.opening import open_branch  # brings torch

        loaded = open_branch(found, branch, how, client.api.reporter, overrides)
        embedder = loaded.embedder(overrides)
        paths, pieces = [], []
        with client.api.reporter.task("Embedding", count) as progress:
            for batch_paths, tiles in batches:
                paths += batch_paths
                pieces.append(embedder.class_tokens(tiles, progress.advance))
        order = np.argsort(paths)
        features = np.concatenate(pieces)[order]
        np.savez(file, features=features, paths=np.array(paths)[order])

    tiles_done, width = features.shape
    if as_json:
        facts = {"tiles": tiles_done, "dimensions": width, "branch": loaded.name}
        print_json({"file": str(output), **facts})
    else:
        say(f"Wrote {tiles_done:,} × {width} features of the {loaded.name} to {output}.")
