"""The commands that make and manage datasets: `dataset` and `tile`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer
from rich.filesize import decimal

from histopick._utils.text import truncated_list
from histopick.errors import HistopickError, InputError
from histopick.evaluation.methods import command_table, evaluation_config, resolve
from histopick.schemas.common import Named
from histopick.schemas.datasets import COORDINATES, THUMBNAIL, DatasetInfo, TileSettings
from histopick.schemas.settings import RankSettings
from histopick.schemas.teams import Sharing
from histopick_cli import options
from histopick_cli.terminal import (
    TerminalReporter,
    exit_with,
    print_fields,
    print_json,
    print_result,
    print_table,
    say,
)

if TYPE_CHECKING:
    from histopick.datasets.listing import Sample
    from histopick.slides.labelled import SlideSet

Groupable = TypeVar("Groupable", "Sample", "SlideSet")

app = options.group("Pack a folder once, and use it by name.")

DatasetName = Annotated[str, typer.Argument(metavar="NAME", help="The dataset's name.")]


@app.command()
def add(
    name: DatasetName,
    path: Annotated[
        Path, typer.Argument(help="A folder, an archive, a Parquet or HDF5 file, or a table.")
    ],
    unlabelled: Annotated[
        bool,
        typer.Option(
            "--unlabelled", help="Do not take the subfolders for classes, as when each is a slide."
        ),
    ] = False,
    large_images: Annotated[
        bool,
        typer.Option("--large-images", help="Cut each image into tiles, for attention pooling."),
    ] = False,
    class_masks: Annotated[
        bool, typer.Option("--class-masks", help="Its masks hold classes, and not nuclei.")
    ] = False,
    max_tiles: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Keep a random sample of this size. By default, 30,000 unlabelled tiles, or "
            "all labelled ones.",
        ),
    ] = None,
    mpp: Annotated[float | None, typer.Option(help="The images' micrometres per pixel.")] = None,
    config: options.Config = None,
    column: options.Column = None,
    group_regex: options.GroupRegex = None,
    no_groups: options.NoGroups = False,
    skip_corrupt: options.SkipCorrupt = False,
    as_json: options.Json = False,
) -> None:
    """Decode a dataset once, and keep it under a name that other commands take."""
    from histopick.client.slides import SlidePacker
    from histopick.datasets import decoding
    from histopick.datasets.columns import require_stated
    from histopick.datasets.layouts import read_dataset
    from histopick.datasets.packing import Packer
    from histopick.slides.labelled import read_slide_set

    Named.checked({"name": name})  # before the packing
    if no_groups and group_regex:
        raise InputError("Give --group-regex or --no-groups, and not both.")
    if mpp is not None and not 0 < mpp < float("inf"):
        raise InputError(f"--mpp must be above 0, and is {mpp}.")
    stated = options.stated_columns(column)
    if not unlabelled and (slides := read_slide_set(path.absolute(), None, stated, None)):
        require_stated(stated, [slides.columns])
        if mpp or max_tiles or large_images:
            raise InputError(
                f"{path} holds slides, so --mpp, --max-tiles and --large-images do not apply. "
                "Set [benchmark_slides] in a config file."
            )
        slides = _grouped(slides, group_regex)
        tiling = resolve("paper", evaluation_config(config) or {}).benchmark_slides
        with options.connect() as client:
            manifest = SlidePacker(client.api, slides, tiling, no_groups).pack()
            return _show(client.api.create_dataset(name, manifest), as_json)
    listing = read_dataset(
        path.absolute(), labelled=not unlabelled, stated=stated, needs_classes=None
    )
    require_stated(stated, [stated.get("path", ()) if unlabelled else listing.columns])
    if class_masks and not listing.may_have_class_masks:
        raise InputError(f"--class-masks is for images/ beside masks/, which {path} does not hold.")
    listing = listing.as_kind(["masks"] if class_masks else ["bags"] if large_images else [])
    listing = replace(listing, mpp=mpp or listing.mpp)
    is_bare = listing.kind == "tiles" and {"unused", "time", "target"}.isdisjoint(
        listing.columns.values()
    )
    sample = listing.sample(max_tiles or (RankSettings().tiles if is_bare else None))
    sample = replace(_grouped(sample, group_regex), no_groups=no_groups)
    with options.connect() as client:
        api = client.api
        for remark in [
            *decoding.notes_on(sample),
            *sample.separated.notes,
            *decoding.warnings_on(sample),
        ]:
            api.reporter.note_once(remark)  # before the packing
        manifest = Packer(api.transfers, api.memo, api.reporter, skip_corrupt).pack(sample)
        return _show(api.create_dataset(name, manifest), as_json)


def _grouped(data: Groupable, pattern: str | None) -> Groupable:
    if (grouped := data.grouped_by(pattern) if pattern else data) is None:
        raise InputError("--group-regex matches no file of the dataset.")
    return grouped


@app.command()
def fetch(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="NAME...", help="Public datasets.")
    ] = None,
    data: options.DataFolder = None,
    as_json: options.Json = False,
) -> None:
    """Download public datasets, and check them. With no name, list those that are known."""
    from histopick.datasets import fetching, public

    asked, reporter, problems = [*map(public.named, names or ())], TerminalReporter(), []
    for dataset in asked:
        size = decimal(dataset.size) if dataset.files else "fetched by hand"
        reporter.status(
            f"{dataset.title}: {size}, under {dataset.licence}. Cite {dataset.citation}"
        )
        try:
            fetching.fetch(dataset, data, reporter)
        except HistopickError as error:
            if len(asked) == 1:
                raise
            problems.append(str(error))
    rows = [
        {
            "name": dataset.name,
            "download": decimal(dataset.size) if dataset.files else "by hand",
            "licence": dataset.licence,
            "folder": str(folder) if fetching.is_there(folder) else None,
        }
        for dataset in asked or public.DATASETS.values()
        for folder in [fetching.folder_of(dataset, data)]
    ]
    print_result(as_json, rows, lambda _: print_table([*rows[0]], ([*r.values()] for r in rows)))
    exit_with(problems)


@app.command("list")
def list_(as_json: options.Json = False) -> None:
    """List the datasets."""
    with options.connect() as client:
        datasets = client.api.datasets()
    if as_json:
        print_json(datasets)
    elif not datasets:
        say("There are no datasets yet. Add one with `histopick dataset add NAME PATH`.")
    else:
        print_table(
            ["name", "kind", "items", "classes", "µm/px"],
            (
                (
                    d.full_name,
                    d.manifest.kind,
                    d.count,
                    len(d.manifest.classes) or None,
                    d.manifest.mpp,
                )
                for d in datasets
            ),
        )


@app.command()
def show(name: DatasetName, as_json: options.Json = False) -> None:
    """Show a dataset's classes, splits and groups, and the warnings about it."""
    from histopick.client.datasets import changed_since_packing

    with options.connect() as client:
        dataset = client.api.dataset(name)
    dataset.manifest.about.warnings += changed_since_packing([dataset])
    _show(dataset, as_json)


