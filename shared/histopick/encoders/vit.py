"""timm's vision transformer, with Soft-MoE blocks and each writer's way of resizing positions."""

import math
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from timm.layers import Attention, Mlp, SwiGLUPacked
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from histopick.encoders.architecture import Architecture
from histopick.encoders.base import Encoder


class SoftMoE(nn.Module):
    def __init__(self, width: int, hidden: int, experts: int) -> None:
        super().__init__()
        self.slots = nn.Parameter(torch.randn(experts, width) / width**0.5)
        self.scale = nn.Parameter(torch.ones(1))
        self.weight1 = nn.Parameter(0.02 * torch.randn(experts, width, hidden))
        self.bias1 = nn.Parameter(torch.zeros(experts, 1, hidden))
        self.weight2 = nn.Parameter(0.02 * torch.randn(experts, hidden, width))
        self.bias2 = nn.Parameter(torch.zeros(experts, 1, width))

    def forward(self, tokens: Tensor) -> Tensor:
        """Map (N, tokens, width) to the same.

        An expert sees one weighted mean of an image's tokens.
        """
        logits = self.scale * F.normalize(tokens, dim=-1) @ F.normalize(self.slots, dim=-1).T
        slots = torch.einsum("nte,ntd->end", logits.softmax(dim=1), tokens)
        hidden = F.gelu(torch.baddbmm(self.bias1, slots, self.weight1))
        outputs = torch.baddbmm(self.bias2, hidden, self.weight2)
        return torch.einsum("nte,end->ntd", logits.softmax(dim=2), outputs)


class ViT(VisionTransformer, Encoder):
    is_stateless = True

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
        self.architecture, self.mean, self.std = architecture, architecture.mean, architecture.std
        self.crop = architecture.crop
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

    @property
    def stride(self) -> int:
        return self.architecture.patch

    def prepare_for(self, device: torch.device, dtype: torch.dtype) -> None:
        for module in self.to(device).modules():  # once, where autocast would for every batch
            if isinstance(module, nn.Linear | nn.Conv2d):
                module.to(dtype)
            elif isinstance(module, Attention) and device.type == "cpu":
                # The CPU's fused kernel gains nothing from bfloat16, and plain products do.
                module.fused_attn = dtype == torch.float32  # type: ignore[misc]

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


def _class_token_only(block: Block, tokens: Tensor) -> Tensor:
    """Return a block's output for the class token alone, which skips most of the block's work."""
    attention: Any = block.attn
    count, length, _ = tokens.shape
    qkv = attention.qkv(block.norm1(tokens)).reshape(count, length, 3, attention.num_heads, -1)
    query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each (N, heads, length, head width)
    attended = F.scaled_dot_product_attention(query[:, :, :1], key, value).reshape(count, -1)
    token = tokens[:, 0] + block.drop_path1(block.ls1(attention.proj(attended)))
    return cast(Tensor, token + block.drop_path2(block.ls2(block.mlp(block.norm2(token)))))
