"""`histopick embed`"""

from pathlib import Path
from typing import Annotated

import typer

from histopick._utils.files import atomic_write
from histopick.errors import InputError
from histopick.schemas.readings import ReadOptions
from histopick.schemas.suites import BranchName
from histopick_cli import options, suite_flags
from histopick_cli.terminal import print_json, say


def embed(
    checkpoint: Annotated[str, typer.Argument(help="A file, a model's folder or hf:OWNER/NAME.")],
    data: Annotated[str, typer.Argument(help="A registered dataset, a folder or a manifest.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.npz", help="The file to write.")
    ],
    branch: Annotated[BranchName, typer.Option(help="Which of its encoders to use.")] = "student",
    model: suite_flags.Model = None,
    key: suite_flags.Key = None,
    config: suite_flags.Config = None,
    skip_corrupt: options.SkipCorrupt = False,
    as_json: options.Json = False,
) -> None:
    """Embed tiles with one checkpoint, and save their `features` and `paths`."""
    import numpy as np

    from histopick.client.tiles import tile_batches
    from histopick.encoders.discovery import find_one_checkpoint
    from histopick.evaluation.config import evaluation_config, resolve

    if output.suffix.lower() != ".npz":
        raise InputError(f"The output must end in .npz, and is {output}.")
    how = ReadOptions.checked({"model": model, "key": key})
    overrides = resolve("paper", evaluation_config(config) or {}).encoder
    # Opened first, so that a path that cannot be written fails before the work.
    with options.connect() as client, atomic_write(output) as file:
        found = find_one_checkpoint(checkpoint, options=how)
        count, batches = tile_batches(client.api, data, skip_corrupt)

        from histopick.encoders.opening import open_branch  # brings torch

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
