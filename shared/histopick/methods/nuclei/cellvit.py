"""The paper's decoder: CellViT's U shape, without its class branch."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from histopick.methods.nuclei.samples import DECODER_PATCH


class CellViTDecoder(nn.Module):
    """The image and three token maps are brought to 1, 1/2, 1/4 and 1/8 of the image's size.

    Each branch climbs from the deepest token map, and takes one of those in at each doubling.
    """

    def __init__(self, token_widths: Sequence[int], width: int) -> None:
        super().__init__()
        widths = [8 * width, 4 * width, 2 * width, width]  # from 1/8 to full size
        deepest, *shallower = reversed(token_widths)
        paths = (widths[:1], widths[1:2] * 2, [widths[1], widths[2], widths[2]])
        self.skips = nn.ModuleList(
            nn.Sequential(*(_doubling(a, b) for a, b in pairwise([token_width, *path])))
            for token_width, path in zip(shallower, paths, strict=True)
        )
        self.pixels = _convolutions(3, max(1, width // 2), width)
        self.foreground = _Branch(deepest, widths, outputs=1)
        self.offsets = _Branch(deepest, widths, outputs=2)

    def forward(self, images: Tensor, token_maps: Sequence[Tensor]) -> Tensor:
        """Map (N, 3, H, W) and four (N, rows, columns, D), shallowest first, to (N, 3, H, W).

        The channels are the foreground's logit and the horizontal and vertical offsets.
        """
        grid = [side // DECODER_PATCH for side in images.shape[2:]]
        maps = [tokens.permute(0, 3, 1, 2).float() for tokens in reversed(token_maps)]
        deepest, *shallower = (F.interpolate(m, grid, mode="bilinear") for m in maps)
        skips = [skip(tokens) for skip, tokens in zip(self.skips, shallower, strict=True)]
        skips.append(self.pixels(images))
        return torch.cat([self.foreground(deepest, skips), self.offsets(deepest, skips)], dim=1)


class _Branch(nn.Module):
    def __init__(self, token_width: int, widths: list[int], outputs: int) -> None:
        super().__init__()
        self.doublings = nn.ModuleList(
            nn.ConvTranspose2d(a, b, 2, stride=2) for a, b in pairwise([token_width, *widths])
        )
        self.merges = nn.ModuleList(_convolutions(2 * width, width, width) for width in widths)
        self.output = nn.Conv2d(widths[-1], outputs, 1)

    def forward(self, features: Tensor, skips: Sequence[Tensor]) -> Tensor:
        for double, merge, skip in zip(self.doublings, self.merges, skips, strict=True):
            features = merge(torch.cat([skip, double(features)], dim=1))
        maps: Tensor = self.output(features)
        return maps


def _convolutions(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


def _doubling(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.ConvTranspose2d(inputs, outputs, 2, stride=2), _convolutions(outputs, outputs)
    )
