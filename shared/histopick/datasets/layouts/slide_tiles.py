"""Slides beside the coordinates of CLAM or TRIDENT, as unlabelled tiles."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from histopick._utils.archives import ArchivePath
from histopick._utils.arrays import Array
from histopick._utils.text import truncated_list
from histopick.datasets.layouts import manifest
from histopick.datasets.layouts.contents import HDF5_SUFFIXES, Contents, Spooled
from histopick.datasets.listing import Item, Listing
from histopick.datasets.slide import coordinate_files, find_slides, open_slide, read_coordinates
from histopick.schemas.datasets import TILE_SIZE

FEW_WITHOUT = 3  # TIFF slides that have no coordinates


def read(contents: Contents) -> Listing | None:
    root, files = contents.root, contents.ending(*HDF5_SUFFIXES)
    if not files or contents.source.is_file() or isinstance(root, ArchivePath):
        return None
    slides = find_slides([root], may_be_none=True)
    paired = {s: [root / f for f in own] for s, own in coordinate_files(slides, files).items()}
    # A TIFF slide counts as an image, as does its picture in CLAM's masks/. Any more are tiles.
    if contents.images > 2 * len(paired) + FEW_WITHOUT or manifest.read(
        root, contents.stated, labelled=False
    ):
        return None
    if not any(map(read_coordinates, paired.values())):
        return None
    bare = [name for name in slides if name not in paired]

    def items() -> Iterator[Item]:
        for name, own in paired.items():
            if (found := read_coordinates(own)) is None:
                bare.append(name)
                continue
            with open_slide(slides[name], name) as slide:
                side = slide.side_of(found)
            for row, (x, y) in enumerate(dict.fromkeys(found.corners)):
                yield Item(name, group=name, row=row, part=f"{side}/{x}_{y}")
        if bare:
            notes.append(
                f"{truncated_list(bare, 10)}: these slides have no coordinates, and are not used."
            )

    notes = [f"{root.name}: its tiles are cut from its slides, where their .h5 files say."]
    reader = partial(Spooled, partial(_tiles, root))
    return Listing(root, root, "tiles", items(), None, notes, reader=reader)


def _tiles(root: Path, items: list[Item]) -> Iterator[Array]:
    with open_slide(root / items[0].path, items[0].path) as slide:
        for item in items:
            side, x, y = map(int, str(item.part).replace("/", "_").split("_"))
            yield slide.read(
                (x, y, side, side), (TILE_SIZE,) * 2, slide.level_for(side / TILE_SIZE)
            )
