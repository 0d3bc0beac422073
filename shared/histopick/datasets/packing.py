"""Decode a dataset once, into shards that workers memory-map."""

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol

import numpy as np

from histopick._utils.archives import is_archive
from histopick._utils.arrays import Array, npy_bytes
from histopick._utils.files import Memo, digest_of, fingerprint
from histopick._utils.reporting import Reporter
from histopick._utils.text import truncated_list
from histopick.datasets import decoding, packed, public
from histopick.datasets.decoding import Decoded, Decoder
from histopick.datasets.listing import Item, Listing, Sample
from histopick.datasets.split_names import CRC_TWIN
from histopick.errors import InputError
from histopick.schemas.datasets import (
    MAX_REMARKS,
    TILE_SIZE,
    About,
    ColumnRole,
    Index,
    Manifest,
    Origin,
    Shard,
)
from histopick.schemas.settings import RankSettings

SHARD_TILES = 500  # 75 MB; it divides the profiles' sample sizes
TIMED_ITEMS = 16
DECODER_VERSION = 2  # raise it when the same file would give other pixels or findings
ITEMS_AT_ONCE = 1000


class Uploads(Protocol):
    def has(self, digest: str) -> bool: ...

    def put(self, content: bytes) -> str:
        """Store the content and give its digest."""


class _Chunk(decoding.Findings):
    """What a run of items was packed into. It is remembered by the state of their files."""

    shards: list[Shard] = []
    corrupt: list[str] = []


@dataclass
class _PendingShard:
    """Its pixels are one block, since the allocator would keep the room of many small ones."""

    pixels: bytearray = field(default_factory=bytearray)
    labels: list[Array] = field(default_factory=list)
    shape: tuple[int, ...] = ()  # of each item

    def fits(self, decoded: Decoded) -> bool:
        """Tell whether the image fits.

        A shard has one size, and no more bytes than a shard of tiles.
        """
        has_room = len(self.pixels) + decoded.images.size <= SHARD_TILES * TILE_SIZE**2 * 3
        return not self.shape or (has_room and decoded.images.shape == self.shape)

    def add(self, decoded: Decoded) -> None:
        self.pixels += decoded.images.data
        self.labels += [] if decoded.labels is None else [decoded.labels]
        self.shape = decoded.images.shape


