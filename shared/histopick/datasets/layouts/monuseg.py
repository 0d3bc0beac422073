"""MoNuSeg: `Tissue Images/` beside `Annotations/` for training, and a flat folder for testing."""

from pathlib import Path

from histopick._utils.files import entries, subfolders
from histopick.datasets.layouts.pairs import paired
from histopick.datasets.listing import Item, Listing, child, unwrapped
from histopick.errors import InputError
from histopick.schemas.datasets import Split

MONUSEG_MPP = 0.25


def read(source: Path) -> Listing | None:
    top = unwrapped(source)
    parts: dict[Path, Split | None] = {}
    for folder in subfolders(top):
        name = folder.name.lower()
        if "monuseg" in name and ("train" in name or "test" in name):
            parts[unwrapped(folder)] = "train" if "train" in name else "test"
    notes = []
    if not parts:
        if not (
            child(top, "tissue images")
            or (
                "monuseg" in top.name.lower()
                and any(path.suffix == ".xml" for path in entries(top))
            )
        ):
            return None
        parts = {top: None}
        notes.append(
            f"{top} is one half of MoNuSeg. To use the official split, give the folder that holds "
            "both halves."
        )
    elif len(set(parts.values())) < 2:
        raise InputError(f"{top} needs both MoNuSeg's training folder and its test folder.")
    items: list[Item] = []
    for part, split in parts.items():
        images, outlines = (child(part, name) or part for name in ("tissue images", "annotations"))
        items += paired(source, images, outlines, (".xml",), split)
    return Listing(source, source, "nuclei", items, MONUSEG_MPP, notes)
