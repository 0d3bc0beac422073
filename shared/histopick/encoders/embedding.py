"""Run an encoder over uint8 tiles or whole images, on the device that suits this process."""

import logging
import math
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from histopick._utils.arrays import Array, Tiles
from histopick._utils.devices import is_out_of_memory
from histopick._utils.environment import Environment
from histopick.encoders.base import Encoder
from histopick.encoders.wrapped import WrappedEncoder
from histopick.errors import DIVERGED, HistopickError
from histopick.schemas.datasets import TILE_SIZE
from histopick.schemas.settings import Precision

CPU = torch.device("cpu")
SHARED_FROM_BYTES = 2 * 2**30  # more than this process's context and a desktop take
# On a CPU, activations that stay in the cache are worth more than a large batch.
BATCH_TILES = {"cpu": 4, "cuda": 250}
LIVE_BATCH_TILES = 32  # a training loop holds most of the memory
Batches = Generator[Tensor, None, None]


def best_device(pool: str | None = None) -> torch.device:
    """Return the CPU for that pool's work, and otherwise the GPU, if it works."""
    # By default cuDNN convolves float32 in TF32, which would tie scores to the device.
    torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda" if pool != "cpu" and _gpu_works() else "cpu")


def worker_device(pool: str) -> torch.device:
    """Choose a job's device. Beside another program, a job leaves it half of the free memory."""
    if pool == "gpu" and not _gpu_works(is_needed=True):
        raise RuntimeError("the GPU does not work")  # upon which the worker tries it, and stops
    if (device := best_device(pool)).type == "cuda":
        free, total = torch.cuda.mem_get_info()
        free += torch.cuda.memory_reserved()
        most = free / 2 if total - free > SHARED_FROM_BYTES else total
        most = Environment().gpu_memory_bytes or most
        torch.cuda.set_per_process_memory_fraction(min(1.0, most / total))
    return device


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    # Within a caller's own autocast, its cache would keep the weights of the first step for good.
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


@cache
def _gpu_works(*, is_needed: bool = False) -> bool:
    if not torch.cuda.is_available():  # it warns by itself of a driver that is too old
        return False
    try:
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        if is_needed or is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0]
        logging.getLogger("histopick").warning(f"The GPU cannot be used ({cause}), so the CPU is.")
        return False
    return True


