"""Image files as a viewer shows them: upright, in 8-bit RGB."""

import io
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from warnings import filterwarnings

import cv2
import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from histopick._utils.archives import ArchivePath, on_disk
from histopick._utils.arrays import Array
from histopick._utils.environment import check_limit, limits
from histopick.datasets.listing import Content
from histopick.errors import InputError
from histopick.schemas.datasets import TILE_SIZE

_MICROMETRES = {2: 25_400, 3: 10_000, 4: 1_000, 5: 1}  # by `ResolutionUnit`
_IN_DESCRIPTION = re.compile(
    r'PhysicalSizeX="([\d.]+)"(?![^>]*PhysicalSizeXUnit="[nmc]?m")|MPP = ([\d.]+)'  # OME; Aperio
)
_PHOTOMETRIC = tifffile.PHOTOMETRIC
Raw = Image.Image | Array  # an array for what is deeper than 8 bits, or was never a file
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")
_DEPTHS = (8, 10, 12, 14, 16)  # of cameras, in bits
HEADER_BYTES = 2**24
MOST_BYTES_A_PIXEL = 16
BRIGHT_QUANTILE = 0.99
# Pillow's own guards would otherwise refuse images that are within our limit, and PNGs that carry
# a scanner's colour profile.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits().max_image_pixels)
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY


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


filterwarnings("ignore", category=Image.DecompressionBombWarning)  # we refuse those


class CorruptImageError(InputError):
    pass


def read_image(path: Path) -> Array:
    raw = read_raw(path, None, [])
    return np.asarray(rgb(raw, lambda: brightest(raw), []))


