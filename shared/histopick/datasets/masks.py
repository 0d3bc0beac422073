"""Label maps of nuclei, from a mask image, a file of numpy or MATLAB, or outlines."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree.ElementTree import Element

import h5py
import numpy as np
import scipy.io
from defusedxml import DefusedXmlException, ElementTree
from PIL import Image
from scipy import ndimage
from skimage.draw import polygon
from skimage.measure import label as connected_parts

from histopick._utils.archives import on_disk
from histopick._utils.arrays import Array
from histopick._utils.environment import check_limit
from histopick._utils.pickles import numeric_array, unpickle
from histopick._utils.text import truncated_list
from histopick.datasets.images import is_inverted, read_raw
from histopick.errors import InputError
from histopick.schemas.datasets import EXAMPLE

MAX_COORDINATE = 1e9
ASAP = "ASAP_Annotations"
LARGEST_NUCLEUS = 1000  # pixels that one may cover even if that is most of a small crop
INSTANCE_KEYS = ("inst_map", "instance_map", "instances", "inst")
SMALLEST_PIECE, FARTHEST_PIECE = 10, 4  # in pixels; and in widths of the nucleus that it is of


def read_outlines(path: Path) -> list[Array]:
    """Return each region's (vertices, 2) points, as x and y."""
    with annotations(path) as root:
        return [vertices_of(e) for e in root.iter("Annotation" if root.tag == ASAP else "Region")]


def vertices_of(region: Element) -> Array:
    in_order = sorted(region.iter("Coordinate"), key=lambda point: int(point.get("Order", 0)))
    vertices = [*region.iter("Vertex"), *in_order]
    # Both programs write decimal commas under some regional settings.
    numbers = [vertex.attrib[axis].replace(",", ".") for vertex in vertices for axis in "XY"]
    points = np.array([float(number) for number in numbers]).reshape(-1, 2)
    if not (np.abs(points) < MAX_COORDINATE).all():
        raise ValueError("a vertex is not a finite number")
    return points


@contextmanager
def annotations(path: Path) -> Iterator[Element]:
    check_limit("max_table_bytes", path.stat().st_size, path)
    try:
        root = ElementTree.fromstring(path.read_bytes())
        if root.tag not in ("Annotations", ASAP):
            raise ValueError(f"it begins with <{root.tag}>")
        yield root
    except DefusedXmlException:
        raise InputError(
            f"{path} declares XML entities, which are never expanded. Export it again."
        ) from None
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(
            f"{path} is not an Aperio XML file, nor one of ASAP's ({error}). Export it again."
        ) from None


def rasterise(outlines: list[Array], shape: tuple[int, ...]) -> tuple[Array, int]:
    """Draw a label map in which the first outline wins an overlap and count those with no pixel."""
    labels = np.zeros(shape[:2], np.int32)
    for label, points in reversed(list(enumerate(outlines, start=1))):
        if len(np.unique(points, axis=0)) >= 3:
            labels[polygon(points[:, 1], points[:, 0], labels.shape)] = label
    return labels, len(outlines) - int(np.count_nonzero(np.bincount(labels.ravel())[1:]))


def read_labels(path: Path, shape: tuple[int, ...], notes: list[str], warnings: list[str]) -> Array:
    """Read the labels for an image of this shape."""
    if path.suffix.lower() == ".xml":
        outlines = read_outlines(path)
        labels, lost = rasterise(outlines, shape)
        if outlines and lost == len(outlines):
            raise InputError(f"No outline of {path} covers a pixel of its image. Are they a pair?")
        _require_small_nuclei(path, labels)
        if lost:
            notes.append(
                f"{path.name}: left out {lost} of {len(outlines)} outlines, which have under three "
                "points, lie outside the image or are covered by others."
            )
        notes += [] if outlines else [f"{path.name} has no outlines."]
        return labels

    values = _whole_numbers(path, shape, notes)
    labels = renumbered(values)
    _require_small_nuclei(path, labels)
    parts = (pieces := connected_parts(labels)).max()
    has_wrapped = labels.max() == 255  # every value of a byte
    # One nucleus may lie in two pieces, but 255 alone is how binary masks are saved.
    if not has_wrapped and (
        parts > 2 * labels.max() or (labels.max() == 1 < parts and values.max() != 1)
    ):
        raise InputError(
            f"{path} looks like a binary or class mask: {labels.max()} label(s) cover {parts} "
            "separate areas. AJI needs a label of its own for each nucleus. For masks of classes, "
            "use the `semantic` method, or `dataset add --class-masks`."
        )
    if parts > labels.max() and (count := _separate_distant_pieces(labels, pieces)):
        warnings.append(
            "in its masks, distant nuclei share a label, so each was given its own. Check that "
            "the masks number nuclei, and not classes. A mask of 8 bits can number only 255 "
            f"nuclei, so save larger ones in 16 bits.{EXAMPLE}{count} nuclei of {path.name} did."
        )
    return labels


