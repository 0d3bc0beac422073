"""Each writer's names for a ViT's tensors. To add a writer, list its two functions here."""

from histopick.checkpoints.layouts import dino, libraries
from histopick.checkpoints.layouts.base import Source, Translation

# The first that recognises an encoder translates it.
_LAYOUTS = (
    (dino.is_dinov3, dino.from_dinov3),
    (libraries.is_transformers, libraries.from_transformers),
    (libraries.is_openmmlab, libraries.from_openmmlab),
    (dino.is_dinov2, dino.from_dinov2),
    (dino.is_dino, dino.from_dino),
)


def translated(source: Source) -> Translation:
    translators = (translate for recognises, translate in _LAYOUTS if recognises(source))
    return next(translators, libraries.from_timm)(source)
