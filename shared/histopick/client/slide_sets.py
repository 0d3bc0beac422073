"""From labelled slides to a benchmark's dataset."""

import random
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from pydantic import BaseModel

from histopick._utils.files import digest_of
from histopick._utils.text import counted, truncated_list
from histopick.client.api import Api
from histopick.client.slides import SAMPLE_SHARD_TILES, Tiler
from histopick.datasets import audit
from histopick.datasets.leaks import Separated, separated
from histopick.datasets.listing import Item, index_of
from histopick.datasets.packing import about
from histopick.datasets.slide import open_slide
from histopick.errors import InputError
from histopick.schemas.datasets import DatasetKind, Index, Manifest, Shard, TiledSlide
from histopick.schemas.settings import TilingSettings
from histopick.schemas.slides import TILING_VERSION, TileSettings
from histopick.slides.labelled import LabelledSlide, SlideSet
from histopick.slides.tiling import survey

# The µm/px of a view's tiles, and of the level that they are shrunk from.
VIEWS: dict[str, tuple[list[float], float | None]] = {
    "20x": ([0.5], None),
    "40x": ([0.25], None),
    "pseudo-20x": ([0.5], 0.25),
    "both": ([0.25, 0.5], 0.25),
}
ALIKE_SCALES = 1.2  # scanners differ so much at one magnification


class _Counts(BaseModel):
    by_label: dict[str, int]
    mpp: list[float]
    notes: list[str]


