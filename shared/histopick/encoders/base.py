"""What every encoder offers, whether it is our own ViT or another library's model."""

from abc import ABC, abstractmethod
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Tensors = dict[str, Tensor]


class Encoder(nn.Module, ABC):
    """Maps normalised (N, 3, H, W) images to (N, D) features."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop: float = 1  # the share of a tile's side that its features are taken from
    # It keeps no state between calls, so threads may share it, in torch's inference mode.
    is_stateless = False

    @property
    @abstractmethod
    def stride(self) -> int:
        """Return the side, in pixels, of a cell of its token maps."""

    @abstractmethod
    def token_maps(self, images: Tensor, *, normed: bool) -> list[Tensor]:
        """Return four (N, rows, columns, D) maps, shallowest first. D may differ among them."""

    def prepare_for(self, device: torch.device, dtype: torch.dtype) -> None:
        """Move to the device, and get ready to compute there under autocast to that type."""
        self.to(device)

    def cropped(self, images: Tensor) -> Tensor:
        """Enlarge the images and keep their centres, if that is how its makers use it."""
        if self.crop == 1:
            return images
        side = images.shape[-1]
        enlarged = F.interpolate(images, round(side / self.crop), mode="bicubic", antialias=True)
        start = (enlarged.shape[-1] - side) // 2
        return enlarged[..., start : start + side, start : start + side]

    def normalise(self, tiles: Tensor) -> Tensor:
        """Convert (N, H, W, 3) uint8 tiles to the images that `forward` takes."""
        shift, scale = _constant((self.mean, self.std), tiles.device)
        return tiles.float().div_(255).sub_(shift).div_(scale).permute(0, 3, 1, 2)


@cache
def _constant(values: tuple[tuple[float, ...], ...], device: torch.device) -> Tensor:
    """Cache a tensor, since copying it to a GPU would make every batch wait for the one before."""
    with torch.inference_mode(False):
        return torch.tensor(values, device=device)