@app.command()
def share(
    name: DatasetName, visibility: options.SharedWith = "lab", as_json: options.Json = False
) -> None:
    """Let every team read a dataset, or only your own."""
    with options.connect() as client:
        client.api.http.send(
            "PATCH", f"/datasets/{client.api.dataset(name).id}", Sharing(visibility=visibility)
        )
    print_result(as_json, {"visibility": visibility}, f"The {visibility} can read {name}.")


@app.command()
def delete(name: DatasetName, as_json: options.Json = False) -> None:
    """Delete a dataset that no run uses. Your own files are not touched."""
    with options.connect() as client:
        client.api.http.send("DELETE", f"/datasets/{client.api.dataset(name).id}")
    print_result(as_json, {"deleted": name}, f"Deleted the dataset {name}.")


def _show(dataset: DatasetInfo, as_json: bool) -> None:
    if as_json:
        print_json(dataset)
        return
    manifest, about = dataset.manifest, dataset.manifest.about
    print_fields(
        {
            "name": dataset.name,
            "kind": manifest.kind,
            "items": manifest.contents(),
            "slides": len(manifest.slides) or None,
            "splits": ", ".join(f"{split} {count:,}" for split, count in manifest.splits.items()),
            "groups": manifest.groups or None,
            "sites": about.sites or None,
            "µm/px": manifest.mpp,
            "packed from": about.origin and about.origin.path,
        }
    )
    if manifest.classes:
        say()
        print_table(["class", "items"], manifest.classes.items())
    for kind, remarks in (("Note", about.notes), ("Warning", about.warnings)):
        for remark in remarks:
            if remark not in TerminalReporter.said:
                say(f"{kind}: {remark}", "yellow")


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
    config: options.Config = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="Save thumbnails and coordinates here."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Cut slides into tiles to pre-train on. A sixth of the slides is held out."""
    from histopick.client.slides import Tiler, tile_for_training
    from histopick.datasets.slide import find_slides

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
        manifest, tiled = tile_for_training(tiler, dataset, files, settings)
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
