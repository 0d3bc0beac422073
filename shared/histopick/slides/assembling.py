"""Put the tiles of several slides together as one dataset."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import accumulate, chain, zip_longest

from histopick._utils.files import digest_of
from histopick.datasets.listing import Item, index_of
from histopick.schemas.datasets import Manifest, Shard, TiledSlide, TilingResult
from histopick.schemas.settings import RankSettings
from histopick.slides.places import places_from_csv


@dataclass(frozen=True)
class Tiled:
    name: str
    job: int
    result: TilingResult

    @property
    def count(self) -> int:
        return sum(shard.count for shard in self.result.shards)

    def entry(self, *, held_out: bool = False) -> TiledSlide:
        blobs = self.result.model_dump(include={"thumbnail", "scale", "coordinates"})
        return TiledSlide(name=self.name, tiles=self.count, held_out=held_out, **blobs)


Coordinates = Callable[[Tiled], bytes]  # reads the table of a slide's tiles


def interleaved(slides: list[Tiled], read: Coordinates) -> Iterator[tuple[Shard, list[Item]]]:
    """Yield the shards of all slides in turn, each with its tiles' names."""

    def shards_of(slide: Tiled) -> Iterator[tuple[Shard, list[Item]]]:
        items = [
            Item(f"{slide.name}/{p.mpp:g}/{p.x}_{p.y}", p.label or None, group=slide.name)
            for p in places_from_csv(read(slide))
        ]
        shards = slide.result.shards
        for shard, end in zip(shards, accumulate(s.count for s in shards), strict=True):
            yield shard, items[end - shard.count : end]

    shuffled = sorted(slides, key=lambda slide: digest_of(slide.name))
    return filter(None, chain.from_iterable(zip_longest(*map(shards_of, shuffled))))


def for_training(
    filled: list[Tiled], held_out: Collection[str], read: Coordinates, put: Callable[[bytes], str]
) -> Manifest:
    """Make a dataset to pre-train on, with the held-out slides' tiles for the rank metrics."""
    shards, items = [], list[Item]()
    apart = [slide for slide in filled if slide.name in held_out]
    for shard, its_items in interleaved(apart or filled, read):
        if apart or len(items) < RankSettings().tiles:
            shards.append(shard)
            items += its_items
    index = index_of(items)
    manifest = {
        "kind": "tiles",
        "shards": shards,
        "training": [shard for s in filled if s.name not in held_out for shard in s.result.shards],
        "slides": [slide.entry(held_out=slide.name in held_out) for slide in filled],
        "index": put(index.to_bytes()),
        "groups": len(set(index.groups or ())),
        "mpp": cut.pop() if len(cut := {m for s in filled for m in s.result.mpp}) == 1 else None,
    }
    return Manifest.checked(manifest)
