"""`histopick dataset`"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from histopick.errors import InputError
from histopick.evaluation.config import evaluation_config, resolve
from histopick.schemas.common import Named
from histopick.schemas.datasets import DatasetInfo
from histopick.schemas.settings import RankSettings
from histopick.schemas.teams import Sharing
from histopick_cli import options, suite_flags
from histopick_cli.terminal import (
    TerminalReporter,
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
    config: suite_flags.Config = None,
    group_regex: options.GroupRegex = None,
    no_groups: options.NoGroups = False,
    skip_corrupt: options.SkipCorrupt = False,
    as_json: options.Json = False,
) -> None:
    """Decode a dataset once, and keep it under a name that other commands take."""
    from histopick.client.slide_sets import SlidePacker
    from histopick.datasets import audit
    from histopick.datasets.layouts import read_dataset
    from histopick.datasets.packing import Packer
    from histopick.slides.labelled import read_slide_set

    Named.checked({"name": name})  # before the packing
    if no_groups and group_regex:
        raise InputError("Give --group-regex or --no-groups, and not both.")
    if mpp is not None and not 0 < mpp < float("inf"):
        raise InputError(f"--mpp must be above 0, and is {mpp}.")
    if not unlabelled and (slides := read_slide_set(path.absolute(), None)):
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
    listing = read_dataset(path.absolute(), labelled=not unlabelled)
    if class_masks and not listing.may_have_class_masks:
        raise InputError(f"--class-masks is for images/ beside masks/, which {path} does not hold.")
    listing = listing.as_kind(["masks"] if class_masks else ["bags"] if large_images else [])
    listing = replace(listing, mpp=mpp or listing.mpp)
    is_bare = listing.kind == "tiles" and "unused" not in listing.columns.values()
    sample = listing.sample(max_tiles or (RankSettings().tiles if is_bare else None))
    sample = replace(_grouped(sample, group_regex), no_groups=no_groups)
    with options.connect() as client:
        api = client.api
        for remark in [
            *audit.notes_on(sample),
            *sample.separated.notes,
            *audit.warnings_on(sample),
        ]:
            api.reporter.note_once(remark)  # before the packing
        manifest = Packer(api.transfers, api.memo, api.reporter, skip_corrupt).pack(sample)
        return _show(api.create_dataset(name, manifest), as_json)


def _grouped(data: Groupable, pattern: str | None) -> Groupable:
    if (grouped := data.grouped_by(pattern) if pattern else data) is None:
        raise InputError("--group-regex matches no file of the dataset.")
    return grouped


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
    from histopick.client.changes import changed_since_packing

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
