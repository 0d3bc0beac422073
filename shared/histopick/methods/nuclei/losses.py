"""The decoders' losses. Channel 0 of their maps is the foreground, a logit when predicted."""

import torch
import torch.nn.functional as F
from torch import Tensor

OFFSET_WEIGHT, GRADIENT_WEIGHT = 2.5, 8.0
DEPTH_WEIGHT = 4.0
DICE_SMOOTHING = 1e-3


def offset_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """Return the paper's loss, on (N, 3, H, W) maps of foreground and the two offsets."""
    errors, inside = predicted[:, 1:] - target[:, 1:], target[:, :1]
    gradient_error = (_gradients(errors).square() * inside).sum() / (2 * inside.sum()).clamp(min=1)
    return (
        _foreground_loss(predicted[:, 0], target[:, 0])
        + OFFSET_WEIGHT * errors.square().mean()
        + GRADIENT_WEIGHT * gradient_error
    )


def depth_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """Return the light decoder's loss, on (N, 2, H, W) logits of foreground and depth."""
    depth = F.binary_cross_entropy_with_logits(predicted[:, 1], target[:, 1])
    return _foreground_loss(predicted[:, 0], target[:, 0]) + DEPTH_WEIGHT * depth


def _foreground_loss(logits: Tensor, inside: Tensor) -> Tensor:
    """Return cross-entropy plus Dice."""
    probability = logits.sigmoid()
    overlap, total = (probability * inside).sum(), probability.sum() + inside.sum()
    dice = (2 * overlap + DICE_SMOOTHING) / (total + DICE_SMOOTHING)
    return F.binary_cross_entropy_with_logits(logits, inside) + 1 - dice


def _gradients(offsets: Tensor) -> Tensor:
    """Return the horizontal offset's slope along x and the vertical's along y, by 5 × 5 Sobel."""
    steps = torch.arange(-2.0, 3.0, device=offsets.device)
    along_x = steps / (steps.square() + steps[:, None].square()).clamp(min=1)
    return F.conv2d(offsets, torch.stack([along_x, along_x.T])[:, None], padding=2, groups=2)
