"""Decode a dataset's items, and find what would make its scores mislead."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from histopick._utils.arrays import Array
from histopick._utils.environment import cores
from histopick._utils.prefetch import prefetched
from histopick._utils.text import truncated_list
from histopick.datasets import images
from histopick.datasets.columns import describe_columns
from histopick.datasets.images import CorruptImageError
from histopick.datasets.layouts.nuclei import read_row
from histopick.datasets.leaks import fingerprint_of
from histopick.datasets.listing import Item, Sample
from histopick.datasets.masks import read_classes, read_labels
from histopick.datasets.measurements import signs_of_a_scale
from histopick.errors import InputError
from histopick.schemas.datasets import EXAMPLE, FOR_MEASUREMENTS, ColumnRole

THREADS = min(16, cores())
SCALING_ITEMS = 32  # the first of a sample, whose brightest gives the scale of deep images
DARK, FLAT = 32, 8  # the grey level that a dark image stays below, and the range of a blank one
LEAST_ODD_SHARE = 0.25  # of dark or blank images. A class of background makes up less


class Decoded(NamedTuple):
    images: Array  # (n, height, width, 3); n is above 1 only for a bag
    labels: Array | None  # (n, height, width)
    notes: list[str]
    warnings: list[str]
    look: str
    fingerprint: str  # of its pixels


class Decoder:
    def __init__(self, sample: Sample, skip_corrupt: bool) -> None:
        self.sample, self._skip_corrupt, self._reader = sample, skip_corrupt, sample.reader

    def __call__(self, items: Iterable[Item]) -> Iterator[Decoded | None]:
        """Decode the items in order, with None for a corrupt image that may be skipped."""
        calls = (partial(self._unless_corrupt, item) for item in items)
        with prefetched(calls, THREADS, ahead=2 * THREADS) as decoded:
            yield from decoded

    def side(self) -> int:
        """Return the shorter side of the first image, as it is stored."""
        raw = self._raw(self.sample.items[0], [])
        return int(min(raw.shape[:2] if isinstance(raw, np.ndarray) else raw.size))

    @cached_property
    def _brightest(self) -> float:
        found = [0.0]
        for item in self.sample.items[:SCALING_ITEMS]:
            with suppress(CorruptImageError):
                found.append(images.brightest(self._raw(item, [])))
        return max(found)

    def _raw(self, item: Item, notes: list[str]) -> images.Raw:
        content = self._reader(item) if self._reader else None
        return images.read_raw(self.sample.listing.root / item.name, content, notes)

    def _unless_corrupt(self, item: Item) -> Decoded | None:
        try:
            return self._decoded(item)
        except CorruptImageError:
            if self._skip_corrupt:
                return None
            raise

    def _decoded(self, item: Item) -> Decoded:
        listing, labels, notes, warnings = self.sample.listing, None, list[str](), list[str]()
        if item.mask and item.row is not None:
            pixels, labels = read_row(listing.root / item.path, listing.root / item.mask, item.row)
        else:
            raw = self._raw(item, notes)
            image = images.rgb(raw, lambda: self._brightest or images.brightest(raw), warnings)
            if item.mask:
                pixels = np.asarray(image)
                mask = listing.root / item.mask, pixels.shape, notes
                labels = (
                    read_classes(*mask) if listing.kind == "masks" else read_labels(*mask, warnings)
                )
            else:
                as_tile = images.as_evas_tile if listing.for_eva else images.as_tile
                pixels = images.as_bag(image) if listing.kind == "bags" else as_tile(image)
        pixels = np.ascontiguousarray(pixels.reshape(-1, *pixels.shape[-3:]))
        fingerprint = fingerprint_of(pixels)
        labels = None if labels is None else labels[None]
        return Decoded(pixels, labels, notes, warnings, _look(pixels), fingerprint)


def _look(pixels: Array) -> str:
    green = pixels[:, ::4, ::4, 1]  # which both stains absorb
    if (most := green.max()) < DARK and pixels[:, ::4, ::4].max() < DARK:
        return "nearly black"
    return "blank" if most - green.min() < FLAT else "usual"


class Findings(BaseModel):
    """Of decoding a run of items."""

    notes: list[str] = []
    warnings: list[str] = []
    looks: dict[str, int] = {}  # how many are dark, blank or usual
    fingerprints: list[str] = []  # of each readable item's pixels

    def add(self, decoded: Decoded) -> None:
        self.notes += [note for note in decoded.notes if note not in self.notes]
        self.warnings += [warning for warning in decoded.warnings if warning not in self.warnings]
        self.looks[decoded.look] = self.looks.get(decoded.look, 0) + 1
        self.fingerprints.append(decoded.fingerprint)


def notes_on(sample: Sample) -> list[str]:
    listing = sample.listing
    return [*listing.notes, *notes_on_columns(listing.source, listing.columns)]


def notes_on_columns(source: Path, columns: dict[str, ColumnRole]) -> list[str]:
    return [f"{source.name}: {describe_columns(columns)}"] if columns else []


def warnings_on(sample: Sample) -> list[str]:
    listing = sample.listing
    return [*listing.warnings, *check_items(listing.source, sample.items, listing.columns)]


def check_items(source: Path, items: list[Item], columns: dict[str, ColumnRole]) -> Iterator[str]:
    """Refuse an item with several labels, and otherwise yield warnings."""
    label = next((column for column, role in columns.items() if role == "label"), None)
    counts = Counter(item.label or "" for item in items)
    if label and signs_of_a_scale(counts):
        yield (
            f"{source.name}: its `{label}` holds {len(counts):,} different numbers, such as "
            f"{truncated_list(counts, 3)}. If they are classes, give them names. {FOR_MEASUREMENTS}"
        )
    if lists := [value for value in counts if re.fullmatch(r"\[.*,.*\]", value)]:
        raise InputError(f"{source.name}: {lists[0]} is several labels. Give each item one class.")


def notes_in(source: Path, findings: Iterable[Findings]) -> list[str]:
    return _summary(source, (note for each in findings for note in each.notes))


def warnings_in(source: Path, findings: Sequence[Findings]) -> list[str]:
    kinds = {w.partition(EXAMPLE)[0]: w for each in findings for w in each.warnings}
    warnings = _summary(source, kinds.values())
    looks = sum((Counter(each.looks) for each in findings), Counter[str]())
    remedies = {"nearly black": "Check their scale.", "blank": "Check that they show tissue."}
    warnings += [
        f"{source.name}: {looks[look]:,} of its {looks.total():,} images are {look}. {remedy}"
        for look, remedy in remedies.items()
        if looks[look] >= max(1, LEAST_ODD_SHARE * looks.total())
    ]
    return warnings


def _summary(source: Path, remarks: Iterable[str], most: int = 5) -> list[str]:
    distinct = [f"{source.name}: {remark}" for remark in dict.fromkeys(remarks)]
    rest = [f"{source.name}: {len(distinct) - most:,} more of that kind."]
    return distinct[:most] + rest * (len(distinct) > most)