def read_raw(path: Path, content: Content | None, notes: list[str]) -> Raw:
    """Read an image's own samples. With `content`, the path only names the image."""
    if isinstance(content, np.ndarray):
        return content
    with _readable(path):
        if content is None and isinstance(path, ArchivePath):
            check_limit("max_image_pixels", path.stat().st_size // MOST_BYTES_A_PIXEL, path)
            content = _from_archive(path)
        with path.open("rb") if content is None else io.BytesIO(content) as file:
            return _from_file(file, path, notes)


def _from_archive(path: ArchivePath) -> bytes:
    """Read a member, but of a large one only if it begins as an image of a size that is allowed."""
    with path.opened() as file:
        start = file.read(HEADER_BYTES)
        is_tiff = start.startswith((b"II", b"MM"))  # whose header may lie at its end
        if len(start) == HEADER_BYTES and not is_tiff:
            with Image.open(io.BytesIO(start)) as image:
                check_limit("max_image_pixels", pixels := image.width * image.height, path)
            return start + file.read(pixels * MOST_BYTES_A_PIXEL)
        return start + file.read()


def brightest(raw: Raw) -> float:
    """Return the top value, without hot pixels, of an image deeper than 8 bits, and otherwise 0."""
    if isinstance(raw, Image.Image) or raw.dtype in (np.uint8, bool):
        return 0
    samples = np.nan_to_num(raw[..., :3] if raw.ndim == 3 else raw)
    return float(np.quantile(samples, BRIGHT_QUANTILE, method="lower"))


def rgb(raw: Raw, brightest_of_all: Callable[[], float], warnings: list[str]) -> Image.Image:
    """Convert to RGB. Deep samples are scaled alike in a whole dataset, by its brightest."""
    if not isinstance(raw, Image.Image):
        deep = raw.dtype not in (np.uint8, bool)
        raw = Image.fromarray(_in_8_bits(raw, brightest_of_all(), warnings) if deep else raw)
    if raw.has_transparency_data:  # where a scanner saw nothing, there is white glass
        raw = Image.alpha_composite(Image.new("RGBA", raw.size, "white"), raw.convert("RGBA"))
    return raw if raw.mode == "RGB" else raw.convert("RGB")


def as_tile(image: Image.Image) -> Array:
    """Make a (224, 224, 3) tile, by a bicubic resize of the short side and a centre crop."""
    width, height = image.size
    scale = TILE_SIZE / min(width, height)
    resized = (round(width * scale), round(height * scale))
    left, top = ((side - TILE_SIZE) // 2 for side in resized)
    x, y = width / resized[0], height / resized[1]
    # Resizing only the cropped box keeps a long, thin image from growing huge.
    right, bottom = min(width, (left + TILE_SIZE) * x), min(height, (top + TILE_SIZE) * y)
    box = (left * x, top * y, right, bottom)
    return np.asarray(image.resize((TILE_SIZE,) * 2, Image.Resampling.BICUBIC, box))


def as_evas_tile(image: Image.Image) -> Array:
    """Make a tile with torchvision's bilinear resize of a tensor, which rounds unlike Pillow's."""
    if image.size == (TILE_SIZE, TILE_SIZE):
        return np.asarray(image)
    from torchvision.transforms.v2 import functional  # brings torch

    check_limit("max_image_pixels", TILE_SIZE**2 * max(image.size) // min(image.size), "An image")
    resized = functional.resize(functional.to_image(np.array(image)), [TILE_SIZE])
    return np.asarray(functional.center_crop(resized, [TILE_SIZE]).permute(1, 2, 0))


def as_bag(image: Image.Image) -> Array:
    """Cut a centred grid of (n, 224, 224, 3) tiles, row by row. A smaller image is one tile."""
    (columns, left), (rows, top) = (divmod(side, TILE_SIZE) for side in image.size)
    if not (rows and columns):
        return as_tile(image)[None]
    grid = np.asarray(image)[top // 2 :, left // 2 :][: rows * TILE_SIZE, : columns * TILE_SIZE]
    tiles = grid.reshape(rows, TILE_SIZE, columns, TILE_SIZE, 3).swapaxes(1, 2)
    return tiles.reshape(-1, TILE_SIZE, TILE_SIZE, 3)


def _from_file(file: IO[bytes], path: Path, notes: list[str]) -> Raw:
    start = file.read(25)
    try:
        image: Any = Image.open(file, formats=_FORMATS)
        check_limit("max_image_pixels", image.width * image.height, path)
    except UnidentifiedImageError:
        if not start.startswith((b"II", b"MM")):
            raise ValueError("it is no PNG, JPEG, TIFF, BMP or WebP") from None
        image = None
    if image is None or image.format == "TIFF":
        is_plain = image is not None and max(image.tag_v2.get(258, [1])) <= 8  # bits a sample
        if not is_plain or image.is_animated or image.tag_v2.get(277, 1) > len(image.getbands()):
            file.seek(0)
            if (pixels := read_tiff(file, path, notes, is_plain=is_plain)) is not None:
                return pixels
    image.load()  # which turns a TIFF upright
    if (orientation := image.getexif().get(ExifTags.Base.Orientation, 1)) in range(2, 9):
        notes.append("images are turned as their EXIF orientation says, as a viewer would.")
    if image.format == "PNG" and start[24] == 16:  # Pillow would keep only a colour's high byte
        file.seek(0)
        deep = np.asarray(cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED))
        return upright(
            deep[..., [2, 1, 0, 3][: deep.shape[2]]] if deep.ndim == 3 else deep, orientation
        )
    shown: Image.Image = ImageOps.exif_transpose(image) if orientation != 1 else image
    return shown


def _in_8_bits(pixels: Array, brightest_of_all: float, warnings: list[str]) -> Array:
    if pixels.dtype.kind != "u" and np.nanmin(pixels) < -0.05 * brightest_of_all:
        raise InputError("Its images have negative values, so they were standardised. Give pixels.")
    bits = next((bits for bits in _DEPTHS if brightest_of_all <= 2**bits), _DEPTHS[-1])
    is_unit = pixels.dtype.kind == "f" and brightest_of_all <= 1.5
    white = 256 / 255 if is_unit else 2**bits
    if is_unit or bits != 16 or pixels.dtype != np.uint16:
        scale = "0 to 1" if is_unit else f"{bits} bits"
        warnings.append(
            f"its {pixels.dtype.name} images are taken to span {scale}, judging by their pixel "
            "values. If that is wrong, save them in 8 bits."
        )
    if brightest(pixels) > white:
        warnings.append(
            "some of its images are brighter than the range that its first images suggested, and "
            "are clipped."
        )
    scaled = np.nan_to_num(pixels.astype(np.float32)) * (256 / white) + (0.5 if is_unit else 0)
    return np.asarray(scaled.clip(0, 255).astype(np.uint8))


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        check_limit("max_image_pixels", limits().max_image_pixels + 1, path)
    except InputError:
        raise
    except Exception as error:  # a decoder may raise nearly any type on a damaged file
        raise CorruptImageError(
            f"{path} is not a readable image ({error}). "
            "Replace or remove it, or pass --skip-corrupt."
        ) from None
