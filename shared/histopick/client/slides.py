"""Have the workers tile slides, and make a dataset of them for training or for a benchmark."""

import math
import random
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path

from pydantic import BaseModel

from histopick._utils.files import digest_of, fingerprint
from histopick._utils.text import counted, truncated_list
from histopick.client.api import Api
from histopick.datasets import decoding
from histopick.datasets.leaks import Separated, separated
from histopick.datasets.listing import Item, index_of
from histopick.datasets.packing import about
from histopick.datasets.slide import companions, open_slide
from histopick.errors import HistopickError, InputError, from_os_error
from histopick.schemas.common import from_reply
from histopick.schemas.datasets import (
    COORDINATES,
    TILING_VERSION,
    DatasetKind,
    Index,
    Manifest,
    Shard,
    SlideFiles,
    TiledSlide,
    TileSettings,
    Tiling,
    TilingResult,
    TilingSet,
)
from histopick.schemas.jobs import JobInfo
from histopick.schemas.settings import RankSettings, TilingSettings
from histopick.slides.assembling import Tiled, for_training, interleaved
from histopick.slides.labelled import LabelledSlide, SlideSet
from histopick.slides.tiling import survey

HELD_OUT_SHARE = 1 / 6  # a fifth of what is trained on
# Of the shards that are evaluated. Small, so that a dataset's first tiles come from many slides.
SAMPLE_SHARD_TILES = 50
# The µm/px of a view's tiles, and of the level that they are shrunk from.
VIEWS: dict[str, tuple[list[float], float | None]] = {
    "20x": ([0.5], None),
    "40x": ([0.25], None),
    "pseudo-20x": ([0.5], 0.25),
    "both": ([0.25, 0.5], 0.25),
}
ALIKE_SCALES = 1.2  # scanners differ so much at one magnification


class _Upload(BaseModel):
    digest: str


@dataclass
class Tiler:
    """A slide that fails stops only itself, and is listed in `problems`."""

    api: Api
    problems: list[str] = field(default_factory=list)
    cancelled: set[str] = field(default_factory=set)
    jobs: dict[str, int] = field(default_factory=dict)  # the latest of each slide

    def tile(self, slides: Mapping[str, tuple[Path, TileSettings]]) -> list[Tiled]:
        jobs, tiled, reporter = {}, [], self.api.reporter
        with reporter.task("Sending slides", len(slides)) as progress:
            for name, (path, settings) in slides.items():
                try:
                    request = Tiling(slide=self._files(name, path), settings=settings)
                    jobs[name] = self.api.http.fetch(JobInfo, "POST", "/tilings", request)
                    self.jobs[name] = jobs[name].id
                except InputError as error:
                    self.problems.append(str(error))
                progress.advance(1)
        with reporter.task("Tiling", len(jobs)) as progress:
            for number, (name, job) in enumerate(jobs.items()):
                progress.update(number)
                jobs[name] = self.api.wait_for(job, lambda _: progress.advance(0))
            for name, job in jobs.items():
                if job.state != "done":  # it may have been retried meanwhile
                    job = self.api.wait_for(job, lambda _: progress.advance(0))
                if job.state == "done":
                    tiled.append(Tiled(name, job.id, from_reply(TilingResult, job.result)))
                else:
                    self.problems.append(job.error or f"{name}: job {job.id} was cancelled.")
                    self.cancelled |= set() if job.error else {name}
        for note in chain.from_iterable(slide.result.notes for slide in tiled):
            reporter.note(note)
        return tiled

    def coordinates(self, slide: Tiled) -> bytes:
        return self.api.http.send("GET", f"/jobs/{slide.job}/artifacts/{COORDINATES}").content

    def _files(self, name: str, path: Path) -> SlideFiles:
        try:
            files = [path, *companions(path)]
            if self.api.http.embedded:
                state = digest_of([fingerprint(file) for file in files])
                return SlideFiles.checked({"name": name, "path": str(path), "fingerprint": state})
            sent = {file.relative_to(path.parent).as_posix(): self._upload(file) for file in files}
        except OSError as error:
            raise from_os_error(error) from None
        return SlideFiles.checked({"name": name, "files": sent}, path)

    def _upload(self, file: Path) -> str:
        if not file.stat().st_size:
            raise InputError(f"{file} is empty. Copy it again.")
        known = self.api.memo.get(key := ["upload", fingerprint(file)], _Upload)
        if known is None or not self.api.transfers.has(known.digest):
            self.api.memo.put(key, known := _Upload(digest=self.api.transfers.put_file(file)))
        return known.digest