def read_classes(path: Path, shape: tuple[int, ...], notes: list[str]) -> Array:
    """Read each pixel's value or colour as it is, so that a class is the same in every image."""
    values = _whole_numbers(path, shape, notes)
    if values.min() < 0 or values.max() >= 2**32:
        raise InputError(
            f"{path} holds values from {values.min()} to {values.max()}. Count its classes from 0."
        )
    return values.astype(np.uint32)


def _whole_numbers(path: Path, shape: tuple[int, ...], notes: list[str]) -> Array:
    values = _read_values(path, notes)
    if values.shape != shape[:2]:
        raise InputError(
            f"{path} has the shape {values.shape}, and its image {shape[:2]}. "
            "Save a mask of one channel, at the size at which a viewer shows the image."
        )
    if values.dtype.kind not in "biuf" or (values % 1 != 0).any():
        raise InputError(f"{path} holds values that are not whole numbers, so they are no labels.")
    return values


def _separate_distant_pieces(labels: Array, pieces: Array) -> int:
    """Relabel the distant pieces of a nucleus in place, and return how many there were."""
    areas, boxes = np.bincount(pieces.ravel()), ndimage.find_objects(pieces)
    largest: dict[int, tuple[Array, float]] = {}  # the centre and the width of a label's piece
    count, last = 0, int(labels.max())
    for piece in 1 + np.argsort(-areas[1:], kind="stable"):
        box = boxes[piece - 1]
        inside = pieces[box] == piece
        centre = np.array([(side.start + side.stop) / 2 for side in box])
        main, width = largest.setdefault(labels[box][inside][0], (centre, areas[piece] ** 0.5))
        if areas[piece] >= SMALLEST_PIECE and np.hypot(*centre - main) > FARTHEST_PIECE * width:
            labels[box][inside] = last + (count := count + 1)
    return count


def _require_small_nuclei(path: Path, labels: Array) -> None:
    largest = np.bincount(labels.ravel())[1:].max(initial=0)
    if largest > max(labels.size / 2, LARGEST_NUCLEUS):
        raise InputError(
            f"In {path}, one nucleus covers {largest / labels.size:.0%} of the image. "
            "Make the background 0 or black, and remove any outline of a whole region."
        )


def renumbered(values: Array) -> Array:
    """Relabel as 1, 2, ... in the order of the values; 0 stays 0."""
    labels, inside = np.zeros(values.shape, np.int32), values != 0
    labels[inside] = np.unique(values[inside], return_inverse=True)[1] + 1
    return labels


def open_npy(path: Path) -> Array:
    """Map the array into memory, which also means that nothing is unpickled."""
    try:
        return np.lib.format.open_memmap(on_disk(path), mode="r")
    except ValueError as error:
        raise InputError(
            f"{path} is not a whole numpy array of numbers ({error}). Copy or save it again."
        ) from None


def _read_values(path: Path, notes: list[str]) -> Array:
    if path.suffix.lower() in (".npy", ".npz", ".mat"):
        try:
            values = _read_array(on_disk(path))
        except InputError:
            raise
        except Exception as error:  # each of these readers has its own
            raise InputError(
                f"{path} holds neither one array of numbers nor an `inst_map` ({error!r}). "
                "Copy or save it again."
            ) from None
        return values[..., 0] if values.shape[2:] == (1,) else values
    raw = read_raw(path, None, notes)
    if isinstance(raw, np.ndarray) and is_inverted(path):
        raw = ~raw  # labels are as they are stored, however they are shown
    if isinstance(raw, Image.Image):
        raw = np.asarray(raw if len(raw.getbands()) == 1 else raw.convert("RGBA"))
    if raw.ndim == 2:
        return raw
    bits = 8 if raw.dtype == np.uint8 else 16
    colours = raw[..., :3].astype(np.int64) @ [1 << 2 * bits, 1 << bits, 1]
    return np.asarray(colours * (raw[..., 3] > 0) if raw.shape[2] == 4 else colours)


def _read_array(path: Path) -> Array:
    if path.suffix.lower() == ".npz":
        with np.load(path) as arrays:
            return np.asarray(arrays[_instance_key(arrays)])
    if path.suffix.lower() == ".mat" and h5py.is_hdf5(path):  # from MATLAB 7.3, by columns
        with h5py.File(path) as arrays:
            return np.asarray(arrays[_instance_key(arrays)]).T
    if path.suffix.lower() == ".mat":
        key = _instance_key([name for name, *_ in scipy.io.whosmat(path)])
        return np.asarray(scipy.io.loadmat(path, variable_names=[key])[key])
    with path.open("rb") as file:
        is_first = np.lib.format.read_magic(file) == (1, 0)
        read_header = getattr(np.lib.format, f"read_array_header_{1 if is_first else 2}_0")
        if not read_header(file)[2].hasobject:
            return np.asarray(np.lib.format.open_memmap(path, mode="r"))
        (arrays,) = unpickle(file).state[-1]  # CellViT saves a dict, which is read as data
    return numeric_array(arrays[_instance_key(arrays)])


def _instance_key(keys: Collection[str]) -> str:
    if len(found := [key for key in keys if key.lower() in INSTANCE_KEYS] or [*keys]) != 1:
        raise ValueError(f"it has {truncated_list(keys) or 'nothing'}")
    return found[0]
