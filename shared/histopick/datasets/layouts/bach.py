"""BACH: four class folders of large photographs, under `Photos/`."""

from dataclasses import replace
from pathlib import Path

from histopick._utils.files import entries
from histopick.datasets.layouts import class_folders
from histopick.datasets.listing import Listing, child, unwrapped
from histopick.tables.names import words

BACH_MPP = 0.42
CLASSES = {"benign", "insitu", "invasive", "normal"}


def read(source: Path) -> Listing | None:
    top = unwrapped(source)
    photos = child(top, "photos") or top  # the archive has `WSI/` beside it
    if {"".join(words(path.name)) for path in entries(photos) if path.is_dir()} != CLASSES:
        return None
    listing = class_folders.read(photos)
    return listing and replace(listing, source=source, kind="bags", mpp=BACH_MPP)
