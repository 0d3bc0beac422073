"""One checkpoint on one dataset: what a method works with."""

import hashlib
import math
import os
import pkgutil
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from pydantic_core import to_jsonable_python
from torch import nn

from histopick._utils.arrays import Array, npy_bytes
from histopick._utils.devices import explaining_gpu_memory
from histopick._utils.files import atomic_write, digest_of
from histopick._utils.prefetch import prefetched
from histopick.datasets.packed import PackedDataset
from histopick.datasets.splits import has_folds
from histopick.encoders.embedding import Embedder, best_device, token_grid
from histopick.encoders.features import Features, Source
from histopick.errors import HistopickError
from histopick.evaluation.methods import installed
from histopick.schemas.datasets import Index
from histopick.schemas.settings import EncoderSettings, Precision
from histopick.schemas.suites import EvaluationSpec
from histopick.scores.outcome import BY_SITE, WORST_SITE, Outcome

EMBEDDING_VERSION = 1  # raise it when the same weights and tiles would give other features
NAMES = ".tiles"  # the suffix of the file that names the rows of some cached features
MOST_READERS = 8  # each holds a piece of about 75 MB


class Model(Protocol):
    """Stored weights, or a caller's live module."""

    @property
    def name(self) -> str: ...

    def embedder(
        self, overrides: EncoderSettings, precision: Precision, device: torch.device
    ) -> Embedder: ...

    def head(self) -> nn.Module | None: ...


class Piece(NamedTuple):
    """Tiles that are embedded together."""

    content: object  # all that its features depend on, beside the encoder; None if not cached
    work: int
    tiles: Callable[[], Array]  # reads, decodes or makes them, in a thread


