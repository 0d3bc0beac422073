"""Run an encoder over uint8 tiles, on the CPU or on CUDA."""

import math
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import torch
from timm.layers import Attention
from torch import Tensor, nn

from histopick._utils.arrays import Array, Tiles
from histopick._utils.devices import is_out_of_memory
from histopick.encoders.placement import autocast, best_device
from histopick.encoders.vit import Encoder
from histopick.encoders.wrapped import AnyEncoder, WrappedEncoder
from histopick.errors import HistopickError
from histopick.schemas.datasets import TILE_SIZE
from histopick.schemas.settings import Precision

# On a CPU, activations that stay in the cache are worth more than a large batch.
BATCH_TILES = {"cpu": 4, "cuda": 250}
LIVE_BATCH_TILES = 32  # a training loop holds most of the memory

Batches = Generator[Tensor, None, None]


class Embedder:
    def __init__(
        self,
        encoder: AnyEncoder,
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
        self.encoder, self.precision = encoder if is_live else encoder.to(self.device), precision
        self.threads, self.batch_tiles = 1, LIVE_BATCH_TILES if is_live else BATCH_TILES["cuda"]
        if self.device.type == "cpu":
            self.batch_tiles = LIVE_BATCH_TILES
        if is_live or not isinstance(encoder, Encoder):  # which need not be safe in threads
            return
        for module in encoder.modules():  # once, where autocast would for every batch
            if isinstance(module, nn.Linear | nn.Conv2d):
                module.to(getattr(torch, precision))
            elif isinstance(module, Attention) and self.device.type == "cpu":
                # The CPU's fused kernel gains nothing from bfloat16, and plain products do.
                module.fused_attn = precision == "float32"  # type: ignore[misc]
        if self.device.type == "cpu":
            self.threads, self.batch_tiles = torch.get_num_threads(), BATCH_TILES["cpu"]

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
        return self.run(model, tiles, on_tiles)

    def run(
        self, model: Callable[[Tensor], Tensor], tiles: Tiles, on_tiles: Callable[[int], None]
    ) -> Array:
        """Apply `model` to batches of normalised tiles."""

        def apply(batch: Array) -> Tensor:
            # What a live module caches in inference mode would break its training.
            with torch.inference_mode(isinstance(self.encoder, Encoder)), self.frozen():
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
            remedy = 'Set precision = "float32".' if reduced else "Its weights have diverged."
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
