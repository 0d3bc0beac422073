"""Image files as a viewer shows them: upright, in 8-bit RGB."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from warnings import filterwarnings

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from histopick._utils.archives import ArchivePath
from histopick._utils.arrays import Array
from histopick._utils.environment import check_limit, limits
from histopick.datasets.listing import Content
from histopick.datasets.tiff import read_tiff, upright
from histopick.errors import InputError
from histopick.schemas.datasets import TILE_SIZE

Raw = Image.Image | Array  # an array for what is deeper than 8 bits, or was never a file

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")
_DEPTHS = (8, 10, 12, 14, 16)  # of cameras, in bits
MOST_BYTES_A_PIXEL = 16
BRIGHT_QUANTILE = 0.99

# Pillow's own guards would otherwise refuse images that are within our limit, and PNGs that carry
# a scanner's colour profile.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits().max_image_pixels)
filterwarnings("ignore", category=Image.DecompressionBombWarning)  # we refuse those
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY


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
            content = path.read_bytes()
        with path.open("rb") if content is None else io.BytesIO(content) as file:
            return _from_file(file, path, notes)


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