@dataclass
class Task:
    weights: str  # digest
    model: Model
    dataset: PackedDataset
    protocol: EvaluationSpec  # the one being evaluated; a task's all have the same encoder
    cache: Path
    advance: Callable[[float], None]  # by forward passes of a tile
    bags: Sequence[Callable[[], Path]] = ()  # the file of each slide's features, for the slide task
    warnings: Sequence[str] = ()  # of how the weights were read, which every outcome carries
    device: torch.device = field(default_factory=best_device)
    # Around work that fills the device. A worker's other job then does what needs none.
    turn: Callable[[], AbstractContextManager[object]] = nullcontext
    _counted: set[Path] = field(default_factory=set)

    @property
    def seed(self) -> int:
        return self.protocol.seed

    @cached_property
    def embedder(self) -> Embedder:
        return self.model.embedder(self.protocol.encoder, self.protocol.precision, self.device)

    def evaluate(self, protocol: EvaluationSpec) -> Outcome:
        method = installed().get(protocol.method)
        if method is None or method.version != protocol.version:
            raise HistopickError(
                f"This worker has no version {protocol.version} of the {protocol.method} method. "
                "Install the same histopick and plug-ins everywhere, and set the run's suite again."
            )
        if protocol.details not in (None, self.dataset.manifest.about.details):
            raise HistopickError(
                f"The columns of {self.dataset.name} have changed since the run's suite was set. "
                "Evaluate the run again, to score it on the new ones."
            )
        settings = method.settings.checked(protocol.settings)
        if has_folds(self.dataset.manifest, settings) and not protocol.folds:
            raise HistopickError(
                f"An earlier release planned this job, with splits of {self.dataset.name} that are "
                "no longer drawn. Evaluate the run again, or set its suite again."
            )
        self.protocol = protocol
        run = (
            pkgutil.resolve_name(method.runner) if isinstance(method.runner, str) else method.runner
        )
        # Embedding shrinks its own batches. A decoder's batch is part of its protocol.
        with explaining_gpu_memory("Use a larger GPU or, for nuclei, a smaller `batch`."):
            outcome = run(self, settings)
        if not (isinstance(outcome, Outcome) and method.score in outcome.scores):
            raise HistopickError(
                f"The {protocol.method} method gave no Outcome with its {method.score}."
            )
        if outcome.main not in (None, method.score):
            raise HistopickError(
                f"The {protocol.method} method votes with {method.score}, but gave the noise of "
                f"{outcome.main}. Put the metric that votes first."
            )
        outcome.details = to_jsonable_python(
            outcome.details, fallback=lambda v: np.asarray(v).tolist()
        )
        outcome.scores = {name: float(score) for name, score in outcome.scores.items()}
        if method.by_site and (by_site := outcome.details.get(BY_SITE)):
            worst = max if method.direction == "lower" else min
            each = [*by_site.values()]
            outcome.scores[WORST_SITE] = math.nan if None in each else worst(each)
        outcome.warnings = [*self.warnings, *outcome.warnings]
        outcome.variant = " ".join([self.model.name, outcome.variant]).strip()
        if self.model.name in {"student", "teacher"} - {protocol.branch} and not protocol.key:
            outcome.warnings.append(
                f"The {self.model.name} was evaluated, because the checkpoint has no "
                f"{protocol.branch}."
            )
        return outcome

    def index(self, wanted: int | None) -> Index:
        """Return the labels, splits and groups of the dataset's first items."""
        return self.dataset.index.first(wanted)

    def class_tokens(self, wanted: int | None) -> Array:
        """Return (n, width) features of the first tiles, or the first slides' means."""
        if self.dataset.manifest.kind == "slides":
            return self._slide_means[:wanted]
        shards = self.dataset.manifest.shards_for(wanted)
        if isinstance(self.model, Features):
            self.advance(sum(shard.count for shard in shards))
            source = Source.of(self.dataset.name, self.dataset.manifest)
            return self.model.of(self.index(wanted).paths, source)
        pieces = [
            Piece(["class tokens", s.digest], s.count, partial(self.dataset.read, s))
            for s in shards
        ]
        return np.concatenate(self.embedded(pieces))[:wanted]

    def tile_counts(self, wanted: int | None) -> Array:
        manifest = self.dataset.manifest
        counts = [slide.tiles for slide in manifest.slides] if manifest.kind == "slides" else None
        return np.array(counts or [1] * manifest.count)[:wanted]

    def masked_image(self, item: int) -> tuple[Array, Array]:
        image, mask = self.dataset.masked_image(item)
        return image, (mask > 0).astype(
            np.uint8
        ) if self.dataset.manifest.kind == "nuclei" else mask

    def patch_tokens(self, item: int) -> tuple[Array, int]:
        def compute() -> Array:
            with self.turn():
                return token_grid(self.embedder, self.masked_image(item)[0], self.advance, depths=1)

        return self.scratch(f"patch tokens {item}", compute), self.embedder.encoder.stride

    def embedded(
        self, pieces: Sequence[Piece], embed: Callable[[Array], Array] | None = None
    ) -> list[Array]:
        """Return each piece's class tokens, or what `embed` makes of its tiles as it advances the
        work.

        A piece is computed once on this machine, and outlives a killed job.
        """
        features = {n: kept for n, p in enumerate(pieces) if (kept := self._cached(p)) is not None}
        if due := {n: piece for n, piece in enumerate(pieces) if n not in features}:
            readers, writes = min(MOST_READERS, torch.get_num_threads()), []
            with (
                prefetched((partial(_read, p, not embed) for p in due.values()), readers) as ready,
                ThreadPoolExecutor(1) as writer,
            ):
                known = TileFeatures(self._encoder_folder)
                with self.turn():
                    for number, piece in due.items():
                        tiles, names = next(ready)
                        features[number] = embed(tiles) if embed else self._new(tiles, names, known)
                        known.add(names, features[number])
                        writes.append(writer.submit(self._keep, piece, features[number], names))
                    wait(writes)  # the job whose turn is next may have the same tiles
            for write in writes:
                write.result()
        return [features[number] for number in range(len(pieces))]

    def _new(self, tiles: Array, names: list[bytes], known: "TileFeatures") -> Array:
        """Embed only the tiles that these weights have not seen, in whatever dataset."""
        rows = known.find(names)
        if len(new := [number for number, row in enumerate(rows) if row is None]) == len(rows):
            return self.embedder.class_tokens(tiles, self.advance)
        self.advance(len(rows) - len(new))
        fresh = iter(self.embedder.class_tokens(tiles[new], self.advance) if new else ())
        return np.stack([next(fresh) if row is None else row for row in rows])

    def scratch(self, name: str, compute: Callable[[], Array]) -> Array:
        """Compute a large array once, and keep it only until this evaluation has its score."""
        path = self._scratch_folder / f"{name}.npy"
        if not path.exists():
            _write(path, compute())
        mapped: Array = np.load(path, mmap_mode="r")
        return mapped

    def save_progress(self, name: str, state: bytes) -> None:
        """Save a state for this evaluation's next attempt, should this one be killed."""
        with atomic_write(self._scratch_folder / name) as file:
            file.write(state)

    def saved_progress(self, name: str) -> bytes | None:
        path = self._scratch_folder / name
        return path.read_bytes() if path.exists() else None

    def discard_scratch(self) -> None:
        """Delete the scratch files.

        Call it once the score is stored, or an outage costs the training.
        """
        shutil.rmtree(self._scratch_folder, ignore_errors=True)

    @cached_property
    def _slide_means(self) -> Array:
        means = []
        for bag in self.bags:
            means.append(np.load(bag(), mmap_mode="r").mean(axis=0, dtype=np.float64))
            self.advance(0)
        return np.array(means, np.float32)

    @property
    def _scratch_folder(self) -> Path:
        return self._cache_path(["scratch", self.protocol.digest])

    def _cache_path(self, content: object) -> Path:
        return self._encoder_folder / digest_of(content)

    @property
    def _encoder_folder(self) -> Path:
        overrides = self.protocol.encoder.model_dump(exclude_none=True)
        overrides |= self.protocol.model_dump(include={"model", "key"}, exclude_none=True)
        encoder = [self.weights, self.model.name, overrides, self.protocol.precision]
        return self.cache / digest_of([EMBEDDING_VERSION, encoder])

    def _cached(self, piece: Piece) -> Array | None:
        path = self._cache_path(piece.content).with_suffix(".npy")
        try:
            os.utime(path)  # the cache drops what was used longest ago
            features: Array = np.load(path)
        except FileNotFoundError:
            return None
        self.advance(0 if path in self._counted else piece.work)
        self._counted.add(path)
        return features

    def _keep(self, piece: Piece, features: Array, names: list[bytes]) -> None:
        if piece.content is not None:
            _write(path := self._cache_path(piece.content).with_suffix(".npy"), features)
            if names:
                _write(path.with_suffix(NAMES), np.array(names, "V16"))
            self._counted.add(path)


