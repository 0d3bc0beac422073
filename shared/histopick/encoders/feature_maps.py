"""Four feature maps of any module, for decoders. They are found by watching it run once."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from histopick.errors import InputError
from histopick.schemas.datasets import TILE_SIZE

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
