"""`histopick tile`"""

from pathlib import Path
from typing import Annotated

import typer

from histopick._utils.text import truncated_list
from histopick.errors import InputError
from histopick.evaluation.config import command_table
from histopick.schemas.common import Named
from histopick.schemas.slides import COORDINATES, THUMBNAIL, TileSettings
from histopick_cli import options, suite_flags
from histopick_cli.terminal import exit_with, print_json, print_table, say


def tile(
    slides: Annotated[list[Path], typer.Argument(help="Slide files, or folders of them.")],
    dataset: Annotated[str, typer.Option(metavar="NAME", help="The new dataset's name.")],
    mpp: Annotated[
        list[float] | None,
        typer.Option(help="The tiles' µm/px: 0.25 is 40×, 0.5 is 20×, 2 is 5×. May be repeated."),
    ] = None,
    slide_mpp: options.SlideMpp = None,
    per_slide: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="The most tiles to take from a slide at each --mpp. By default, 1,000.",
        ),
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(help="Decides which tiles are drawn, and which slides are held out."),
    ] = None,
    config: suite_flags.Config = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="Save thumbnails and coordinates here."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Cut slides into tiles to pre-train on. A sixth of the slides is held out."""
    from histopick.client.slides import Tiler, tile_for_training
    from histopick.datasets.slide_files import find_slides

    Named.checked({"name": dataset}, "--dataset")
    flags = {"mpp": mpp or None, "slide_mpp": slide_mpp, "per_slide": per_slide, "seed": seed}
    given = command_table(config, "tile")
    if unknown := given.keys() - flags:
        raise InputError(
            f"{config}: [tile] has no {truncated_list(sorted(unknown))}, "
            f"only {truncated_list(flags)}."
        )
    given |= {name: value for name, value in flags.items() if value is not None}
    if "mpp" not in given:
        raise InputError("Say which µm/px the tiles should have, such as --mpp 0.5 for 20×.")
    settings, files = TileSettings.checked(given), find_slides(slides)
    with options.connect() as client:
        if any(known.own for known in client.api.datasets(dataset)):
            client.api.reporter.note(f"{dataset} exists. Other slides or settings need a new name.")
        tiler = Tiler(client.api)
        manifest, tiled = tile_for_training(tiler, files, settings)
        for slide in tiled:
            for name in (THUMBNAIL, COORDINATES) if output else ():
                route = f"/jobs/{slide.job}/artifacts/{name}"
                client.api.transfers.download(route, Path(output or "", f"{slide.name}.{name}"))
        if manifest is None:
            exit_with([*tiler.problems, *(f"{s.name} has no tissue." for s in tiled)], status=2)
        made = client.api.create_dataset(dataset, manifest)

    parts = {s.name: "held out" if s.held_out else "training" for s in manifest.slides}
    rows = [
        {"name": s.name, "tiles": s.count, "part": parts.get(s.name, "no tissue")} for s in tiled
    ]
    if as_json:
        print_json({"dataset": made, "slides": rows, "problems": tiler.problems})
    else:
        print_table(["slide", "tiles", "part"], (list(row.values()) for row in rows))
        trained = sum(shard.count for shard in manifest.training)
        held_out = sum(slide.tiles for slide in manifest.slides if slide.held_out)
        say(
            f"\nThe dataset {dataset} has {trained:,} tiles to train on, and {held_out:,} held out."
        )
        say(f"Thumbnails are in {output}." if output else "Add -o DIR to save the thumbnails.")
    exit_with(tiler.problems)
