"""The user's own images: bitmaps for MISO-1, or labelled masks or tissue for MISO-2."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from histopick._utils.archives import ArchivePath
from histopick._utils.arrays import Array
from histopick._utils.environment import check_limit
from histopick._utils.text import truncated_list
from histopick.datasets.images import read_image
from histopick.datasets.layouts import read_dataset
from histopick.datasets.listing import Item, index_of
from histopick.datasets.splits import Partition, partition
from histopick.errors import InputError
from histopick.schemas.miso import MisoSettings

TEST_SHARE = 0.2
GREY_TOLERANCE = 16  # levels between channels, which a JPEG of a grey image may show


class Source(NamedTuple):
    name: str
    path: Path
    label: str | None = None
    subject: str | None = None


def find_sources(
    settings: MisoSettings, folder: Path | None, group_regex: str | None
) -> list[Source]:
    is_labelled, sources = settings.scenario == "MISO-2", []
    if folder:
        sample = read_dataset(folder, labelled=is_labelled).sample(None)
        if (grouped := sample.grouped_by(group_regex) if group_regex else sample) is None:
            raise InputError(f"--group-regex matches no file of {folder}.")
        root = sample.listing.root
        if sample.listing.reader or isinstance(root, ArchivePath):
            raise InputError(f"MISO takes a folder of image files, and {folder} is a container.")
        subjects: Sequence[str | None] = grouped.separated.index.groups or [
            item.group for item in grouped.items
        ]
        sources = sorted(
            Source(item.path, root / item.path, item.label, subject)
            for item, subject in zip(grouped.items, subjects, strict=True)
        )
    check_sources(settings, sources)
    return sources


def check_sources(settings: MisoSettings, sources: list[Source]) -> None:
    if settings.scenario == "MISO-2":
        split_by_subject(sources, settings.seed)
    elif len(sources) == 1 and (settings.scenario == "MD" or settings.split_by_shape):
        raise InputError("MD, and a split by shape, need two or more bitmaps.")


def split_by_subject(sources: list[Source], seed: int) -> Partition:
    """Split the images by subject. One with no subject is its own."""
    classes = sorted({source.label or "(none)" for source in sources})
    if len(classes) != 2 or "(none)" in classes:
        raise InputError(
            f"MISO-2 needs images of two classes, and has {truncated_list(classes) or 'none'}. "
            "Give --images, with a folder for each class or a manifest."
        )
    index = index_of([Item(s.name, s.label, group=s.subject) for s in sources])
    try:
        parts = partition(index, seed, TEST_SHARE, None, "image")
    except InputError as error:
        raise InputError(f"MISO-2: {error}") from None
    if len(set(parts.labels[parts.test])) < 2:
        raise InputError("MISO-2: each class needs two or more subjects, so that both are tested.")
    return parts


def bitmap_mask(source: Source, settings: MisoSettings) -> Array:
    grey = cv2.cvtColor(read_image(source.path), cv2.COLOR_RGB2GRAY)
    factor = settings.enlarge or settings.fit // max(grey.shape)
    check_limit("max_image_pixels", grey.size * factor**2, f"{source.name}, once enlarged,")
    grey = cv2.resize(grey, None, fx=factor, fy=factor) if factor else _shrunk(grey, settings.fit)
    if bounds := settings.mask_bounds:
        mask = (grey > 255 * bounds[0]) & (grey < 255 * bounds[1])
    else:
        mask = grey > cv2.threshold(grey, 0, 255, cv2.THRESH_OTSU)[0]
    if mask.all() or not mask.any():
        raise InputError(
            f"{source.name} is blank: it shows no shape. Remove it, or set mask_bounds."
        )
    return mask


def tissue_pixels(source: Source, settings: MisoSettings) -> Array:
    """Find the tissue: a grey image is a mask, and in a colour one it is below Otsu's threshold."""
    image = read_image(source.path)
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    if np.ptp(image[::8, ::8], axis=2).max() > GREY_TOLERANCE:
        grey = cv2.threshold(grey, 0, 255, cv2.THRESH_OTSU | cv2.THRESH_BINARY_INV)[1]
    return _shrunk(grey * np.uint8(255) if grey.max() == 1 else grey, settings.fit)


def _shrunk(grey: Array, most: int) -> Array:
    scale = min(1, most / max(grey.shape))
    size = [max(1, round(side * scale)) for side in grey.shape[::-1]]
    return cv2.resize(grey, size, interpolation=cv2.INTER_AREA)