@dataclass
class SlidePacker:
    api: Api
    found: SlideSet
    tiling: TilingSettings
    no_groups: bool = False

    @property
    def kind(self) -> DatasetKind:
        return "classes" if self.found.has_outlines else "slides"

    @cached_property
    def counts(self) -> dict[str, _Counts]:
        """Count each slide's tiles. All slides that cannot serve are named, before any is cut."""
        counts, problems, slides = {}, [], self.found.slides
        with self.api.reporter.task("Looking at the slides", len(slides)) as progress:
            for name, slide in slides.items():
                try:
                    counts[name] = self._count(slide)
                except InputError as error:
                    problems.append(
                        str(error).replace("--slide-mpp", "slide_mpp under [benchmark_slides]")
                    )
                progress.advance(1)
        if problems:
            raise InputError(truncated_list(problems, 20, "\n"))
        return counts

    def items(self) -> list[Item]:
        """List the items as the index will, though it names and shuffles tiles otherwise."""
        if self.kind == "slides":
            return [slide.item for slide in self.found.slides.values()]
        items = [
            Item(name, label, group=self._group_of(name))
            for name, counts in self.counts.items()
            for label in Counter(counts.by_label).elements()
        ]
        return random.Random(0).sample(items, len(items))

    def describe(self) -> str:
        classes = sorted({item.label for item in self.items() if item.label})
        tiles = sum(sum(counts.by_label.values()) for counts in self.counts.values())
        facts = f"{counted(len(self.counts), 'slide')}, {counted(tiles, 'tile')}"
        facts += f", {len(classes)} classes ({truncated_list(classes, 10)})" if classes else ""
        return f"{self.found.source.name}: {facts}."

    def remarks(self) -> tuple[list[str], list[str]]:
        """Report the notes and warnings, and return them."""
        found = self.found
        notes = [*found.notes, *audit.notes_on_columns(found.source, found.columns)]
        items = [slide.item for slide in found.slides.values()]
        warnings = [*audit.check_items(found.source, items, found.columns)]
        for remark in notes + warnings:
            self.api.reporter.note_once(remark)
        return notes + [note for counts in self.counts.values() for note in counts.notes], warnings

    def pack(self) -> Manifest:
        tiler, wanted, (notes, warnings) = Tiler(self.api), {}, self.remarks()
        for name in self.counts:
            slide, settings = self.found.slides[name], self._settings()
            if slide.regions:
                settings.regions = self.api.transfers.put(slide.regions.model_dump_json().encode())
            if chosen := slide.coordinates:
                settings.coordinates = self.api.transfers.put(chosen.model_dump_json().encode())
                settings.read_mpp = None
            wanted[name] = slide.path, settings
        tiled = tiler.tile(wanted)
        if tiler.problems:
            raise InputError(truncated_list(tiler.problems, 20, "\n"))
        if self.kind == "slides":
            shards = [shard for slide in tiled for shard in slide.result.shards]
            items = self.items()
        else:
            pieces = list(tiler.interleaved(tiled))
            shards = [shard for shard, _ in pieces]
            items = [
                i._replace(group=self._group_of(str(i.group))) for _, its in pieces for i in its
            ]
        found, put = self.separate(items), self.api.transfers.put
        index, notes = found.index, notes + found.notes
        for note in found.notes:
            self.api.reporter.note_once(note)
        manifest = self._manifest(shards, [s.entry() for s in tiled], index, put(index.to_bytes()))
        manifest.about = about(index, put, self.found.columns, notes, warnings, self.found.origin())
        manifest.about.is_separated, manifest.about.no_groups = True, self.no_groups
        return manifest

    def separate(self, items: list[Item]) -> Separated:
        columns = {} if self.found.group_regex else self.found.columns
        return separated(index_of(items), self.found.source.name, columns, no_groups=self.no_groups)

    def preview(self) -> Manifest:
        """Predict the manifest, without tiling."""
        shards, slides = [], []
        for name, counts in self.counts.items():
            digest, tiles = digest_of([name, counts.by_label]), sum(counts.by_label.values())
            shards.append(Shard(digest=digest, count=tiles, codec="jpeg"))
            slides.append(
                TiledSlide(name=name, tiles=tiles, thumbnail=digest, scale=1, coordinates=digest)
            )
        index = self.separate(self.items()).index
        return self._manifest(shards, slides, index, digest_of([s.digest for s in shards]))

    def _group_of(self, slide: str) -> str:
        return self.found.slides[slide].item.group or slide

    def _settings(self) -> TileSettings:
        tiling = self.tiling
        shared = TileSettings(mpp=[1], slide_mpp=tiling.slide_mpp, per_slide=tiling.per_slide)
        if self.kind == "slides":
            shared.mpp, shared.read_mpp = VIEWS[tiling.view]
        else:
            shared.mpp, shared.shard_tiles = [tiling.outlines_mpp], SAMPLE_SHARD_TILES
        return shared

    def _count(self, slide: LabelledSlide) -> _Counts:
        settings, name, regions = self._settings(), slide.item.path, slide.regions
        key = [TILING_VERSION, slide.state(), settings.model_dump()]
        if (known := self.api.memo.get(key, _Counts)) is None:
            with open_slide(slide.path, name) as opened:
                found = survey(opened, settings, regions, slide.coordinates)
            by_label, mpp = Counter(p.label for p in found.places), {p.mpp for p in found.places}
            known = _Counts(by_label=by_label, mpp=sorted(mpp), notes=found.notes)
            self.api.memo.put(key, known)
        if not known.by_label:
            cause = (
                "its outlines miss its tissue, or are smaller than a tile"
                if regions
                else "it has no tissue"
            )
            raise InputError(f"{name} gives no tile: {cause}. Correct it, or leave it out.")
        return known

    def _manifest(
        self, shards: list[Shard], slides: list[TiledSlide], index: Index, digest: str
    ) -> Manifest:
        mpp = self._settings().mpp
        if any(slide.coordinates for slide in self.found.slides.values()):
            cut = sorted(value for counts in self.counts.values() for value in counts.mpp)
            mpp = [cut[len(cut) // 2]] if cut[-1] < ALIKE_SCALES * cut[0] else []
        manifest = {
            "kind": self.kind,
            "shards": shards,
            "slides": slides,
            "tiling": self.tiling,
            "index": digest,
            "classes": dict(sorted(Counter(index.labels or ()).items())),
            "splits": Counter(index.splits or ()),
            "groups": len({*(index.groups or ())}),
            "mpp": mpp[0] if len(mpp) == 1 else None,
        }
        return Manifest.checked(manifest, self.found.source)
