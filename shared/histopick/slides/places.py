"""Where each tile of a slide lies: as a table, and in pictures for a person to check."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from histopick._utils.arrays import Array
from histopick.datasets import packed
from histopick.datasets.images import read_image
from histopick.tables.writing import as_text

COLOURS = [(0, 114, 178), (230, 159, 0), (0, 158, 115), (204, 121, 167), (213, 94, 0), (0, 0, 0)]


class Place(NamedTuple):
    x: int  # these three in pixels of the slide's finest level
    y: int
    side: int
    mpp: float
    label: str = ""


def places_to_csv(places: Iterable[Place]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [Place._fields, *((*place[:-1], as_text(place.label)) for place in places)]
    )
    return text.getvalue().encode()


def places_from_csv(content: bytes) -> list[Place]:
    _, *rows = csv.reader(io.StringIO(content.decode()))
    return [
        Place(
            int(x),
            int(y),
            int(side),
            float(mpp),
            label[1:] if as_text(label[1:]) == label else label,
        )
        for x, y, side, mpp, label in rows
    ]


def thumbnail(overview: Array, scale: int, mask: Array, places: list[Place]) -> bytes:
    """Draw the slide with its glass greyed. A frame's colour shows a tile's class, or its µm/px."""
    picture = np.where(mask[..., None], overview, overview // 4 * 3)
    for number, (label, mpp) in enumerate(sorted({(place.label, place.mpp) for place in places})):
        colour = COLOURS[number % len(COLOURS)]
        taken = [place for place in places if (place.label, place.mpp) == (label, mpp)]
        for place in taken:
            cv2.rectangle(picture, *_corners(place, scale), colour, 1 + (place.side > 32 * scale))
        _write(picture, f"{len(taken)} {label or 'tiles'} at {mpp:g} um/px", number, colour)
    return packed.encode(picture)


def heat_map(file: Path, scale: int, places: list[Place], weights: Array, caption: str) -> bytes:
    """Draw a thumbnail with each tile coloured by its weight, from dark purple to yellow."""
    picture = read_image(file)
    levels = np.full(picture.shape[:2], -1.0)
    for row in weights.argsort():  # where tiles of two sizes overlap, the heavier shows
        cv2.rectangle(
            levels, *_corners(places[row], scale), [float(weights[row] / weights.max())], -1
        )
    colours = cv2.applyColorMap((255 * levels.clip(min=0)).astype(np.uint8), cv2.COLORMAP_VIRIDIS)
    tinted = cv2.addWeighted(picture, 0.4, cv2.cvtColor(colours, cv2.COLOR_BGR2RGB), 0.6, 0)
    canvas = np.pad(
        np.where(levels[..., None] < 0, picture, tinted),
        [(40, 0), (0, 0), (0, 0)],
        constant_values=255,
    )
    _write(canvas, caption, 0, (0, 0, 0))
    return packed.encode(canvas)


def _corners(place: Place, scale: int) -> tuple[tuple[int, int], tuple[int, int]]:
    x, y, side, *_ = place
    return (x // scale, y // scale), ((x + side) // scale, (y + side) // scale)


def _write(picture: Array, text: str, line: int, colour: tuple[int, int, int]) -> None:
    cv2.putText(picture, text, (10, 30 + 32 * line), cv2.FONT_HERSHEY_DUPLEX, 0.9, colour, 2)
