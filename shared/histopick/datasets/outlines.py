"""Outlines in the XML of Aperio, as MoNuSeg has them, or of ASAP, as CAMELYON has."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
from defusedxml import DefusedXmlException, ElementTree
from skimage.draw import polygon

from histopick._utils.arrays import Array
from histopick._utils.environment import check_limit
from histopick.errors import InputError

MAX_COORDINATE = 1e9
ASAP = "ASAP_Annotations"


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
