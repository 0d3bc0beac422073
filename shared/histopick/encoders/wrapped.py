"""Any module as an encoder: one that a library has built, or a caller's own, where it lies."""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Literal

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from histopick.encoders.architecture import IMAGENET_MEAN, IMAGENET_STD
from histopick.encoders.feature_maps import FeatureMaps
from histopick.encoders.vit import Encoder, normalised
from histopick.errors import InputError
from histopick.schemas.datasets import TILE_SIZE
from histopick.schemas.settings import EncoderSettings, Pooling


class WrappedEncoder(nn.Module):
    """It has the methods of `Encoder` that benchmarks use."""

    def __init__(
        self,
        module: nn.Module,
        mean: tuple[float, ...] = IMAGENET_MEAN,
        std: tuple[float, ...] = IMAGENET_STD,
        size: int = TILE_SIZE,
        pooling: Pooling | None = None,
    ) -> None:
        super().__init__()
        self.module, self.mean, self.std, self.size = module, mean, std, size
        self.pooling = pooling or own_pooling(module)
        # So that transformers' ViTs take a size other than the one that they were trained at.
        flag = "interpolate_pos_encoding"
        self.options = {flag: True} if flag in inspect.signature(module.forward).parameters else {}

    @property
    def like(self) -> Tensor:
        """Return a tensor of its device and type."""
        return next((p for p in self.parameters() if p.is_floating_point()), torch.zeros(()))

    @property
    def stride(self) -> int:
        return self.module.stride if isinstance(self.module, AnyEncoder) else self._maps.stride

    def normalise(self, tiles: Tensor) -> Tensor:
        return normalised(tiles, self.mean, self.std).to(self.like.dtype).contiguous()

    def forward(self, images: Tensor) -> Tensor:
        if self.size != TILE_SIZE:
            images = F.interpolate(images, self.size, mode="bicubic", antialias=True)
        try:
            features = self._features(images)
        except AssertionError as error:  # how timm refuses another size
            message = f"The module does not take {tuple(images.shape)} images: {error}"
            raise InputError(message) from error
        if not (isinstance(features, Tensor) and features.shape[:-1] == images.shape[:1]):
            gave = f"a {type(features).__name__}"
            raise InputError(
                f"The module must map {tuple(images.shape)} images to ({len(images)}, D) features, "
                f"and gave {tuple(features.shape) if isinstance(features, Tensor) else gave}. "
                "Wrap it in one that gives the class token or the pooled features."
            )
        return features

    def token_maps(self, images: Tensor, *, normed: bool) -> list[Tensor]:
        """Return four (N, rows, columns, D) maps of images no larger than a tile. D may differ."""
        if isinstance(self.module, AnyEncoder):
            return self.module.token_maps(images, normed=normed)
        # Many models take only one size, so a smaller image is repeated to fill a tile.
        rows, columns = (side // self.stride for side in images.shape[2:])
        repeats = (math.ceil(TILE_SIZE / side) for side in images.shape[2:])
        tiles = images.repeat(1, 1, *repeats)[..., :TILE_SIZE, :TILE_SIZE]
        maps = [m[:, :rows, :columns] for m in self._maps.during(lambda: self(tiles), self.size)]
        return [F.layer_norm(m, m.shape[-1:]) for m in maps] if normed else maps

    @cached_property
    def _maps(self) -> FeatureMaps:
        blank = self.like.new_zeros(1, 3, TILE_SIZE, TILE_SIZE)
        return FeatureMaps.found_in(self.module, lambda: self(blank), self.size)

    def _features(self, images: Tensor) -> object:
        module: Any = self.module
        if _is_timms(module):
            tokens = module.forward_features(images)
            if self.pooling == "own":
                return module.forward_head(tokens, pre_logits=True)
        else:
            output = module(images, **self.options)
            if self.pooling == "own":
                pooled = getattr(output, "pooler_output", None)  # transformers'
                if pooled is None and hasattr(output, "last_hidden_state"):
                    maps = output.last_hidden_state
                    pooled = maps.mean(dim=(2, 3) if maps.ndim == 4 else 1)
                return output if pooled is None else pooled.flatten(1)
            tokens = getattr(output, "last_hidden_state", output)
        return _pooled(tokens, self.pooling)


AnyEncoder = Encoder | WrappedEncoder


def own_pooling(module: nn.Module) -> Pooling | Literal["own"]:
    """Choose a module's pooling.

    transformers' ViTs have no pooler, or a dense one that only a classifier would train.
    """
    embeddings, pooler = getattr(module, "embeddings", None), getattr(module, "pooler", None)
    if not hasattr(getattr(module, "config", None), "model_type"):
        return "own"
    if hasattr(embeddings, "cls_token") and (pooler is None or hasattr(pooler, "dense")):
        return "class"
    return "mean" if hasattr(module, "pooler") and pooler is None else "own"


def pixel_statistics(module: nn.Module) -> EncoderSettings:
    """Return the pixel statistics that the module carries, if any."""
    if isinstance(module, AnyEncoder):
        own = module.architecture if isinstance(module, Encoder) else module
        return EncoderSettings.checked({"mean": own.mean, "std": own.std})
    own_configs = (getattr(part, "pretrained_cfg", None) for part in module.modules())  # timm's
    stated: dict[str, Any] = next(filter(None, own_configs), {})
    return EncoderSettings(mean=stated.get("mean"), std=stated.get("std"))


def guessed_pixels(module: nn.Module) -> EncoderSettings:
    """Give the pixel statistics that its own state dict would get, where they are not ImageNet's.

    A ViT's tensors are read without a model's name, so timm's statistics for that name are unused.
    """
    is_a_vit = any(type(part) is VisionTransformer for part in module.modules())
    return (
        EncoderSettings()
        if is_a_vit and not isinstance(module, AnyEncoder)
        else pixel_statistics(module)
    )


@contextmanager
def in_eval_mode(module: nn.Module) -> Iterator[None]:
    """Enter eval mode, and then give each part its own mode back, since a loop may freeze some."""
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        yield
    finally:
        for part, is_training in modes.items():
            part.train(is_training)  # parents first. A LoRA layer, for one, unmerges here


def without_wrappers(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return without_wrappers(module.module)
    compiled = getattr(module, "_orig_mod", None)
    return module if compiled is None else without_wrappers(compiled)


def _is_timms(module: nn.Module) -> bool:
    """Tell whether the module is plainly timm's. A subclass's own `forward` has to be run."""
    return hasattr(module, "forward_head") and type(module).forward.__module__.startswith("timm.")


def _pooled(tokens: object, pooling: str) -> Tensor:
    if not (isinstance(tokens, Tensor) and tokens.ndim == 3):
        raise InputError("This model gives no row of tokens, so [encoder] cannot set its pooling.")
    first_patch = tokens.shape[1] - math.isqrt(tokens.shape[1]) ** 2
    if "class" in pooling and not first_patch:
        raise InputError('This model has no class token. Set pooling = "mean" under [encoder].')
    parts = {"class": tokens[:, 0], "mean": tokens[:, first_patch:].mean(dim=1)}
    return torch.cat([parts[name] for name in pooling.split("_and_")], dim=1)
