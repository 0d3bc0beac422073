"""From labelled slides to a benchmark's dataset."""

import random
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from pydantic import BaseModel

from histopick.client.api import Api
from histopick.client.slides import SAMPLE_SHARD_TILES, Tiler
from histopick.datasets.listing import Item, index_of
from histopick.errors import InputError
from histopick.files import digest_of, fingerprint
from histopick.schemas.datasets import DatasetKind, Manifest, Shard, TiledSlide
from histopick.schemas.settings import TilingSettings
from histopick.schemas.slides import TileSettings
from histopick.slides.labelled import LabelledSlide, SlideSet
from histopick.slides.slide import open_slide
from histopick.slides.tiling import survey
from histopick.text import counted, truncated_list

# The µm/px of a view's tiles, and of the level that they are shrunk from.
VIEWS: dict[str, tuple[list[float], float | None]] = {
    "20x": ([0.5], None),
    "40x": ([0.25], None),
    "pseudo-20x": ([0.5], 0.25),
    "both": ([0.25, 0.5], 0.25),
}


class _Counts(BaseModel):
    by_label: dict[str, int]


@dataclass
class SlidePacker:
    api: Api
    found: SlideSet
    tiling: TilingSettings

    @property
    def kind(self) -> DatasetKind:
        return "classes" if self.found.has_outlines else "slides"

    @cached_property
    def counts(self) -> dict[str, dict[str, int]]:
        """Each slide's tiles by label. All that cannot serve are named, before any is cut."""
        counts, problems, slides = {}, [], self.found.slides
        with self.api.reporter.task("Looking at the slides", len(slides)) as progress:
            for name, slide in slides.items():
                try:
                    counts[name] = self._count(name, slide)
                except InputError as error:
                    problems.append(
                        str(error).replace("--slide-mpp", "slide_mpp under [benchmark_slides]")
                    )
                progress.advance(1)
        if problems:
            raise InputError(truncated_list(problems, 20, "\n"))
        return counts

    def items(self) -> list[Item]:
        """As the index will have them, except that tiles are named and shuffled otherwise."""
        if self.kind == "slides":
            return [Item(name, s.label, group=s.patient) for name, s in self.found.slides.items()]
        items = [
            Item(name, label, group=self._group_of(name))
            for name, counts in self.counts.items()
            for label in Counter(counts).elements()
        ]
        return random.Random(0).sample(items, len(items))

    def describe(self) -> str:
        classes = sorted({str(item.label) for item in self.items()})
        tiles = sum(sum(counts.values()) for counts in self.counts.values())
        facts = f"{counted(len(self.counts), 'slide')}, {counted(tiles, 'tile')}"
        return (
            f"{self.found.source.name}: {facts}, "
            f"{len(classes)} classes ({truncated_list(classes, 10)})."
        )

    def pack(self) -> Manifest:
        tiler, wanted = Tiler(self.api), {}
        for name in self.counts:
            slide, settings = self.found.slides[name], self._settings()
            if slide.regions:
                settings.regions = self.api.transfers.put(slide.regions.model_dump_json().encode())
            wanted[name] = slide.path, settings
        tiled = tiler.tile(wanted)
        if tiler.problems:
            raise InputError(truncated_list(tiler.problems, 20, "\n"))
        if self.kind == "slides":
            shards, items = (
                [shard for slide in tiled for shard in slide.result.shards],
                self.items(),
            )
        else:
            pieces = list(tiler.interleaved(tiled))
            shards = [shard for shard, _ in pieces]
            items = [
                i._replace(group=self._group_of(str(i.group))) for _, its in pieces for i in its
            ]
        index = self.api.transfers.put(index_of(items).to_bytes())
        return self._manifest(shards, [slide.entry() for slide in tiled], items, index)

    def preview(self) -> Manifest:
        """The manifest without the work."""
        shards, slides = [], []
        for name, counts in self.counts.items():
            digest, tiles = digest_of([name, counts]), sum(counts.values())
            shards.append(Shard(digest=digest, count=tiles, codec="jpeg"))
            slides.append(
                TiledSlide(name=name, tiles=tiles, thumbnail=digest, scale=1, coordinates=digest)
            )
        return self._manifest(shards, slides, self.items(), digest_of(self.counts))

    def _group_of(self, slide: str) -> str:
        return self.found.slides[slide].patient or slide

    def _settings(self) -> TileSettings:
        tiling = self.tiling
        shared = TileSettings(mpp=[1], slide_mpp=tiling.slide_mpp, per_slide=tiling.per_slide)
        if self.kind == "slides":
            shared.mpp, shared.read_mpp = VIEWS[tiling.view]
        else:
            shared.mpp, shared.shard_tiles = [tiling.outlines_mpp], SAMPLE_SHARD_TILES
        return shared

    def _count(self, name: str, slide: LabelledSlide) -> dict[str, int]:
        settings, regions = self._settings(), slide.regions
        key = [
            name,
            fingerprint(slide.path),
            settings.model_dump(),
            regions and regions.model_dump(),
        ]
        if (known := self.api.memo.get(key, _Counts)) is None:
            with open_slide(slide.path, name) as opened:
                places = survey(opened, settings, regions).places
            self.api.memo.put(key, known := _Counts(by_label=Counter(p.label for p in places)))
        if not known.by_label:
            cause = (
                "its outlines miss its tissue, or are smaller than a tile"
                if regions
                else "it has no tissue"
            )
            raise InputError(f"{name} gives no tile: {cause}. Correct it, or leave it out.")
        return known.by_label

    def _manifest(
        self, shards: list[Shard], slides: list[TiledSlide], items: list[Item], index: str
    ) -> Manifest:
        mpp = self._settings().mpp
        manifest = {
            "kind": self.kind,
            "shards": shards,
            "slides": slides,
            "tiling": self.tiling,
            "index": index,
            "classes": dict(sorted(Counter(item.label or "" for item in items).items())),
            "groups": len({item.group for item in items} - {None}),
            "mpp": mpp[0] if len(mpp) == 1 else None,
        }
        return Manifest.checked(manifest, self.found.source)
