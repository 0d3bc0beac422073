"""Patch classifiers: from (N, 1, P, P) pixels in [0, 1] to (N, 2) logits."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from histopick.encoders.vit import Encoder
from histopick.encoders.wrapped import AnyEncoder
from histopick.schemas.datasets import TILE_SIZE
from histopick.schemas.miso import MisoSettings

STOCK_PATCH = 224  # at which VGG-19 has its usual widths


def network(settings: MisoSettings) -> nn.Module:
    torch.manual_seed(settings.seed)
    return VggAtt(settings) if settings.network == "vgg_att" else vgg19(settings)


def vgg19(settings: MisoSettings) -> nn.Sequential:
    firsts = (64, 128) if settings.patch >= STOCK_PATCH else (128, 256)
    *widths, dense = (math.ceil(n * settings.width) for n in (*firsts, 256, 512, 512, 4096))
    layers: list[nn.Module] = []
    for (inputs, outputs), depth in zip(pairwise([1, *widths]), (2, 2, 4, 4, 4), strict=True):
        layers += [*_convolutions(inputs, *[outputs] * depth, normed=False), nn.MaxPool2d(2)]
    layers.append(nn.Flatten())
    for inputs in (widths[-1] * (settings.patch // 32) ** 2, dense):
        layers += [nn.Linear(inputs, dense), nn.ReLU(), nn.Dropout(0.5)]
    return nn.Sequential(*layers, nn.Linear(dense, 2))


class VggAtt(nn.Module):
    """VGG with attention over three of its layers (Jetley et al., 2018)."""

    def __init__(self, settings: MisoSettings) -> None:
        super().__init__()
        a, b, c, d = (math.ceil(n * settings.width) for n in (64, 128, 256, 512))
        self.stages = nn.ModuleList(
            [
                nn.Sequential(*_convolutions(1, a, a, b, b, c, c, c)),
                nn.Sequential(nn.MaxPool2d(2), *_convolutions(c, d, d, d)),
                nn.Sequential(nn.MaxPool2d(2), *_convolutions(d, d, d, d)),
            ]
        )
        self.projection = nn.Conv2d(c, d, 1, bias=False)
        self.summary = nn.Sequential(
            *(nn.MaxPool2d(2), *_convolutions(d, d), nn.MaxPool2d(2), *_convolutions(d, d)),
            *(nn.MaxPool2d(2), nn.Conv2d(d, d, settings.patch // 32)),
        )
        self.scorers = nn.ModuleList(nn.Conv2d(d, 1, 1, bias=False) for _ in range(3))
        self.classifier = nn.Linear(3 * d, 2)
        self.global_offset = settings.global_offset
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.xavier_uniform_(layer.weight, gain=math.sqrt(2))
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        self.to(memory_format=torch.channels_last)

    def forward(self, patches: Tensor) -> Tensor:
        layers = [patches := stage(patches) for stage in self.stages]
        offset = self.summary(layers[-1]) if self.global_offset else 0
        layers[0] = self.projection(layers[0])
        # No matrix product: on CUDA its backward pass would need Triton, and so a C compiler.
        pooled = [
            (scorer(layer + offset).flatten(2).softmax(dim=2) * layer.flatten(2)).sum(dim=2)
            for scorer, layer in zip(self.scorers, layers, strict=True)
        ]
        return cast(Tensor, self.classifier(torch.cat(pooled, dim=1)))


class FrozenEncoder(nn.Module):
    """A linear head on an encoder's standardised features."""

    def __init__(self, encoder: AnyEncoder, seed: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.encoder = encoder.requires_grad_(False).eval()
        width = self._features(torch.zeros(1, 1, 32, 32)).shape[1]
        self.head = nn.Sequential(nn.BatchNorm1d(width, affine=False), nn.Linear(width, 2))

    def forward(self, patches: Tensor) -> Tensor:
        return cast(Tensor, self.head(self._features(patches)))

    def train(self, mode: bool = True) -> Self:
        self.head.train(mode)  # the encoder's batch norms keep their statistics
        return self

    def _features(self, patches: Tensor) -> Tensor:
        # Other models may take no size but a tile's.
        unit = self.encoder.stride if isinstance(self.encoder, Encoder) else TILE_SIZE
        whole = F.interpolate(patches, unit * math.ceil(patches.shape[-1] / unit), mode="bilinear")
        tiles = 255 * whole[:, 0, ..., None].expand(-1, -1, -1, 3)
        return cast(Tensor, self.encoder(self.encoder.normalise(tiles)))


def watched_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Find the layers whose outputs give the attention map and Grad-CAM, where a model has them."""
    if isinstance(model, VggAtt):
        return {"sam": model.scorers[1], "cam": model.stages[2]}
    convolutions = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    return (
        {"cam": convolutions[-1]} if convolutions and not isinstance(model, FrozenEncoder) else {}
    )


def _convolutions(*widths: int, normed: bool = True) -> Iterator[nn.Module]:
    for inputs, outputs in pairwise(widths):
        yield nn.Conv2d(inputs, outputs, 3, padding=1)
        yield from [nn.BatchNorm2d(outputs)] if normed else []
        yield nn.ReLU(inplace=True)
