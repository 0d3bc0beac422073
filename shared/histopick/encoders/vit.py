"""timm's vision transformer, with each writer's way of resizing position embeddings."""

import math
from functools import cache, partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from timm.layers import Mlp, SwiGLUPacked
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from histopick.encoders.architecture import Architecture
from histopick.encoders.moe import SoftMoE


class Encoder(VisionTransformer):
    def __init__(self, architecture: Architecture) -> None:
        gated = architecture.mlp == "swiglu"
        super().__init__(
            img_size=architecture.grid * architecture.patch,
            patch_size=architecture.patch,
            embed_dim=architecture.width,
            depth=architecture.depth,
            num_heads=architecture.heads,
            # timm truncates width × ratio, so aim at the middle of the integer.
            mlp_ratio=(architecture.mlp_width + 0.5) / architecture.width,
            mlp_layer=cast(Any, SwiGLUPacked if gated else Mlp),
            act_layer="silu" if gated else architecture.activation,
            qkv_bias=architecture.qkv_bias,
            init_values=1e-5 if architecture.layer_scale else None,
            pre_norm=architecture.pre_norm,
            reg_tokens=architecture.registers,
            class_token=architecture.class_token,
            global_pool="",
            no_embed_class=True,  # the loader adds their positions to the class and register tokens
            norm_layer=partial(nn.LayerNorm, eps=architecture.norm_eps),
            num_classes=0,
        )
        self.architecture, self.stride = architecture, architecture.patch
        self.global_pool = "token" if architecture.class_token else "avg"
        for block in self.blocks[architecture.depth // 2 :] if architecture.experts else ():
            block.mlp = SoftMoE(architecture.width, architecture.mlp_width, architecture.experts)

    def forward(self, images: Tensor) -> Tensor:  # type: ignore[override]
        """Map (N, 3, H, W) normalised images to (N, D) features, by default normed class tokens."""
        tokens = self._tokens(images)
        *earlier, last = self.blocks
        for block in earlier:
            tokens = block(tokens)
        pooling, first_patch = self.architecture.pooling, self.num_prefix_tokens
        if pooling == "class" and not self.architecture.experts:  # which mix the tokens
            return cast(Tensor, self.norm(_class_token_only(cast(Block, last), tokens)))
        if pooling == "mean_then_norm":
            return cast(Tensor, self.norm(last(tokens)[:, first_patch:].mean(dim=1)))
        tokens = self.norm(last(tokens))
        parts = {"class": tokens[:, 0], "mean": tokens[:, first_patch:].mean(dim=1)}
        return torch.cat([parts[name] for name in pooling.split("_and_")], dim=1)

    def token_maps(self, images: Tensor, *, normed: bool) -> list[Tensor]:
        """Return the patch tokens after four evenly spaced blocks, each (N, rows, columns, D)."""
        architecture = self.architecture
        grid = [side // architecture.patch for side in images.shape[2:]]
        wanted = [math.ceil(architecture.depth * quarter / 4) for quarter in (1, 2, 3, 4)]
        tokens, maps = self._tokens(images), []
        for depth, block in enumerate(self.blocks, start=1):
            tokens = block(tokens)
            if depth in wanted:
                patches = tokens[:, self.num_prefix_tokens :].unflatten(1, grid)
                maps += [self.norm(patches) if normed else patches] * wanted.count(depth)
        return maps

    def normalise(self, tiles: Tensor) -> Tensor:
        """Convert (N, H, W, 3) uint8 tiles to the (N, 3, H, W) images that `forward` takes."""
        return normalised(tiles, self.architecture.mean, self.architecture.std)

    def positions(self, rows: int, columns: int) -> Tensor:
        """Return the position embeddings for that grid, as (1, D, rows, columns)."""
        grid, resize = self.architecture.grid, self.architecture.position_resize
        positions = cast(Tensor, self.pos_embed).reshape(1, grid, grid, -1).permute(0, 3, 1, 2)
        if (rows, columns) == (grid, grid):
            return positions
        if resize == "offset":
            scale = ((rows + 0.1) / grid, (columns + 0.1) / grid)
            return F.interpolate(positions, scale_factor=scale, mode="bicubic")
        antialias = resize == "antialias"
        return F.interpolate(positions, (rows, columns), mode="bicubic", antialias=antialias)

    def _tokens(self, images: Tensor) -> Tensor:
        patches = self.patch_embed.proj(images)  # (N, D, rows, columns)
        patches = (patches + self.positions(*patches.shape[2:])).flatten(2).transpose(1, 2)
        prefix = [token for token in (self.cls_token, self.reg_token) if token is not None]
        tokens = torch.cat([*(token.expand(len(images), -1, -1) for token in prefix), patches], 1)
        return cast(Tensor, self.norm_pre(tokens))


def normalised(tiles: Tensor, mean: tuple[float, ...], std: tuple[float, ...]) -> Tensor:
    shift, scale = _constant((mean, std), tiles.device)
    return tiles.float().div_(255).sub_(shift).div_(scale).permute(0, 3, 1, 2)


@cache
def _constant(values: tuple[tuple[float, ...], ...], device: torch.device) -> Tensor:
    """Cache a tensor, since copying it to a GPU would make every batch wait for the one before."""
    with torch.inference_mode(False):
        return torch.tensor(values, device=device)


def _class_token_only(block: Block, tokens: Tensor) -> Tensor:
    """Return a block's output for the class token alone, which skips most of the block's work."""
    attention: Any = block.attn
    count, length, _ = tokens.shape
    qkv = attention.qkv(block.norm1(tokens)).reshape(count, length, 3, attention.num_heads, -1)
    query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each (N, heads, length, head width)
    attended = F.scaled_dot_product_attention(query[:, :, :1], key, value).reshape(count, -1)
    token = tokens[:, 0] + block.drop_path1(block.ls1(attention.proj(attended)))
    return cast(Tensor, token + block.drop_path2(block.ls2(block.mlp(block.norm2(token)))))
