"""Train in this process, or in each of those that `torchrun` starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path

import torch
import torch.distributed as dist

from histopick._utils.reporting import Progress, Reporter
from histopick.client.api import Api
from histopick.schemas.datasets import DatasetInfo
from histopick.schemas.selections import Advice
from histopick.schemas.training import TrainingInfo, TrainingUpdate
from histopick.training.loop import save_start, train
from histopick.workflows.continuing import Start
from histopick_store.blobs.cache import Cache
from histopick_store.settings import StoreSettings

# The others wait while the first process packs the tiles, or waits out an outage.
PATIENCE = timedelta(days=1)


@contextmanager
def process_group() -> Iterator[bool]:
    """Join the trainers' group, and yield whether this is the first process, which writes."""
    if "WORLD_SIZE" not in os.environ:
        yield True
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", timeout=PATIENCE)
    yield dist.get_rank() == 0
    dist.destroy_process_group()


def begin_with(api: Api, run: int, info: TrainingInfo, start: Start) -> None:
    with api.reporter.task("Saving epoch 0", 1) as progress:
        host = _ClientHost(api, run, info.dataset, progress, api.scratch())
        save_start(info.settings, start.encoder, start.reading, host)


def train_here(api: Api, name: str) -> None:
    """Train in this process, once the first process has registered the run's training."""
    if dist.is_initialized():
        dist.barrier()
        api.reporter = api.reporter if dist.get_rank() == 0 else Reporter()
    run = api.run(name).id
    info = api.http.fetch(TrainingInfo, "GET", f"/runs/{run}/training")
    if info.finished:
        return
    shards = api.http.fetch(
        DatasetInfo, "GET", f"/datasets/{info.dataset}"
    ).manifest.training_shards
    with api.reporter.task("Training", info.steps) as progress:
        host = _ClientHost(api, run, info.dataset, progress, api.scratch())
        train(info.settings, shards, info.state, host)


@dataclass
class _ClientHost:
    api: Api
    run: int
    dataset: int
    progress: Progress
    scratch: Path

    def fetch(self, digest: str) -> Path:
        return self._local(f"/datasets/{self.dataset}/blobs/{digest}", digest)

    def fetch_state(self, digest: str) -> Path:
        return self._local(f"/runs/{self.run}/training/state", digest)

    def put(self, file: Path) -> str:
        return self.api.transfers.put_file(file)

    def record(self, update: TrainingUpdate) -> None:
        self.api.http.send("PUT", f"/runs/{self.run}/training/state", update)

    def advice(self) -> Advice | None:
        return self.api.run_info(self.run).advice

    def advance(self, steps: int) -> None:
        self.progress.advance(steps)

    def note(self, message: str) -> None:
        if not dist.is_initialized() or dist.get_rank() == 0:
            self.api.reporter.status(message)

    def _local(self, route: str, digest: str) -> Path:
        if not (self.api.http.embedded or self._cache.use(self.api.cached(digest))):
            self._cache.make_room()
        return self.api.local_file(route, digest)

    @cached_property
    def _cache(self) -> Cache:
        settings = StoreSettings(home=self.api.home)
        return Cache(settings.cache, settings.cache_bytes)
