"""Have the workers tile slides, and make one dataset of what they give."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, chain, zip_longest
from pathlib import Path

from pydantic import BaseModel

from histopick._utils.files import digest_of, fingerprint
from histopick.client.api import Api
from histopick.datasets.listing import Item, index_of
from histopick.datasets.slide_files import companions
from histopick.errors import InputError, from_os_error
from histopick.schemas.common import from_reply
from histopick.schemas.datasets import Manifest, Shard, TiledSlide
from histopick.schemas.jobs import JobInfo
from histopick.schemas.settings import RankSettings
from histopick.schemas.slides import COORDINATES, SlideFiles, TileSettings, Tiling, TilingResult
from histopick.slides.places import Place, places_from_csv

HELD_OUT_SHARE = 1 / 6  # a fifth of what is trained on
# Of the shards that are evaluated. Small, so that a dataset's first tiles come from many slides.
SAMPLE_SHARD_TILES = 50


class _Upload(BaseModel):
    digest: str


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


@dataclass
class Tiler:
    """A slide that fails stops only itself, and is listed in `problems`."""

    api: Api
    problems: list[str] = field(default_factory=list)

    def tile(self, slides: Mapping[str, tuple[Path, TileSettings]]) -> list[Tiled]:
        jobs, tiled, reporter = {}, [], self.api.reporter
        with reporter.task("Sending slides", len(slides)) as progress:
            for name, (path, settings) in slides.items():
                try:
                    request = Tiling(slide=self._files(name, path), settings=settings)
                    jobs[name] = self.api.http.fetch(JobInfo, "POST", "/tilings", request)
                except InputError as error:
                    self.problems.append(str(error))
                progress.advance(1)
        with reporter.task("Tiling", len(jobs)) as progress:
            for number, (name, job) in enumerate(jobs.items()):
                progress.update(number)
                job = self.api.wait_for(job, lambda _: progress.advance(0))
                if job.state == "done":
                    tiled.append(Tiled(name, job.id, from_reply(TilingResult, job.result)))
                else:
                    self.problems.append(job.error or f"{name}: job {job.id} was cancelled.")
        for note in chain.from_iterable(slide.result.notes for slide in tiled):
            reporter.note(note)
        return tiled

    def places(self, slide: Tiled) -> list[Place]:
        route = f"/jobs/{slide.job}/artifacts/{COORDINATES}"
        return places_from_csv(self.api.http.send("GET", route).content)

    def interleaved(self, slides: list[Tiled]) -> Iterator[tuple[Shard, list[Item]]]:
        """Yield the shards of all slides in turn, each with its tiles' names."""

        def shards_of(slide: Tiled) -> Iterator[tuple[Shard, list[Item]]]:
            items = [
                Item(f"{slide.name}/{p.mpp:g}/{p.x}_{p.y}", p.label or None, group=slide.name)
                for p in self.places(slide)
            ]
            shards = slide.result.shards
            for shard, end in zip(shards, accumulate(s.count for s in shards), strict=True):
                yield shard, items[end - shard.count : end]

        shuffled = sorted(slides, key=lambda slide: digest_of(slide.name))
        return filter(None, chain.from_iterable(zip_longest(*map(shards_of, shuffled))))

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
    tiler: Tiler, slides: Mapping[str, Path], settings: TileSettings
) -> tuple[Manifest | None, list[Tiled]]:
    """Make a dataset to pre-train on, with other slides' tiles for the rank metrics."""

    def tile(names: Collection[str], held_out: Collection[str]) -> dict[str, Tiled]:
        # Twice what the rank metrics take, since some slides have fewer.
        enough = math.ceil(2 * RankSettings().tiles / len(settings.mpp) / max(1, len(held_out)))
        few = {"per_slide": min(enough, settings.per_slide or enough)}
        sampled = settings.model_copy(update=few | {"shard_tiles": SAMPLE_SHARD_TILES})
        wanted = {name: (slides[name], sampled if name in held_out else settings) for name in names}
        return {slide.name: slide for slide in tiler.tile(wanted)}

    tiled = tile(slides, intended := _held_out(slides, settings.seed))
    # Other slides stand in for held-out ones that gave nothing.
    usable = [name for name, slide in tiled.items() if slide.count]
    held_out = _held_out(usable, settings.seed)
    if changed := [name for name in usable if (name in held_out) != (name in intended)]:
        tiled |= tile(changed, held_out)
    filled = [tiled[name] for name in usable]
    if not filled:
        return None, list(tiled.values())
    if not held_out:
        tiler.api.reporter.note(
            "One slide is too few for a held-out part, so the rank metrics use the training tiles."
        )

    shards, items = [], list[Item]()
    for shard, its_items in tiler.interleaved([s for s in filled if s.name in held_out] or filled):
        if held_out or len(items) < RankSettings().tiles:
            shards.append(shard)
            items += its_items
    index = index_of(items)
    manifest = {
        "kind": "tiles",
        "shards": shards,
        "training": [shard for s in filled if s.name not in held_out for shard in s.result.shards],
        "slides": [slide.entry(held_out=slide.name in held_out) for slide in filled],
        "index": tiler.api.transfers.put(index.to_bytes()),
        "groups": len(set(index.groups or ())),
        "mpp": cut.pop() if len(cut := {m for s in filled for m in s.result.mpp}) == 1 else None,
    }
    return Manifest.checked(manifest), list(tiled.values())


def _held_out(names: Collection[str], seed: int) -> set[str]:
    order = sorted(names, key=lambda name: digest_of([seed, name]))
    return set(order[: max(1, round(HELD_OUT_SHARE * len(order)))] if len(order) > 1 else ())
