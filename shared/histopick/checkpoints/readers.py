"""Two ways to read an encoder: translate a ViT's tensors, or give them to a named model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from histopick.checkpoints.layouts import translated
from histopick.checkpoints.layouts.base import Source, depth_of, width_of
from histopick.checkpoints.layouts.libraries import stated_by_timm, stated_by_transformers
from histopick.checkpoints.naming import NamedModel
from histopick.checkpoints.sidecars import Hints, SidecarConfig
from histopick.encoders.architecture import IMAGENET_MEAN, IMAGENET_STD, Architecture, ModelSpec
from histopick.encoders.base import Tensors
from histopick.encoders.building import is_optional, skeleton_of
from histopick.encoders.keys import BESIDE_ENCODER, UnreadLayoutError, prefixes, under
from histopick.encoders.weights import EncoderWeights
from histopick.schemas.datasets import TILE_SIZE

VIT_KEY = re.compile(
    r"(|.*?\.)(?:(?:embeddings\.)?cls_token|patch_embed\.proj(?:ection)?\.weight"
    r"|embeddings\.position_embeddings)"
)
# By reader version: the widths at which timm's heads are not 64 wide.
_HEADS_BY_WIDTH = {1: {1280: 16}, 2: {1152: 16, 1280: 16, 1408: 16, 1664: 16}}
_WIDTHS = {"tiny": 192, "small": 384, "base": 768, "large": 1024, "huge": 1280, "giant2": 1536}
_MOCO_SMALL = {"width": 384, "heads": 12}


class Read(NamedTuple):
    weights: EncoderWeights
    assumed: Hints
    notes: tuple[str, ...] = ()
    prefix_positions: int | None = None


@dataclass(frozen=True)
class Translator:
    sidecar: SidecarConfig
    keys: list[str]  # all of the file's
    version: int
    named: NamedModel | None = None  # a plain ViT, or DINOv3

    def places(self, outlines: Tensors) -> list[str]:
        return prefixes(VIT_KEY, outlines)

    def needs(self, key: str) -> bool:
        return not BESIDE_ENCODER.match(key)

    def read(self, name: str, source: Source, head: Tensors) -> Read:
        source = replace(source, config=self.named.config) if self.named else source
        found = translated(source)
        tensors = {key: tensor for key, tensor in found.tensors.items() if self.needs(key)}
        width = width_of(name, tensors)
        usual = {
            "heads": self._usual_heads(width),
            "norm_eps": 1e-6,
            "activation": "gelu",
            "position_resize": "antialias",
            "pooling": "class" if "cls_token" in tensors else "mean",
            "mean": IMAGENET_MEAN,
            "std": IMAGENET_STD,
        } | found.usual
        stated = {"heads": usual["heads"]} if self._is_size_named(width) else {}
        stated |= self.sidecar.hints(width) | found.stated
        if named := self.named:
            self._require_shape(name, named, {"width": width, "depth": depth_of(tensors)})
            stated = _settings_of(named, tensors) | stated
            stated = {key: value for key, value in stated.items() if key not in named.pixels}
            (stated if named.are_pixels_stated else usual).update(named.pixels)
        architecture, own = found.infer(name, tensors, usual | stated)
        assumed = {k: v for k, v in usual.items() if k not in stated and _matters(k, architecture)}
        rows = [each["pos_embed"].shape[1] for each in (tensors, own) if "pos_embed" in each]
        prefix = rows[0] - rows[1] if len(rows) == 2 else None
        return Read(EncoderWeights(name, architecture, own, head), assumed, found.notes, prefix)

    @cached_property
    def _is_moco(self) -> bool:
        return all(any(f"{w}_encoder." in k for k in self.keys) for w in ("base", "momentum"))

    def _usual_heads(self, width: int) -> int:
        if self.version > 1 and self._is_moco and width == _MOCO_SMALL["width"]:
            return _MOCO_SMALL["heads"]
        return _HEADS_BY_WIDTH[self.version].get(width, max(1, width // 64))

    def _is_size_named(self, width: int) -> bool:
        """Tell whether a name such as `vit_base` gives the heads.

        Trainers differ on `vit_small`.
        """
        is_known = self._is_moco or any(re.match(r"(model\.)?teacher\.", k) for k in self.keys)
        sizes = {re.sub(r"^(vit|deit)_", "", name) for name in self.sidecar.model_names()}
        return any(_WIDTHS.get(size) == width and (size != "small" or is_known) for size in sizes)

    def _require_shape(self, name: str, named: NamedModel, shape: Hints) -> None:
        if (wanted := shape | (named.plain_vit() or named.dinov3() or {})) != shape:
            raise UnreadLayoutError(
                f"its {name} is {shape['width']} wide and {shape['depth']} deep, but "
                f"{named.spec.describe()} is {wanted['width']} wide and {wanted['depth']} deep."
            )


@dataclass(frozen=True)
class Wrapper:
    named: NamedModel

    def places(self, outlines: Tensors) -> list[str]:
        """Find where most of its tensors lie: in their shapes or, failing that, by their names."""
        by_name, by_shape = dict[str, None](), dict[str, None]()
        for spec, naming in self._readings():
            needed, keys = skeleton_of(spec).tensors, [*naming]
            anchors = "|".join(map(re.escape, keys[:: max(1, len(keys) // 4)]))
            for place in prefixes(re.compile(rf"(|.*?\.)(?:{anchors})"), outlines):
                found = [(outlines[place + k], naming[k]) for k in keys if place + k in outlines]
                if 2 * len(found) > len(keys):
                    by_name[place] = None
                if 2 * sum(t.shape == needed[name].shape for t, name in found) > len(keys):
                    by_shape[place] = None
        return [place for place in by_shape or by_name if "text" not in place]  # CLIP's is alike

    def needs(self, key: str) -> bool:
        return any(key in naming for _, naming in self._readings())

    def read(self, name: str, source: Source, head: Tensors) -> Read:
        def fit(reading: tuple[ModelSpec, dict[str, str]]) -> tuple[int, int]:
            needed, naming = skeleton_of(reading[0]).tensors, reading[1]
            found = [(t, needed[naming[k]]) for k, t in source.tensors.items() if k in naming]
            return len(found), sum(tensor.shape == like.shape for tensor, like in found)

        spec, naming = max(self._readings(), key=fit)
        unsaved = skeleton_of(spec).unsaved
        tensors = {
            naming.get(key, key): tensor
            for key, tensor in source.tensors.items()
            if key in naming
            or not (BESIDE_ENCODER.match(key) or is_optional(key) or key in unsaved)
        }
        assumed = {} if self.named.are_pixels_stated else {"mean": spec.mean, "std": spec.std}
        resized = f"{spec.describe()} takes only {spec.size} pixels, so tiles are resized to that."
        notes = () if spec.size == TILE_SIZE else (resized,)
        return Read(EncoderWeights(name, spec, tensors, head), assumed, notes)

    @cached_property
    def _variants(self) -> list[ModelSpec]:
        return [*self.named.variants()]

    def _readings(self) -> Iterator[tuple[ModelSpec, dict[str, str]]]:
        return ((spec, naming) for spec in self._variants for naming in skeleton_of(spec).namings)


Reader = Translator | Wrapper


def source_at(place: str, tensors: Tensors, others: list[str]) -> Tensors:
    """Return the tensors at a place, without another copy that lies within it."""
    inner = tuple(other for other in others if other != place and other.startswith(place))
    return under(place, {key: t for key, t in tensors.items() if not key.startswith(inner)})


def _settings_of(named: NamedModel, tensors: Tensors) -> Hints:
    """Return the named model's settings, which hold whichever writer's names the tensors have."""
    stated_in = stated_by_timm if "architecture" in named.config else stated_by_transformers
    return stated_in(named.config, tensors)


def _matters(setting: str, architecture: Architecture | ModelSpec) -> bool:
    if not isinstance(architecture, Architecture):
        return setting not in ("activation", "position_resize")
    if setting == "position_resize":
        return architecture.grid != TILE_SIZE // architecture.patch
    return setting != "activation" or architecture.mlp == "plain"
