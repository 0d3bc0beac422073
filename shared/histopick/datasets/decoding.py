"""An item of any kind of dataset as pixels."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from histopick._utils.arrays import Array
from histopick._utils.environment import cores
from histopick.datasets import images
from histopick.datasets.images import CorruptImageError
from histopick.datasets.layouts.pannuke import read_row
from histopick.datasets.leaks import fingerprint_of
from histopick.datasets.listing import Item, Sample
from histopick.datasets.masks import read_classes, read_labels

THREADS = min(16, cores())
SCALING_ITEMS = 32  # the first of a sample, whose brightest gives the scale of deep images
DARK, FLAT = 32, 8  # the grey level that a dark image stays below, and the range of a blank one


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
        # A short queue, unlike `pool.map`, keeps few large images in memory at once.
        with ThreadPoolExecutor(THREADS) as pool:
            ahead: deque[Future[Decoded | None]] = deque()
            for item in items:
                ahead.append(pool.submit(self._unless_corrupt, item))
                if len(ahead) > 2 * THREADS:
                    yield ahead.popleft().result()
            yield from (future.result() for future in ahead)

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
                pixels = images.as_bag(image) if listing.kind == "bags" else images.as_tile(image)
        pixels = np.ascontiguousarray(pixels.reshape(-1, *pixels.shape[-3:]))
        fingerprint = fingerprint_of(pixels)
        labels = None if labels is None else labels[None]
        return Decoded(pixels, labels, notes, warnings, _look(pixels), fingerprint)


def _look(pixels: Array) -> str:
    green = pixels[:, ::4, ::4, 1]  # which both stains absorb
    if (most := green.max()) < DARK and pixels[:, ::4, ::4].max() < DARK:
        return "nearly black"
    return "blank" if most - green.min() < FLAT else "usual"
