"""An image's patches on two grids, and maps stitched from a value for each."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from histopick._utils.arrays import Array
from histopick.schemas.miso import MapName, MisoSettings

BACKGROUND_MARGIN = 0.05
SALIENT_OVER_MEAN = 2


@dataclass(frozen=True)
class Patches:
    """Positions count cells of half a patch: the first grid's are even, and the second's odd."""

    size: int
    shape: tuple[int, int]  # of the maps, in cells
    rows: Array
    columns: Array
    means: Array

    @classmethod
    def of(cls, image: Array, size: int) -> Self:
        """Cut an image into all the patches that are whole."""
        half = size // 2
        down, across = (side // half for side in image.shape)
        strips = (
            image[: down * half].reshape(down, half, image.shape[1]).sum(axis=1, dtype=np.uint16)
        )
        cells = strips[:, : across * half].reshape(down, across, half).sum(axis=2)
        sums = cells[:-1, :-1] + cells[1:, :-1] + cells[:-1, 1:] + cells[1:, 1:]
        rows, columns = np.nonzero(np.indices(sums.shape).sum(axis=0) % 2 == 0)
        height, width = (2 * (side // size) + 3 for side in image.shape)
        return cls(size, (height, width), rows, columns, sums[rows, columns] / (255 * size**2))

    def __len__(self) -> int:
        return len(self.means)

    def without_background(self, settings: MisoSettings) -> Self:
        background = 0 if settings.scenario == "MISO-2" else 0.5
        kept = np.abs(self.means - background) >= BACKGROUND_MARGIN
        return type(self)(
            self.size, self.shape, self.rows[kept], self.columns[kept], self.means[kept]
        )

    def cut(self, image: Array, number: int) -> Array:
        top, left = self.rows[number] * self.size // 2, self.columns[number] * self.size // 2
        return image[top : top + self.size, left : left + self.size]

    def stitch(self, values: Array, elsewhere: float = 0) -> Array:
        """Return each cell's mean over the one or two patches that cover it."""
        sums, counts = self._spread(values), self._spread(np.ones(len(self)))
        return np.where(counts > 0, sums / np.maximum(counts, 1), elsewhere)

    def stitch_as_published(self, values: Array, elsewhere: float = 0) -> Array:
        """Return the mean of both grids, in which a dropped patch counts as `elsewhere`."""
        grids = np.zeros(self.shape)
        grids[:-1, :-1] += elsewhere
        grids[1:, 1:] += elsewhere
        return (grids + self._spread(values - elsewhere)) / 2

    def _spread(self, values: Array) -> Array:
        sums = np.zeros(self.shape)
        for down, across in np.ndindex(2, 2):
            sums[self.rows + down, self.columns + across] += values
        return sums


@dataclass(frozen=True)
class Verdicts:
    """What a model says of each patch."""

    probabilities: Array  # of class 1
    explanations: dict[MapName, Array]


def maps_of(
    settings: MisoSettings,
    patches: Patches,
    verdicts: Verdicts,
    label: int,
    *,
    is_cold: bool,
    twin: Patches | None = None,
) -> dict[MapName, tuple[Array, Array]]:
    """Build an image's maps. `twin` is, for GSP, the patches of the same image without its disc."""
    published = settings.published_maps
    stitch = Patches.stitch_as_published if published else Patches.stitch

    def brightness(of: Patches) -> Array:
        kept = of.without_background(settings)
        return stitch(kept, kept.means, -1)

    levels = brightness(patches)
    is_dark = (levels >= 0) & (levels < 0.5)
    if twin is not None:
        truth = is_dark & (levels != brightness(twin))
    else:
        truth = is_dark if is_cold else levels > (0 if settings.scenario == "MISO-2" else 0.5)

    maps: dict[MapName, tuple[Array, Array]] = {}
    if settings.scenario != "GSP":
        p, sign = verdicts.probabilities, 1 if label else -1
        votes = (p > 0.5).astype(float)
        confidence = stitch(patches, p - 1 + votes, 0)
        if published:
            cover = stitch(patches, np.ones(len(p)), 0)
            agreement, confidence = cover * (stitch(patches, votes, -1) - 0.5), cover * confidence
        else:
            agreement = stitch(patches, votes - 0.5, 0)
        strength = 1 - levels if is_cold and not published else levels
        maps["ppm"] = sign * agreement > 0, truth
        maps["pcm"] = np.maximum(0, sign * confidence), np.where(truth, strength, 0)
    for name, values in verdicts.explanations.items():
        stitched = stitch(patches, values, 0)
        maps[name] = stitched > SALIENT_OVER_MEAN * stitched.mean(), truth
    return maps
