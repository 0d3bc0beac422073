"""Nuclei as `images/` beside `masks/` or `labels/`, perhaps within a folder per split or fold."""

from collections.abc import Mapping
from pathlib import Path

from histopick.datasets.layouts.pairs import paired
from histopick.datasets.layouts.pannuke import PANNUKE_MPP
from histopick.datasets.listing import Item, Listing, child, unwrapped
from histopick.datasets.split_names import split_folders
from histopick.errors import InputError
from histopick.schemas.datasets import Split

# JPEG would blur the labels.
MASK_SUFFIXES = (".png", ".tif", ".tiff", ".bmp", ".npy", ".npz", ".mat", ".xml")
OF_NUCLEI = (".mat", ".xml")
CELLVIT_FOLDS = ["fold0", "fold1", "fold2"]


def read(source: Path) -> Listing | None:
    top, notes = unwrapped(source), list[str]()
    parts: Mapping[Path, Split | None] = split_folders(top, notes) or {top: None}
    found = {part: (child(part, "images"), child(part, "masks", "labels")) for part in parts}
    if not any(images and masks for images, masks in found.values()):
        return None
    items: list[Item] = []
    for part, (images, masks) in found.items():
        if not (images and masks):
            raise InputError(f"{part} needs both images/ and masks/, as the other splits have.")
        items += paired(source, images, masks, MASK_SUFFIXES, parts[part])
    if [part.name for part in parts] == CELLVIT_FOLDS and child(top, "dataset_config.yaml"):
        notes.append(f"{top} is taken as PanNuke, as CellViT prepares it.")
        return Listing(source, source, "nuclei", items, PANNUKE_MPP, notes, layout="pannuke")
    are_plain = not any(str(item.mask).lower().endswith(OF_NUCLEI) for item in items)
    return Listing(source, source, "nuclei", items, None, notes, may_have_class_masks=are_plain)
