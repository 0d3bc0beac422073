"""The bags of an attention head. What every split needs of one is worked out just once."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from histopick._utils.arrays import Array

GPU_SHARE = 0.25  # of its free memory, since a worker has two jobs and may have a neighbour


class Bags:
    def __init__(self, features: Sequence[Array], device: torch.device) -> None:
        """Take bags of (tiles, width), which may lie on disk. As many as fit stay on a GPU."""
        self.device, self._features = device, features
        self._room = GPU_SHARE * torch.cuda.mem_get_info()[0] if device.type == "cuda" else 0
        self._resident: dict[int, Tensor] = {}
        self._moments: dict[int, tuple[int, Array, Array]] = {}

    def __getitem__(self, item: int) -> Tensor:
        if (bag := self._resident.get(item)) is None:
            bag = torch.as_tensor(self._features[item]).to(self.device)
            if bag.nbytes <= self._room:
                self._resident[item], self._room = bag, self._room - bag.nbytes
        return bag

    def mean_and_std(self, items: Iterable[int]) -> tuple[Tensor, Tensor]:
        """Measure each feature over all the items' tiles. A constant one gets a deviation of 1."""
        counts, means, variances = map(np.array, zip(*map(self._moments_of, items), strict=True))
        mean = np.average(means, axis=0, weights=counts)
        std = np.sqrt(np.average(variances + (means - mean) ** 2, axis=0, weights=counts))
        std = np.where(std > 1e-10 * np.abs(mean), std, 1)
        return torch.tensor(mean).float(), torch.tensor(std).float()

    def _moments_of(self, item: int) -> tuple[int, Array, Array]:
        if item not in self._moments:
            bag = self._features[item]
            self._moments[item] = len(bag), bag.mean(0, np.float64), bag.var(0, np.float64)
        return self._moments[item]
