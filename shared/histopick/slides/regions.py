"""Where to cut a slide: in its tissue, and in the regions that QuPath's GeoJSON or XML labels."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import cv2
import numpy as np

from histopick._utils.arrays import Array
from histopick._utils.environment import check_limit
from histopick.datasets.masks import ASAP, annotations, vertices_of
from histopick.datasets.slide import Slide
from histopick.errors import InputError
from histopick.schemas.datasets import Region, Regions

# Otsu's method splits any picture in two, also one that is all glass or all tissue.
SATURATION_BOUNDS = (15, 40)
DARKEST = 30  # below it lie ink and the slide's edge, whose saturation is noise
PEN_HUES = (35, 105)  # green to light blue, of OpenCV's 180; haematoxylin lies beyond
LEAST_SHARE = 0.5
MEMBRANE, FAT_CELL, LEAST_FAT = 30, 150, 200  # the widest of each, and the narrowest, in µm
FAT_PIXEL = 8  # µm; fat is looked for at no finer scale
LEAST_CONTRAST = 5  # of a membrane, in grey levels
SUFFIXES = (".geojson", ".json", ".xml")
APERIO_ELLIPSE = "2"
FARTHEST = 10**6  # pixels of the overview
MARGIN = 0.02  # of the scanned area, by which an outline may stray beyond it
# The groups of CAMELYON16's outlines; None for those that are cut out of the others.
_ASAP_GROUPS = {"_0": "Tumor", "_1": "Tumor", "_2": None, "Exclusion": None, "None": ""}


def tissue_mask(picture: Array, micrometres: float) -> Array:
    """Find tissue by Otsu's threshold on the saturation, and fat.

    `micrometres` is a pixel's side.
    """
    hue, saturation, brightness = cv2.split(cv2.cvtColor(picture, cv2.COLOR_RGB2HSV))
    is_stain = (brightness > DARKEST) & ((hue < PEN_HUES[0]) | (hue > PEN_HUES[1]))
    saturation = cv2.medianBlur(saturation * is_stain, 5)
    threshold, _ = cv2.threshold(saturation, 0, 255, cv2.THRESH_OTSU)
    stained = saturation > np.clip(threshold, *SATURATION_BOUNDS)
    return np.asarray(stained | _fat(picture, is_stain, stained, micrometres))


def _fat(picture: Array, is_stain: Array, stained: Array, micrometres: float) -> Array:
    """Find fat: as pale as glass, but crossed by thin, stained membranes, and over a wide area."""
    pixel = max(micrometres, FAT_PIXEL)
    size = [max(1, round(length * micrometres / pixel)) for length in stained.shape[::-1]]

    def shrunk(values: Array) -> Array:
        return cv2.resize(values.astype(np.float32), size, interpolation=cv2.INTER_AREA)

    def disc(diameter: float) -> Array:
        side = 2 * max(1, round(diameter / pixel / 2)) + 1
        return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side))

    # The membranes absorb more green than red, which dust and scratches do not.
    pinkness = shrunk(cv2.subtract(picture[..., 0], picture[..., 1]) * is_stain)
    membranes = cv2.morphologyEx(pinkness, cv2.MORPH_TOPHAT, disc(MEMBRANE)) >= LEAST_CONTRAST
    meshed = cv2.morphologyEx(membranes.astype(np.uint8), cv2.MORPH_CLOSE, disc(FAT_CELL))
    # Dense tissue's own gaps and edges stay as they are.
    pale = cv2.blur(shrunk(stained), disc(FAT_CELL).shape) < LEAST_SHARE
    fat = cv2.morphologyEx(meshed * pale, cv2.MORPH_OPEN, disc(LEAST_FAT), borderValue=0)
    return cv2.resize(fat, stained.shape[::-1], interpolation=cv2.INTER_NEAREST) > 0


def shares(mask: Array, scale: int, corners: Array, side: int) -> Array:
    """Return how much of each tile is in the mask, whose pixels have the side `scale`."""
    sums = cv2.integral(mask.astype(np.uint8))
    left, top = (corners // scale).T
    right, bottom = np.minimum(-((corners + side) // -scale), mask.shape[::-1]).T
    inside = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
    return np.asarray(inside / ((right - left) * (bottom - top)))


def tissue_corners(mask: Array, scale: int, bounds: tuple[int, ...], side: int) -> Array:
    """Return the (n, 2) x and y of the tiles, on a grid without overlap, that are mostly tissue."""
    x, y = np.meshgrid(*(bounds[n] + np.arange(bounds[n + 2] // side) * side for n in (0, 1)))
    corners = np.column_stack([x.ravel(), y.ravel()])
    return corners[shares(mask, scale, corners, side) >= LEAST_SHARE]


def read_regions(path: Path) -> tuple[Regions, int]:
    """Return the regions that have a class, and how many have none."""
    if is_xml := path.suffix.lower() == ".xml":
        with annotations(path) as root:
            found = _from_asap(root) if root.tag == ASAP else _from_aperio(root)
    else:
        found = [*_from_geojson(path)]
    for region in found:
        region["label"] = " ".join(str(region["label"] or "").split())
    labelled = [region for region in found if region["label"]]
    if not labelled:
        raise InputError(f"{path} has no region with a class. Classify them, and export it again.")
    regions = Regions.checked({"regions": labelled, "from_bounds": not is_xml}, path)
    return regions, len(found) - len(labelled)


def on_the_slide(regions: Regions, slide: Slide, notes: list[str]) -> Regions:
    """Shift the regions, so that their points count from the slide's own corner."""
    left, top, width, height = slide.bounds
    if not (regions.from_bounds and (left or top)):
        return regions
    points = np.array(
        [point for r in regions.regions for ring in r.rings for point in ring] or [(0, 0)]
    )

    def share_inside(corner: tuple[int, int]) -> float:
        place = (points - corner) / (width, height)
        return float(((place >= -MARGIN) & (place <= 1 + MARGIN)).all(axis=1).mean())

    if share_inside((left, top)) > share_inside((0, 0)):
        notes.append(
            f"{slide.name}: its outlines are taken to count from the slide's corner, as with "
            "QuPath's --no-crop, since more of them then lie in the scanned area."
        )
        return regions
    notes.append(
        f"{slide.name}: its outlines are taken to count from its scanned area's corner, at "
        f"({left}, {top}), as QuPath's do. Check its thumbnail if another program drew them."
    )
    moved = [
        r.model_copy(update={"rings": [[(x + left, y + top) for x, y in ring] for ring in r.rings]})
        for r in regions.regions
    ]
    return Regions(regions=moved)


