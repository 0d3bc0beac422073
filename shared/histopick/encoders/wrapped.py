"""Any module as an encoder: one that a library has built, or a caller's own, where it lies."""

import inspect
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from histopick.encoders.architecture import IMAGENET_MEAN, IMAGENET_STD
from histopick.encoders.base import Encoder
from histopick.errors import InputError
from histopick.schemas.datasets import TILE_SIZE
from histopick.schemas.settings import EncoderSettings, Pooling

PYRAMID_STRIDE = 16
MAX_PREFIX_TOKENS = 16  # class and register tokens


@dataclass(frozen=True)
class FeatureMaps:
    """After four evenly spaced blocks of a ViT, or after the last four stages of a pyramid."""

    blocks: list[nn.Module]
    stride: int  # in a tile's pixels

    @classmethod
    def found_in(cls, module: nn.Module, run: Callable[[], object], size: int) -> "FeatureMaps":
        """Find the maps by watching `run` pass one image, of that size, through the module."""
        lists = [[*m] for m in module.modules() if isinstance(m, nn.ModuleList | nn.Sequential)]
        siblings = {block: blocks for blocks in _as_timm_lists(module) or lists for block in blocks}
        with torch.no_grad(), _outputs_of(siblings) as outputs:
            run()
        shapes = {b: m.shape for b, out in outputs.items() if (m := _as_map(out, size)) is not None}
        if not shapes:
            raise InputError(
                "Nuclei segmentation needs feature maps, and this model shows none. Keep its "
                "blocks in an nn.Sequential or nn.ModuleList, or leave that benchmark out."
            )
        sides, last = [*dict.fromkeys(shape[-1] for shape in shapes.values())], [*shapes][-1]
        side = shapes[last][-1]
        if len(sides) > 2:
            # A stage ends with the outermost block of its size, and not within the next stage.
            depths = {part: name.count(".") for name, part in module.named_modules()}
            stages = ([b for b in reversed(shapes) if shapes[b][-1] == each] for each in sides[-4:])
            blocks, stride = (
                [min(stage, key=depths.__getitem__) for stage in stages],
                PYRAMID_STRIDE,
            )
        else:
            # A list may hold the whole trunk, so take the longest one that gives such maps.
            alike = [block for block, shape in shapes.items() if shape == shapes[last]]
            lines = ([b for b in siblings[block] if b in alike] for block in reversed(alike))
            blocks = max(lines, key=len)
            stride = PYRAMID_STRIDE if TILE_SIZE % side else min(max(TILE_SIZE // side, 8), 32)
        return cls([blocks[math.ceil(len(blocks) * n / 4) - 1] for n in (1, 2, 3, 4)], stride)

    def during(self, run: Callable[[], object], size: int) -> list[Tensor]:
        """Collect the maps while `run` runs, each (N, rows, columns, D) on the grid of `stride`."""
        with _outputs_of(self.blocks) as outputs:
            run()
        maps = (_as_map(outputs[block], size) for block in self.blocks)
        return [_on_grid(m, TILE_SIZE // self.stride) for m in maps if m is not None]


def _as_timm_lists(module: nn.Module) -> list[list[nn.Module]]:
    parts, listed = dict(module.named_modules()), getattr(module, "feature_info", None)
    entries = listed if isinstance(listed, list) else []
    names = [each.get("module") for each in entries if each.get("hook_type") != "forward_pre"]
    return [blocks] if (blocks := [parts[name] for name in names if name in parts]) else []


@contextmanager
def _outputs_of(blocks: Iterable[nn.Module]) -> Iterator[dict[nn.Module, object]]:
    outputs, thread = dict[nn.Module, object](), threading.get_ident()

    def keep(block: nn.Module, inputs: object, output: object) -> None:
        if threading.get_ident() == thread:
            output = output[0] if isinstance(output, tuple | list) and output else output
            # A copy, since the next layer may work in place.
            outputs[block] = output.clone() if isinstance(output, Tensor) else None

    with ExitStack() as stack:
        for block in {*blocks}:
            stack.enter_context(block.register_forward_hook(keep))
        yield outputs


def _as_map(output: object, size: int) -> Tensor | None:
    """Return (N, D, side, side), from that shape, from channels last, or from a row of tokens."""
    if not isinstance(output, Tensor) or output.ndim not in (3, 4):
        return None
    maps: Tensor = output
    if maps.ndim == 3:
        side = math.isqrt(maps.shape[1])
        if not 0 <= maps.shape[1] - side**2 <= MAX_PREFIX_TOKENS:
            return None
        maps = maps[:, -(side**2) :].mT.unflatten(2, (side, side))
    elif maps.shape[2] != maps.shape[3]:
        maps = maps.permute(0, 3, 1, 2)
    return maps if 1 < maps.shape[2] == maps.shape[3] < size else None


def _on_grid(maps: Tensor, side: int) -> Tensor:
    mode = "area" if maps.shape[-1] >= side else "bilinear"
    return F.interpolate(maps.float(), (side, side), mode=mode).permute(0, 2, 3, 1)


class WrappedEncoder(Encoder):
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
        return self.module.stride if isinstance(self.module, Encoder) else self._maps.stride

    def normalise(self, tiles: Tensor) -> Tensor:
        return super().normalise(tiles).to(self.like.dtype).contiguous()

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
        if isinstance(self.module, Encoder):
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
    if isinstance(module, Encoder):
        return EncoderSettings.checked({"mean": module.mean, "std": module.std})
    own_configs = (getattr(part, "pretrained_cfg", None) for part in module.modules())  # timm's
    stated: dict[str, Any] = next(filter(None, own_configs), {})
    return EncoderSettings(mean=stated.get("mean"), std=stated.get("std"))


def guessed_pixels(module: nn.Module) -> EncoderSettings:
    """Give the pixel statistics that its own state dict would get, where they are not ImageNet's.

    A ViT's tensors are read without a model's name, so timm's statistics for that name are unused.
    """
    is_a_vit = any(type(part) is VisionTransformer for part in module.modules())
    is_bare = is_a_vit and not isinstance(module, Encoder)
    return EncoderSettings() if is_bare else pixel_statistics(module)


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