@dataclass(frozen=True)
class Packer:
    uploads: Uploads
    memo: Memo
    reporter: Reporter
    skip_corrupt: bool = False
    for_training: bool = False  # as JPEG, with only a sample of the tiles in the index

    def pack(self, sample: Sample) -> Manifest:
        """Upload the shards that the store lacks. Unchanged files are not decoded again."""
        chunks, decode = [], Decoder(sample, self.skip_corrupt)
        name = sample.listing.source.absolute().name
        with self.reporter.task(f"Packing {name}", len(sample.items)) as progress:
            for items, key, chunk in self._chunks(sample):
                if chunk is None:
                    chunk = self._pack_chunk(decode, items, progress.advance)
                    self.memo.put(key, chunk)
                else:
                    progress.advance(len(items))
                chunks.append(chunk)
        return self._manifest(sample, chunks, self.uploads.put)

    def preview(self, sample: Sample) -> Manifest:
        """Predict the manifest. Unpacked items are taken to be like the first of them."""
        chunks, first = [], None
        for items, key, chunk in self._chunks(sample):
            if chunk is None:
                first = first or next(filter(None, Decoder(sample, self.skip_corrupt)(items)), None)
                tiles, *size, _ = first.images.shape if first else (1, TILE_SIZE, TILE_SIZE, 3)
                guess = {"digest": digest_of(key), "count": tiles * len(items), "size": size}
                chunk = _Chunk(shards=[Shard.checked(guess)])
            chunks.append(chunk)
        return self._manifest(sample, chunks, lambda index: hashlib.sha256(index).hexdigest())

    def seconds_to_pack(self, sample: Sample) -> float:
        """Estimate the time, by decoding a few of the items that are not packed yet."""
        new = [item for items, _, chunk in self._chunks(sample) if chunk is None for item in items]
        few, decode = new[:TIMED_ITEMS], Decoder(sample, self.skip_corrupt)
        list(decode(few))  # a container is opened only once
        started = time.monotonic()
        for decoded in filter(None, decode(few)):
            hashlib.sha256(decoded.images.tobytes())
        return (time.monotonic() - started) * len(new) / max(1, len(few))

    def _chunks(self, sample: Sample) -> Iterator[tuple[list[Item], object, _Chunk | None]]:
        """Yield each chunk's items, its key in the memo, and the chunk if it is stored already."""
        listing = sample.listing
        step = 1 if listing.kind == "bags" else SHARD_TILES
        form: str = "tiles" if listing.kind == "classes" else listing.kind
        form = "jpeg" if self.for_training else "eva" if listing.for_eva else form
        for start in range(0, len(sample.items), step):
            items = sample.items[start : start + step]
            key = [form, DECODER_VERSION, self.skip_corrupt, file_states(listing, items)]
            chunk = self.memo.get(key, _Chunk)
            blobs = [digest for shard in chunk.shards for digest in shard.blobs()] if chunk else []
            yield items, key, chunk if all(map(self.uploads.has, blobs)) else None

    def _pack_chunk(
        self, decode: Decoder, items: list[Item], advance: Callable[[int], None]
    ) -> _Chunk:
        chunk, pending = _Chunk(), _PendingShard()
        for item, decoded in zip(items, decode(items), strict=True):
            advance(1)
            if decoded is None:
                chunk.corrupt.append(item.name)
                continue
            if not pending.fits(decoded):
                chunk.shards.append(self._upload(pending))
                pending = _PendingShard()
            pending.add(decoded)
            chunk.add(decoded)
        chunk.shards += [self._upload(pending)] if pending.shape else []
        return chunk

    def _upload(self, pending: _PendingShard) -> Shard:
        images = np.frombuffer(pending.pixels, np.uint8).reshape(-1, *pending.shape[1:])
        if self.for_training:
            content = packed.shard_bytes([*map(packed.encode, images)])
            return Shard(digest=self.uploads.put(content), count=len(images), codec="jpeg")
        digest = self.uploads.put(npy_bytes(images))
        shard = Shard(digest=digest, count=len(images), size=images.shape[1:3])
        if pending.labels:
            labels = np.concatenate(pending.labels)
            labels = labels.astype(np.min_scalar_type(labels.max()))
            shard.masks = self.uploads.put(npy_bytes(labels))
        return shard

    def _manifest(
        self, sample: Sample, chunks: list[_Chunk], put: Callable[[bytes], str]
    ) -> Manifest:
        listing = sample.listing
        corrupt = {path for chunk in chunks for path in chunk.corrupt}
        kept = [item for item in sample.items if item.name not in corrupt]
        if not kept:
            raise InputError(f"{listing.source} holds no readable image.")
        notes = [*decoding.notes_on(sample)]
        if corrupt:
            skipped = truncated_list(sorted(corrupt), 20)
            notes.append(f"{listing.source}: skipped as corrupt: {skipped}.")
        notes += decoding.notes_in(listing.source, chunks)
        warnings = decoding.warnings_on(sample) + decoding.warnings_in(listing.source, chunks)
        shards = [shard for chunk in chunks for shard in chunk.shards]
        indexed = shards[: RankSettings().tiles // SHARD_TILES] if self.for_training else shards
        left_out = sum(shard.count for shard in shards[len(indexed) :])
        fingerprints = [fingerprint for chunk in chunks for fingerprint in chunk.fingerprints]
        is_known = sample.is_for_benchmarks and len(fingerprints) == len(kept)  # not in a preview
        found = sample.separate(kept[: len(kept) - left_out], fingerprints if is_known else None)
        index, notes = found.index, notes + found.notes
        whole = _whole_public_dataset(sample, index, warnings) if listing.for_eva else None
        for remark in notes + warnings:
            self.reporter.note_once(remark)
        learnt = about(index, put, listing.columns, notes, warnings, origin_of(sample))
        learnt.is_separated, learnt.no_groups = sample.is_for_benchmarks, sample.no_groups
        learnt.fingerprints = put(" ".join(fingerprints).encode()) if is_known else None
        manifest = {
            "kind": listing.kind,
            "layout": listing.layout,
            "for_eva": listing.for_eva,
            "public": whole,
            "shards": indexed,
            "training": shards if self.for_training else [],
            "index": put(index.to_bytes()),
            "classes": dict(sorted(Counter(index.labels or ()).items())),
            "splits": Counter(index.splits or ()),
            "groups": len(set(index.groups or ())),
            "mpp": listing.mpp,
            "unpacked": sample.unpacked + left_out,
            "about": learnt,
        }
        return Manifest.checked(manifest, listing.source)


def _whole_public_dataset(sample: Sample, index: Index, warnings: list[str]) -> str | None:
    """Name the public dataset that this is, by its names, its counts and its images' size."""
    paths = [f"{sample.listing.source.name}/{path}" for path in index.paths]
    for dataset in (
        each for each in public.DATASETS.values() if index.splits and not sample.unpacked
    ):
        if all(map(dataset.has, paths)):
            wrong = dataset.miscount(Counter(index.splits or ()))
            if not wrong and Decoder(sample, False).side() < dataset.side:
                wrong = f"has smaller images than {dataset.title}"
            is_relabelled = {*(index.labels or ())} != {*dataset.classes} or any(
                column in sample.listing.columns
                for own in sample.listing.stated.values()
                for column in own
            )
            if not wrong and (is_relabelled or index.left_out or any(map(CRC_TWIN.search, paths))):
                wrong = f"is a variant of {dataset.title}"
            if not wrong:
                return dataset.name
            warnings.append(
                f"{sample.listing.source.name} {wrong}, so no published score compares."
            )
    return None


def about(
    index: Index,
    put: Callable[[bytes], str],
    columns: dict[str, ColumnRole],
    notes: list[str],
    warnings: list[str],
    origin: Origin,
) -> About:
    return About(
        columns=columns,
        notes=notes[:MAX_REMARKS],
        warnings=warnings[:MAX_REMARKS],
        sites=len({*(index.sites or ())} - {""}),
        details=put(details) if (details := index.details()) else None,
        origin=origin,
    )


def file_states(listing: Listing, items: list[Item]) -> list[object]:
    @lru_cache(maxsize=16)  # a container holds many items
    def state(name: str) -> object:
        try:
            return fingerprint(listing.root / name)
        except OSError:  # a broken link; decoding names it
            return name

    return [[i.name, i.row, *(state(name) for name in (i.path, i.mask) if name)] for i in items]


def origin_of(sample: Sample) -> Origin:
    listing, state = sample.listing, hashlib.sha256(str(sample.unpacked).encode())
    for start in range(0, len(sample.items), ITEMS_AT_ONCE):
        items = sample.items[start : start + ITEMS_AT_ONCE]
        state.update(digest_of([items, file_states(listing, items)]).encode())
    is_one_file = is_archive(listing.source.name)  # which need not be listed to tell
    return Origin(
        path=str(listing.source.absolute()),
        read_as="labelled" if listing.is_labelled else "tiles",
        group_regex=sample.group_regex,
        columns=listing.stated,
        for_eva=listing.for_eva,
        most=len(sample.items) if sample.unpacked else None,
        state=digest_of(fingerprint(listing.source)) if is_one_file else state.hexdigest(),
    )
