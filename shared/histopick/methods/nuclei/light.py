"""The light decoder, which exists to rank checkpoints.

It sees only the encoder's tokens and never the pixels, so it can be no better than they are. The
tokens are computed once, from an enlarged image, so that a nucleus spans several.
"""

import math
from functools import lru_cache, partial

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from histopick._utils.arrays import Array
from histopick.datasets.splits import Partition
from histopick.encoders.embedding import padded, token_grid
from histopick.evaluation.task import Task
from histopick.methods.nuclei import instances
from histopick.methods.nuclei.samples import Samples, depth_target
from histopick.methods.nuclei.training import Training, depth_loss
from histopick.schemas.settings import LightDecoderSettings

CROP_TOKENS = 12
FINE_WIDTH = 16
DROPOUT = 0.1


class LightDecoder(nn.Module):
    def __init__(self, mean: Tensor, std: Tensor, width: int, cells: int) -> None:
        """Build the layers. `cells` is how many output cells lie along a token's side."""
        super().__init__()
        self.mean, self.scale = nn.Buffer(mean), nn.Buffer(1 / std.clamp(min=1e-4))
        self.squeeze = nn.Linear(len(mean), width)
        self.coarse = nn.Sequential(
            nn.GELU(),
            nn.Dropout(DROPOUT),
            nn.Conv2d(width, width, 3, padding=1),
            nn.GELU(),
        )
        self.fine = nn.Sequential(
            nn.Conv2d(width, FINE_WIDTH * cells**2, 1),
            nn.PixelShuffle(cells),
            nn.GELU(),
            nn.Conv2d(FINE_WIDTH, FINE_WIDTH, 3, padding=1),
            nn.GELU(),
            nn.Conv2d(FINE_WIDTH, FINE_WIDTH, 3, padding=2, dilation=2),
            nn.GELU(),
            nn.Conv2d(FINE_WIDTH, 2, 3, padding=1),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        """Map (N, rows, columns, D) to foreground and depth logits, (N, 2, rows × cells, ...)."""
        squeezed = self.squeeze(tokens.float().sub(self.mean).mul_(self.scale)).permute(0, 3, 1, 2)
        maps: Tensor = self.fine(squeezed + self.coarse(squeezed))
        return maps


class LightSegmenter:
    def __init__(
        self, task: Task, samples: Samples, settings: LightDecoderSettings, seed: int
    ) -> None:
        self.task, self.samples, self.settings, self.seed = task, samples, settings, seed
        self.cells = max(1, round(samples.patch / 4))

    def fit(self, parts: Partition) -> None:
        """Train on the validation images too, since nothing is tuned per checkpoint."""
        items = [*parts.train, *parts.validation]

        @lru_cache(maxsize=64)  # each mapped file holds a descriptor
        def tokens(i: int) -> Array:
            return self.task.scratch(f"tokens {items[i]}", partial(self._tokens_of, items[i]))

        grids = [tokens(i).shape[:2] for i in range(len(items))]
        targets = [self._targets(item, grid) for item, grid in zip(items, grids, strict=True)]
        settings, device = self.settings, self.task.embedder.device
        first = map(tokens, range(min(64, len(items))))
        some_tokens = np.concatenate([t[::5, ::5].reshape(-1, t.shape[2]) for t in first])
        std, mean = torch.std_mean(torch.from_numpy(some_tokens).float(), dim=0, correction=0)
        torch.manual_seed(self.seed)
        self.decoder = LightDecoder(mean, std, settings.width, self.cells).to(device)

        side, areas = min(CROP_TOKENS, *map(min, grids)), np.prod(grids, axis=1)

        def loss(step: int) -> Tensor:
            random = np.random.default_rng([self.seed, step])
            inputs, wanted = [], []
            for i in random.choice(len(items), settings.batch, p=areas / areas.sum()):
                top, left = (random.integers(length - side + 1) for length in grids[i])
                inputs.append(tokens(i)[top : top + side, left : left + side])
                top, left, cells = top * self.cells, left * self.cells, side * self.cells
                wanted.append(targets[i][:, top : top + cells, left : left + cells])
            batch, target = (torch.from_numpy(np.stack(a)).to(device) for a in (inputs, wanted))
            return depth_loss(self.decoder(batch), target.float())

        Training(settings.steps, settings.learning_rate, settings.weight_decay, loss, 1).run(
            self.decoder, self.task, self.seed
        )

    def segment(self, image: Array, scale: instances.Scale) -> Array:
        return instances.from_depth(*self.maps(self._tokens(image), image.shape[:2]), scale)

    def maps(self, tokens: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Predict the foreground's probability and the depth, at the image's size."""
        with torch.inference_mode():
            logits = self.decoder(torch.tensor(tokens[None], device=self.task.embedder.device))
            maps = F.interpolate(logits, self._covered(tokens.shape[:2]), mode="bilinear").sigmoid()
        foreground, depth = maps[0, :, : shape[0], : shape[1]].cpu().numpy()
        return foreground, depth

    def _tokens_of(self, item: int) -> Array:
        return self._tokens(self.samples[item][0])

    def _tokens(self, image: Array) -> Array:
        zoom = self.settings.zoom
        large = cv2.resize(image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
        return token_grid(self.task.embedder, large, self.task.advance)

    def _targets(self, item: int, grid: tuple[int, ...]) -> Array:
        """Return foreground and depth, averaged over each cell of the output, as float16."""
        labels = self.samples[item][1]
        maps = padded(np.dstack([labels > 0, depth_target(labels)]), *self._covered(grid))
        size = (grid[1] * self.cells, grid[0] * self.cells)
        return (
            cv2.resize(maps, size, interpolation=cv2.INTER_AREA)
            .transpose(2, 0, 1)
            .astype(np.float16)
        )

    def _covered(self, grid: tuple[int, ...]) -> tuple[int, int]:
        """Return the height and width, in the image's pixels, that a grid of tokens covers."""
        height, width = (math.ceil(n * self.samples.patch / self.settings.zoom) for n in grid)
        return height, width
