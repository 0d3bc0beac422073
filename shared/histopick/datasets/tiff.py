"""TIFF as microscopes write it: deep samples, channels as pages, and a scale in several places."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import tifffile

from histopick._utils.archives import on_disk
from histopick._utils.arrays import Array
from histopick._utils.environment import check_limit
from histopick.errors import InputError

_MICROMETRES = {2: 25_400, 3: 10_000, 4: 1_000, 5: 1}  # by `ResolutionUnit`
_IN_DESCRIPTION = re.compile(
    r'PhysicalSizeX="([\d.]+)"(?![^>]*PhysicalSizeXUnit="[nmc]?m")|MPP = ([\d.]+)'  # OME; Aperio
)
_PHOTOMETRIC = tifffile.PHOTOMETRIC


def read_tiff(file: IO[bytes], path: Path, notes: list[str], *, is_plain: bool) -> Array | None:
    """Read (height, width) pixels, perhaps with channels, unless it `is_plain` and of one page."""
    with tifffile.TiffFile(file) as tiff:
        first, page = tiff.series[0], tiff.pages.first
        series = [each for each in tiff.series if each.shape == first.shape]
        axes, shape = f"I{first.axes}", (len(series), *first.shape)
        layers = {a: n for a, n in zip(axes, shape, strict=True) if a not in "YX" and n > 1}
        if is_plain and layers.keys() <= {"S"}:
            return None
        check_limit("max_image_pixels", page.imagewidth * page.imagelength, path)
        count, tables = math.prod(layers.values()), (tiff.imagej_metadata or {}).get("LUTs")
        is_coloured = "C" in layers and tables is not None and len(tables) == count
        is_rgb = count == 3 or (
            count == 4 and "S" in layers and page.photometric == _PHOTOMETRIC.RGB
        )
        if layers and (len(layers) > 1 or {"Z", "T"} & {*layers} or not (is_rgb or is_coloured)):
            pages = count // layers.get("S", 1) if len(layers) > 1 else count
            raise InputError(
                f"{path} has {pages} pages or channels, which make "
                "no one RGB image. Save the plane and the channels that you mean."
            )
        pixels = np.stack([each.asarray() for each in series])
        pixels = np.moveaxis(pixels, (axes.index("Y"), axes.index("X")), (0, 1))
        pixels = pixels.reshape(*pixels.shape[:2], *layers.values())
        if page.photometric == _PHOTOMETRIC.MINISWHITE and pixels.dtype.kind == "u":
            pixels = ~pixels
        elif page.photometric == _PHOTOMETRIC.PALETTE and not layers and page.colormap is not None:
            pixels = page.colormap.T[pixels]
        if is_coloured:
            pixels = _composite(pixels, tables)
        elif layers and "S" not in layers:
            notes.append("a TIFF's three grey pages are taken as red, green and blue.")
        return upright(pixels, page.tags.valueof("Orientation", 1))


def is_inverted(path: Path) -> bool:
    """Tell whether `read_tiff` turns its values round."""
    with suppress(ValueError), tifffile.TiffFile(on_disk(path)) as tiff:
        page = tiff.pages.first
        return page.photometric == _PHOTOMETRIC.MINISWHITE and np.dtype(page.dtype).kind == "u"
    return False


def upright(pixels: Array, orientation: int) -> Array:
    """Undo one of the eight ways, as TIFF and EXIF number them, in which an image may be stored."""
    pixels = pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels
    pixels = pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
    return pixels[:, ::-1] if orientation in (2, 3, 6, 7) else pixels


def stated_mpp(path: Path) -> float | None:
    with suppress(ValueError, OSError, ZeroDivisionError), tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        if match := _IN_DESCRIPTION.search(page.description):
            return float(match[1] or match[2])
        unit = str((tiff.imagej_metadata or {}).get("unit"))
        is_in_micrometres = unit in ("um", "micron", "microns", "µm", r"\u00B5m")
        length = 1 if is_in_micrometres else _MICROMETRES.get(page.resolutionunit)
        if length and "XResolution" in page.tags:
            return float(length / page.resolution[0])
    return None


def _composite(channels: Array, tables: Any) -> Array:
    """Add up the channels as ImageJ does, each in the colour of its lookup table."""
    colours = np.array([table[:, -1] for table in tables]) / 255
    most = np.iinfo(channels.dtype).max if channels.dtype.kind in "ui" else None
    mixed: Array = (channels @ colours).clip(0, most).astype(channels.dtype)
    return mixed
