"""A model's maps of one image, each with its truth."""

from dataclasses import dataclass

import numpy as np

from histopick._utils.arrays import Array
from histopick.miso.patches import Patches
from histopick.schemas.miso import MapName, MisoSettings

SALIENT_OVER_MEAN = 2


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
