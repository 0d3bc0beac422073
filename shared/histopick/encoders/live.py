"""A caller's own module, used where it lies."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from histopick.encoders.vit import Encoder, normalised
from histopick.errors import InputError
from histopick.schemas.settings import EncoderSettings
from histopick.text import listed


class LiveEncoder(nn.Module):
    def __init__(self, module: nn.Module, overrides: EncoderSettings) -> None:
        super().__init__()
        if fixed := overrides.model_dump(exclude_none=True).keys() - {"mean", "std"}:
            raise InputError(
                f"A live module has its own {listed(sorted(fixed))}. "
                "Leave [encoder] only mean and std."
            )
        self.module = module
        own = pixel_statistics(module)
        self.mean = overrides.mean or own.mean or IMAGENET_DEFAULT_MEAN
        self.std = overrides.std or own.std or IMAGENET_DEFAULT_STD
        weights = next((p for p in module.parameters() if p.is_floating_point()), torch.zeros(()))
        self.device, self.dtype = weights.device, weights.dtype

    def normalise(self, tiles: Tensor) -> Tensor:
        return normalised(tiles, self.mean, self.std).to(self.dtype).contiguous()

    def forward(self, images: Tensor) -> Tensor:
        try:
            features = _features(self.module, images)
        except AssertionError as error:  # how timm refuses another size
            raise InputError(
                f"The module does not take {tuple(images.shape)} images: {error}"
            ) from error
        if not (isinstance(features, Tensor) and features.shape[:-1] == images.shape[:1]):
            gave = (
                tuple(features.shape)
                if isinstance(features, Tensor)
                else f"a {type(features).__name__}"
            )
            raise InputError(
                f"The module must map {tuple(images.shape)} images to ({len(images)}, D) features, "
                f"and gave {gave}. Wrap it in one that gives the class token "
                "or the pooled features."
            )
        return features


def _features(module: Any, images: Tensor) -> object:
    """As from the module's saved file: before timm's classifier, or transformers' class token."""
    if hasattr(module, "forward_head") and not isinstance(module, Encoder):
        return module.forward_head(module.forward_features(images), pre_logits=True)
    output = module(images)
    has_class_token = hasattr(getattr(module, "embeddings", None), "cls_token")
    return (
        output.last_hidden_state[:, 0]
        if has_class_token and hasattr(output, "last_hidden_state")
        else output
    )


def pixel_statistics(module: nn.Module) -> EncoderSettings:
    """Those that it carries, if any."""
    if isinstance(module, Encoder):
        return EncoderSettings(mean=module.architecture.mean, std=module.architecture.std)
    stated = getattr(module, "pretrained_cfg", {})  # timm's
    return EncoderSettings(mean=stated.get("mean"), std=stated.get("std"))


@contextmanager
def in_eval_mode(module: nn.Module) -> Iterator[None]:
    """Each part gets its own mode back, since a loop may keep some of them frozen."""
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        yield
    finally:
        for part, is_training in modes.items():
            part.train(is_training)  # parents first. A LoRA layer, for one, unmerges here