def tile_for_training(
    tiler: Tiler, name: str, slides: Mapping[str, Path], settings: TileSettings
) -> tuple[Manifest | None, list[Tiled]]:
    """Make a dataset to pre-train on, with other slides' tiles for the rank metrics.

    If a job is cancelled there is none yet. The worker then makes it, once all are retried.
    """

    def tile(names: Collection[str], held_out: Collection[str]) -> dict[str, Tiled]:
        # Twice what the rank metrics take, since some slides have fewer.
        enough = math.ceil(2 * RankSettings().tiles / len(settings.mpp) / max(1, len(held_out)))
        few = {"per_slide": min(enough, settings.per_slide or enough)}
        sampled = settings.model_copy(update=few | {"shard_tiles": SAMPLE_SHARD_TILES})
        wanted = {name: (slides[name], sampled if name in held_out else settings) for name in names}
        return {slide.name: slide for slide in tiler.tile(wanted)}

    def promise(names: Collection[str], held_out: Collection[str]) -> None:
        jobs = [tiler.jobs[slide] for slide in names]
        body = TilingSet(name=name, jobs=jobs, held_out=sorted(held_out))
        tiler.api.http.send("POST", "/tilings/datasets", body, retry=False)

    intended = _held_out(slides, settings.seed)
    try:
        tiled = tile(slides, intended)
    except KeyboardInterrupt:  # the jobs outlive this command
        if tiler.jobs.keys() == slides.keys():
            with suppress(HistopickError):
                promise(slides, intended)
        raise
    # Other slides stand in for held-out ones that gave nothing.
    usable = [
        slide
        for slide in slides
        if slide in tiler.cancelled or (slide in tiled and tiled[slide].count)
    ]
    held_out = _held_out(usable, settings.seed)
    changed = [slide for slide in usable if (slide in held_out) != (slide in intended)]
    if changed and not tiler.cancelled:
        tiled |= tile(changed, held_out)
    if tiler.cancelled:
        promise(usable, held_out)
        tiler.problems.append(
            f"There is no dataset yet. {name} is made once the cancelled jobs are retried, "
            "within a day. Or run this command again, with or without their slides."
        )
        return None, []
    if not (filled := [tiled[slide] for slide in usable]):
        return None, list(tiled.values())
    if not held_out:
        tiler.api.reporter.note(
            "One slide is too few for a held-out part, so the rank metrics use the training tiles."
        )
    manifest = for_training(filled, held_out, tiler.coordinates, tiler.api.transfers.put)
    return manifest, list(tiled.values())


def _held_out(names: Collection[str], seed: int) -> set[str]:
    order = sorted(names, key=lambda name: digest_of([seed, name]))
    return set(order[: max(1, round(HELD_OUT_SHARE * len(order)))] if len(order) > 1 else ())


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
                    problems.append(str(error))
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
        notes = [*found.notes, *decoding.notes_on_columns(found.source, found.columns)]
        items = [slide.item for slide in found.slides.values()]
        warnings = [*decoding.check_items(found.source, items, found.columns)]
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
            pieces = list(interleaved(tiled, tiler.coordinates))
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
        return separated(
            index_of(items, self.found.columns),
            self.found.source.name,
            columns,
            no_groups=self.no_groups,
        )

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