@dataclass
class TileFeatures:
    """One encoder's cached features, by the pixels of their tiles."""

    folder: Path
    _rows: dict[bytes, Array] = field(default_factory=dict)
    _files: dict[bytes, tuple[Path, int]] = field(default_factory=dict)
    _listed: set[Path] = field(default_factory=set)

    def add(self, names: list[bytes], features: Array) -> None:
        self._rows.update(zip(names, features, strict=False))

    def find(self, names: list[bytes]) -> list[Array | None]:
        for file in {*self.folder.glob(f"*{NAMES}")} - self._listed:  # other workers add some
            self._listed.add(file)
            with suppress(FileNotFoundError):  # the cache has just dropped it
                self._files |= {name: (file, n) for n, name in enumerate(np.load(file).tolist())}
        wanted = defaultdict(list)
        for name in (self._files.keys() & names) - self._rows.keys():
            wanted[self._files[name][0]].append(name)
        for file, own in wanted.items():
            with suppress(FileNotFoundError):
                stored = np.load(file.with_suffix(".npy"), mmap_mode="r")
                self.add(own, stored[[self._files[name][1] for name in own]])
        return [self._rows.get(name) for name in names]


def _read(piece: Piece, with_names: bool) -> tuple[Array, list[bytes]]:
    tiles = piece.tiles()
    named = np.ascontiguousarray(tiles) if with_names else ()
    return tiles, [hashlib.sha256(tile).digest()[:16] for tile in named]


def _write(path: Path, array: Array) -> None:
    with atomic_write(path) as file:
        file.write(npy_bytes(array))
