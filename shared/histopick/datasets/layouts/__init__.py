"""The layouts of users' datasets. To add one, write a function that reads it, and list it here."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from histopick._utils import archives
from histopick._utils.files import entries, walk
from histopick._utils.text import truncated_list
from histopick.datasets import public
from histopick.datasets.columns import has_outcomes, label_among
from histopick.datasets.layouts import (
    class_folders,
    hdf5,
    manifest,
    nuclei,
    parquet,
    slide_tiles,
    webdataset,
)
from histopick.datasets.layouts.contents import HDF5_SUFFIXES, TABLE_SUFFIXES, Contents
from histopick.datasets.listing import Item, Listing, images_below
from histopick.datasets.slide import SLIDE_SUFFIXES
from histopick.datasets.split_names import split_in
from histopick.errors import InputError
from histopick.schemas.datasets import FOR_MEASUREMENTS, StatedColumns

FEW_IMAGES = 5  # beside a container, they are its README's

# Each gives None for what is not its kind. The first to give a listing wins.
CONTAINER_LAYOUTS: tuple[Callable[[Contents, bool], Listing | None], ...] = (
    parquet.read,
    hdf5.read,
    webdataset.read,
)
FOLDER_LAYOUTS: tuple[Callable[[Path], Listing | None], ...] = (
    *nuclei.READERS,
    class_folders.read_bach,
    class_folders.read,
)


def read_dataset(
    path: Path,
    *,
    labelled: bool = True,
    stated: StatedColumns | None = None,
    needs_classes: bool | None = False,
    for_eva: bool = False,
) -> Listing:
    """Recognise the layout. Without `labelled`, a folder is just the images below it.

    Unless `needs_classes` is false, the one column that can be the label is taken for it. If
    several can, that is refused, or only warned of if it is None. `for_eva` takes the images of
    BACH and BreakHis as eva does.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist. Give a folder of tiles or a manifest table.")
    contents = replace(Contents.of(path, stated), for_eva=for_eva)
    listing = _read(contents, labelled)
    if needs_classes is not False and listing.kind == "tiles" and listing.columns:
        warnings: list[str] = []
        if label := label_among(path, listing.items, warnings, is_needed=bool(needs_classes)):
            contents = replace(contents, stated=contents.stated | {"label": [label]})
        listing = _read(contents, labelled)  # its items can be read only once
        listing.warnings.extend(warnings)
        listing.notes.extend([f"{path.name}: only `{label}` can be its label."] if label else [])
    if labelled and listing.kind == "tiles" and not has_outcomes(listing.columns):
        has_columns = bool({*listing.columns.values()} - {"image", "split", "group", "site"})
        (listing.warnings if has_columns else listing.notes).append(
            f"{path.name} is taken as unlabelled. "
            + (
                f"If a column holds its classes, give --column label=NAME. {FOR_MEASUREMENTS}"
                if has_columns
                else "Any labels that it has are not in a form that is read; see docs/datasets.md."
            )
        )
    return replace(
        listing, source=path, is_labelled=labelled, stated=contents.stated, for_eva=for_eva
    )


def _read(contents: Contents, labelled: bool) -> Listing:
    path, listing = contents.source, slide_tiles.read(contents)
    for read in CONTAINER_LAYOUTS if contents.images <= FEW_IMAGES else ():
        listing = listing or read(contents, labelled)
    is_packed = contents.ending(*archives.SUFFIXES) and contents.images <= 1  # a cover picture
    if not listing and is_packed and not isinstance(path, archives.ArchivePath):
        listing = _read(
            replace(Contents.of(_unpacked(path), contents.stated), for_eva=contents.for_eva),
            labelled,
        )
        # Unlabelled tar files are read as shards, which needs no table of all their members.
        shards = (
            listing.kind == "tiles" and not listing.columns and webdataset.read(contents, False)
        )
        return replace(shards, warnings=listing.warnings) if shards else listing
    if not listing and path.is_file():
        return manifest.read_table(path, path, contents.stated, labelled=labelled)
    if not listing:
        listing = _read_folder(contents, labelled)
        if listing.kind == "tiles" and not (contents.images or isinstance(listing.items, list)):
            _explain_lack_of_images(contents)
        if unused := contents.ending(*archives.SUFFIXES, *HDF5_SUFFIXES):
            listing.notes.append(
                f"{path}: {truncated_list(unused)} lies among images, and is not read."
            )
    tables = [n for n in contents.ending(*TABLE_SUFFIXES) if not listing.columns]
    if labelled and tables and not listing.has_a_published_split:
        class_folders.require_no_numbered_folders(listing, tables[0])
        (listing.warnings if listing.kind == "tiles" else listing.notes).append(
            f"{path}: {truncated_list(tables)} is not read. If it holds labels, splits or "
            "patients, save it as manifest.csv."
        )
    return listing


def _read_folder(contents: Contents, labelled: bool) -> Listing:
    path, stated = contents.source, contents.stated
    listing = manifest.read(path, stated, labelled=labelled)
    listing = listing or (manifest.read_mhist(path, stated) if labelled else None)
    by_names = [public.GLEASON, *([public.BACH, public.BREAKHIS] if contents.for_eva else [])]
    for dataset in by_names if labelled else ():
        listing = listing or class_folders.read_named(path, dataset)
    for read in FOLDER_LAYOUTS if labelled else ():
        listing = listing or read(path)
    if listing:
        return listing
    pictures = (name for name in images_below(path, path) if not _is_mask(name))
    return Listing(path, path, "tiles", map(Item, pictures))


def _unpacked(path: Path) -> Path:
    """Open an archive. One of a single folder gives that folder, for the same names and splits."""
    parts = [path] if path.is_file() else [path / name for name in walk(path)]
    root = archives.mounted(path, parts, _folder_for)
    return top[0] if len(top := entries(root)) == 1 and top[0].is_dir() else root


def _folder_for(archive: Path, members: list[str]) -> str:
    """Return an archive's own name, if that is a split or a class that its paths do not repeat."""
    stem, tops = archive.name.partition(".")[0], {name.rpartition("/")[0] for name in members}
    has_a_split = split_in(stem) and not any(split_in(top.partition("/")[0]) for top in tops)
    return stem if has_a_split or (tops == {""} and archive.suffix.lower() == ".zip") else ""


def _explain_lack_of_images(contents: Contents) -> None:
    if compressed := contents.ending(".h5.gz"):
        raise InputError(f"{contents.root / compressed[0]} is compressed. Run gunzip on each file.")
    if slides := contents.ending(*SLIDE_SUFFIXES):
        raise InputError(
            f"{contents.source} holds slides, such as {slides[0]}, and no tiles. Use `histopick "
            "tile`, or put a table of labels, outlines or coordinates beside them. Slides are not "
            "read within an archive."
        )


def _is_mask(name: str) -> bool:
    return "masks" in name.lower().split("/")[:-1]