def majority_labels(
    regions: Regions, shape: tuple[int, ...], scale: int, corners: Array, side: int
) -> list[str]:
    """Give each tile the class that covers most of it, or none unless regions cover half of it."""
    # QuPath marks with a star the classes that are to be ignored.
    labels = sorted({r.label for r in regions.regions if not (r.negative or r.label.endswith("*"))})
    numbers = {label: number for number, label in enumerate(labels, start=1)}
    drawn = [(region, rings) for region in regions.regions if (rings := _rings(region, scale))]
    classes = np.zeros(shape, np.int32)
    # Largest first, so that a focus within another region keeps its own class.
    for region, rings in sorted(drawn, key=lambda r: (r[0].negative, -cv2.contourArea(r[1][0]))):
        if region.negative:
            hole = cv2.fillPoly(np.zeros(shape, np.uint8), rings, [1]) > 0
            classes[hole & (classes == numbers.get(region.label))] = 0
        else:
            cv2.fillPoly(classes, rings, [numbers.get(region.label, 0)])
    by_class = [shares(classes == number, scale, corners, side) for number in numbers.values()]
    inside = shares(classes > 0, scale, corners, side) >= LEAST_SHARE
    return [
        labels[np.argmax([s[n] for s in by_class])] if kept else "" for n, kept in enumerate(inside)
    ]


def _rings(region: Region, scale: int) -> list[Array]:
    points = (np.array(ring) / scale for ring in region.rings if len(ring) > 2)
    return [ring.clip(-FARTHEST, FARTHEST).astype(np.int32) for ring in points]


def _from_aperio(root: Element) -> list[dict[str, Any]]:
    regions = []
    for layer in root.iter("Annotation"):
        found = []
        for region in layer.iter("Region"):
            points = vertices_of(region)
            if region.get("Type") == APERIO_ELLIPSE and len(points) == 2:  # its box's corners
                turn = np.linspace(0, 2 * np.pi, 64)
                circle = np.column_stack([np.cos(turn), np.sin(turn)])
                points = points.mean(axis=0) + circle * np.ptp(points, axis=0) / 2
            stated = (a.get("Value") for a in region.iter("Attribute"))
            label = next(filter(None, [region.get("Text"), *stated, layer.get("Name")]), None)
            negative = region.get("NegativeROA") == "1"
            found.append({"label": label, "rings": [points.tolist()], "negative": negative})
        regions += _with_holes(found)
    return regions


def _from_asap(root: Element) -> list[dict[str, Any]]:
    found = []
    for region in root.iter("Annotation"):
        if region.get("Type") in ("Polygon", "Spline", "Rectangle"):
            label = _ASAP_GROUPS.get(group := region.get("PartOfGroup", ""), group)
            rings = [vertices_of(region).tolist()]
            found.append({"label": label, "rings": rings, "negative": label is None})
    return _with_holes(found)


def _with_holes(layer: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Make each negative region a hole in every class of its layer."""
    positives = [region for region in layer if not region["negative"]]
    labels = dict.fromkeys(region["label"] for region in positives)
    return positives + [r | {"label": label} for r in layer if r["negative"] for label in labels]


def _from_geojson(path: Path) -> Iterator[dict[str, Any]]:
    check_limit("max_table_bytes", path.stat().st_size, path)
    try:
        document = json.loads(path.read_bytes())
        for feature in (
            document if isinstance(document, list) else document.get("features", [document])
        ):
            properties, geometry = feature.get("properties") or {}, feature["geometry"]
            if properties.get("objectType", "annotation") != "annotation":
                continue  # a detected cell
            label = properties.get("classification")
            if isinstance(label, dict):
                label = label.get("name") or ": ".join(label.get("names", ()))
            polygons = {
                "Polygon": [geometry.get("coordinates")],
                "MultiPolygon": geometry.get("coordinates"),
            }
            for rings in polygons.get(geometry["type"], ()):
                yield {"label": label, "rings": [[point[:2] for point in ring] for ring in rings]}
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not QuPath's GeoJSON ({error!r}). Export it again.") from None
