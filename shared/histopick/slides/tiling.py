"""Cut one slide into shards of tiles."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from histopick._utils.files import digest_of
from histopick.datasets import packed
from histopick.datasets.decoding import THREADS
from histopick.datasets.slide import Slide
from histopick.errors import InputError
from histopick.schemas.datasets import (
    TILE_SIZE,
    Coordinates,
    Regions,
    Shard,
    TileSettings,
    TilingResult,
)
from histopick.slides.places import Place, places_to_csv, thumbnail
from histopick.slides.regions import majority_labels, on_the_slide, tissue_corners, tissue_mask

MOST_ENLARGEMENT = math.sqrt(2)  # halfway to the next power of a microscope
MPP_AT_1X = 10


@dataclass(frozen=True)
class Survey:
    """Which tiles a slide will give. It takes only a look at a coarse level."""

    places: list[Place]
    notes: list[str]
    scanned: float  # µm/px
    scale: int  # of the thumbnail
    thumbnail: Callable[[], bytes]


def survey(
    slide: Slide,
    settings: TileSettings,
    regions: Regions | None = None,
    chosen: Coordinates | None = None,
) -> Survey:
    """Find a slide's tiles. Any that were `chosen` already replace a grid over the tissue."""
    scanned, notes = _scanned_at(slide, settings, chosen)
    overview, scale = slide.overview()
    left, top, width, height = (value / scale for value in slide.bounds)
    within = np.s_[int(top) : math.ceil(top + height), int(left) : math.ceil(left + width)]
    mask = np.zeros(overview.shape[:2], bool)
    mask[within] = tissue_mask(overview[within], scanned * scale)
    if chosen:
        side = slide.side_of(chosen)
        grids = [(round(scanned * side / TILE_SIZE, 4), side, np.reshape(chosen.corners, (-1, 2)))]
    else:
        sides = _sides(slide, scanned, settings, notes).items()
        grids = [
            (mpp, side, tissue_corners(mask, scale, slide.bounds, side)) for mpp, side in sides
        ]
    regions = regions and on_the_slide(regions, slide, notes)
    places = []
    for mpp, side, corners in grids:
        found = [Place(x, y, side, mpp) for x, y in corners.tolist()]
        if regions:
            labels = majority_labels(regions, mask.shape, scale, corners, side)
            found = [
                p._replace(label=label) for p, label in zip(found, labels, strict=True) if label
            ]
        places += _drawn(found, settings.per_slide, [settings.seed, slide.name, mpp])
    if settings.per_slide or regions:  # so that every shard is a random sample of the slide
        places = _drawn(places, len(places), [settings.seed, slide.name])
    return Survey(places, notes, scanned, scale, partial(thumbnail, overview, scale, mask, places))


def tile_slide(
    slide: Slide,
    settings: TileSettings,
    put: Callable[[bytes], str],
    advance: Callable[[float], None] = lambda share: None,
    regions: Regions | None = None,
    chosen: Coordinates | None = None,
) -> TilingResult:
    """Cut a slide into shards. `put` stores a blob and gives its digest."""
    plan = survey(slide, settings, regions, chosen)
    places = plan.places

    def cut(place: Place) -> bytes:
        level = slide.level_for((settings.read_mpp or place.mpp) / plan.scanned)
        return packed.encode(slide.read((*place[:3], place.side), (TILE_SIZE, TILE_SIZE), level))

    shards = []
    with ThreadPoolExecutor(THREADS) as pool:
        for start in range(0, len(places), settings.shard_tiles):
            files = list(pool.map(cut, places[start : start + settings.shard_tiles]))
            shards.append(
                Shard(digest=put(packed.shard_bytes(files)), count=len(files), codec="jpeg")
            )
            advance(len(files) / len(places))
    return TilingResult(
        shards=shards,
        mpp=sorted({place.mpp for place in places}),
        thumbnail=put(plan.thumbnail()),
        scale=plan.scale,
        coordinates=put(places_to_csv(places)),
        notes=plan.notes,
    )


def _scanned_at(
    slide: Slide, settings: TileSettings, chosen: Coordinates | None
) -> tuple[float, list[str]]:
    """Return the slide's µm/px, and notes for the user."""
    nominal = chosen and chosen.magnification and MPP_AT_1X / chosen.magnification
    try:
        stated = slide.stated_mpp()
    except InputError:
        if not (scanned := settings.slide_mpp or nominal):
            raise
        return scanned, []
    if math.isclose(scanned := settings.slide_mpp or stated, stated, rel_tol=0.1):
        return scanned, []
    return scanned, [f"{slide.name} states {stated:g} µm/px; {scanned:g} was used."]


def _sides(
    slide: Slide, scanned: float, settings: TileSettings, notes: list[str]
) -> dict[float, int]:
    """Return a tile's side at each µm/px that the slide can give."""
    sides = {}
    for mpp in sorted(set(settings.mpp)):
        if scanned / (needed := settings.read_mpp or mpp) < MOST_ENLARGEMENT:
            sides[mpp] = round(TILE_SIZE * mpp / scanned)
        else:
            notes.append(
                f"{slide.name} was scanned at {scanned:g} µm/px, too coarse for {needed:g}."
            )
    if not sides:
        raise InputError(notes[-1])
    return sides


def _drawn(places: list[Place], count: int | None, seed: object) -> list[Place]:
    if count is None:
        return places
    random = np.random.default_rng(int(digest_of(seed), 16))
    return [places[i] for i in random.permutation(len(places))[:count]]
