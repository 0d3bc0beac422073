"""Pictures of a slide, for a person to check."""

from pathlib import Path

import cv2
import numpy as np

from histopick._utils.arrays import Array
from histopick.datasets import jpeg
from histopick.datasets.images import read_image
from histopick.slides.places import Place

COLOURS = [(0, 114, 178), (230, 159, 0), (0, 158, 115), (204, 121, 167), (213, 94, 0), (0, 0, 0)]


def thumbnail(overview: Array, scale: int, mask: Array, places: list[Place]) -> bytes:
    """Draw the slide with its glass greyed. A frame's colour shows a tile's class, or its µm/px."""
    picture = np.where(mask[..., None], overview, overview // 4 * 3)
    for number, (label, mpp) in enumerate(sorted({(place.label, place.mpp) for place in places})):
        colour = COLOURS[number % len(COLOURS)]
        taken = [place for place in places if (place.label, place.mpp) == (label, mpp)]
        for place in taken:
            cv2.rectangle(picture, *_corners(place, scale), colour, 1 + (place.side > 32 * scale))
        _write(picture, f"{len(taken)} {label or 'tiles'} at {mpp:g} um/px", number, colour)
    return jpeg.encode(picture)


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
    return jpeg.encode(canvas)


def _corners(place: Place, scale: int) -> tuple[tuple[int, int], tuple[int, int]]:
    x, y, side, *_ = place
    return (x // scale, y // scale), ((x + side) // scale, (y + side) // scale)


def _write(picture: Array, text: str, line: int, colour: tuple[int, int, int]) -> None:
    cv2.putText(picture, text, (10, 30 + 32 * line), cv2.FONT_HERSHEY_DUPLEX, 0.9, colour, 2)