class Embedder:
    def __init__(
        self,
        encoder: Encoder,
        precision: Precision = "float32",
        device: torch.device | None = None,
        *,
        is_live: bool = False,
    ) -> None:
        """Take over the encoder, unless that is a training loop's."""
        self.device = WrappedEncoder(encoder).like.device if is_live else device or best_device()
        if self.device.type == "cpu" and precision == "float16":
            raise HistopickError(
                "This run computes in float16, which needs a GPU, and this machine has none. "
                'Use one that has, or set precision = "float32" in the config.'
            )
        self.encoder, self.precision = encoder, precision
        if not is_live:
            encoder.prepare_for(self.device, getattr(torch, precision))
        is_on_the_cpu = self.device.type == "cpu"
        self.threads, self.batch_tiles = 1, LIVE_BATCH_TILES
        if is_on_the_cpu and encoder.is_stateless and not is_live:
            self.threads, self.batch_tiles = torch.get_num_threads(), BATCH_TILES["cpu"]
        elif not (is_on_the_cpu or is_live):
            self.batch_tiles = BATCH_TILES["cuda"]

    def map_widths(self) -> list[int]:
        """Return the widths of the encoder's four feature maps, shallowest first."""
        blank = torch.zeros(1, TILE_SIZE, TILE_SIZE, 3, dtype=torch.uint8, device=self.device)
        with self.frozen():
            maps = self.encoder.token_maps(self.encoder.normalise(blank), normed=False)
        return [each.shape[-1] for each in maps]

    def class_tokens(
        self,
        tiles: Tiles,
        on_tiles: Callable[[int], None] = lambda count: None,
        head: nn.Module | None = None,
    ) -> Array:
        """Embed (N, H, W, 3) tiles as (N, D) float32, passed through `head` if there is one."""
        model = self.encoder if head is None else nn.Sequential(self.encoder, head.to(self.device))
        return self.run(lambda images: model(self.encoder.cropped(images)), tiles, on_tiles)

    def run(
        self, model: Callable[[Tensor], Tensor], tiles: Tiles, on_tiles: Callable[[int], None]
    ) -> Array:
        """Apply `model` to batches of normalised tiles."""

        def apply(batch: Array) -> Tensor:
            # What a live module caches in inference mode would break its training.
            with torch.inference_mode(self.encoder.is_stateless), self.frozen():
                return model(self.encoder.normalise(self._to_device(batch))).float()

        outputs = []
        batches = self._side_by_side if 1 < self.threads <= len(tiles) else self._in_turn
        with closing(batches(apply, tiles)) as results:
            for output in results:
                outputs.append(output)
                on_tiles(len(output))
        features = torch.cat(outputs).cpu().numpy()
        if not np.isfinite(features).all():
            reduced = self.precision != "float32"
            remedy = 'Set precision = "float32".' if reduced else DIVERGED
            raise HistopickError(f"The encoder gives NaN or infinite features. {remedy}")
        return features

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Turn off gradients and take the run's precision, within a block."""
        with torch.no_grad(), autocast(self.device, getattr(torch, self.precision)):
            yield

    def _in_turn(self, apply: Callable[[Array], Tensor], tiles: Tiles) -> Batches:
        done = 0
        while done < len(tiles):
            batch = tiles[done : done + self.batch_tiles]
            try:
                yield apply(batch)
                done += len(batch)
            except RuntimeError as error:
                if len(batch) == 1 or not is_out_of_memory(error):
                    raise
                self.batch_tiles = len(batch) // 2

    def _side_by_side(self, apply: Callable[[Array], Tensor], tiles: Tiles) -> Batches:
        """Give a batch to each core, which then never waits for another between two layers."""
        count = self.threads * math.ceil(len(tiles) / self.threads / self.batch_tiles)
        edges = [len(tiles) * number // count for number in range(count + 1)]
        pool = ThreadPoolExecutor(self.threads, initializer=torch.set_num_threads, initargs=(1,))
        try:
            yield from pool.map(lambda start, stop: apply(tiles[start:stop]), edges, edges[1:])
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(self.threads)

    def _to_device(self, tiles: Array) -> Tensor:
        # Pinned memory lets the copy overlap with the previous batch's work on the GPU.
        staged = torch.empty(tiles.shape, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        np.copyto(staged.numpy(), tiles)
        return staged.to(self.device, non_blocking=True)


def token_grid(
    embedder: Embedder, image: Array, on_tiles: Callable[[int], None], depths: int = 4
) -> Array:
    """Return the encoder's last `depths` maps side by side, as (rows, columns, D) float16."""
    patch = embedder.encoder.stride
    height, width = (window_side(length, TILE_SIZE, patch) for length in image.shape[:2])
    down, across = math.ceil(image.shape[0] / height), math.ceil(image.shape[1] / width)
    tiles = padded(image, down * height, across * width).reshape(down, height, across, width, 3)

    def encode(batch: Tensor) -> Tensor:
        return torch.cat(embedder.encoder.token_maps(batch, normed=True)[-depths:], dim=-1)

    strips = [embedder.run(encode, strip.swapaxes(0, 1), on_tiles) for strip in tiles]
    grid = np.concatenate([np.hstack([*strip], dtype=np.float16) for strip in strips])
    return grid[: math.ceil(image.shape[0] / patch), : math.ceil(image.shape[1] / patch)]


def window_side(length: int, most: int, multiple: int) -> int:
    """Return the side of the tiles for an image: `most`, or less if the image is smaller."""
    return multiple * max(1, min(most // multiple, math.ceil(length / multiple)))


def padded(array: Array, height: int, width: int) -> Array:
    """Pad to at least this size, by mirroring at the bottom and the right."""
    extra = [(0, max(0, height - array.shape[0])), (0, max(0, width - array.shape[1]))]
    if not (extra[0][1] or extra[1][1]):
        return array
    return np.pad(array, extra + [(0, 0)] * (array.ndim - 2), mode="symmetric")
