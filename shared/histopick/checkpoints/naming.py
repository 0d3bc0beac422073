"""The models that `--model`, a config or a trainer's settings name."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import timm
import torch
from timm.models.vision_transformer import Block, VisionTransformer

from histopick.checkpoints import files
from histopick.checkpoints.layouts.base import hints_from
from histopick.checkpoints.sidecars import Hints, SidecarConfig, library_config
from histopick.encoders import factories
from histopick.encoders.architecture import ModelSpec, checked
from histopick.encoders.building import skeleton_of, used_arguments
from histopick.encoders.wrapped import WrappedEncoder, pixel_statistics
from histopick.errors import InputError
from histopick.schemas.datasets import TILE_SIZE

Config = Mapping[str, Any]

_PLAIN_IN_TRANSFORMERS = ("vit", "vit_mae", "vit_msn", "dinov2", "dinov2_with_registers")


@dataclass(frozen=True)
class NamedModel:
    config: Config  # as its library would save it
    pixels: Hints  # the mean and SD, as far as anything gives them
    are_pixels_stated: bool

    @property
    def spec(self) -> ModelSpec:
        config, own = self.config, self.config.get("histopick", {})  # our exports have that
        fields = hints_from(own, {"pooling": "pooling", "norm_eps": "norm_eps"}) | self.pixels
        if "model" in own:
            code = factories.code_digest(own["model"])
            fields |= {"kind": "factory", "name": own["model"], "code": code}
        elif "architecture" in config:
            arguments = hints_from(config, {"global_pool": "global_pool"})
            arguments = used_arguments(arguments | config.get("model_args", {}))
            fields |= {"kind": "timm", "name": config["architecture"], "arguments": arguments}
        else:
            arguments = {k: v for k, v in used_arguments(config).items() if k != "model_type"}
            fields |= {"kind": "hf", "name": config["model_type"], "arguments": arguments}
        return checked(ModelSpec, fields)

    def variants(self) -> Iterator[ModelSpec]:
        """Yield the specs to try: with tiles as they are, or else with the model's own size."""
        spec, size = self.spec, self._own_size()
        if size == TILE_SIZE or _takes(spec) or not _takes(sized := _with(spec, size=size)):
            yield spec
            return
        yield sized
        if spec.kind == "timm":  # it may have been built for tiles
            yield _with(spec, arguments=spec.arguments | {"img_size": TILE_SIZE})

    def plain_vit(self) -> Hints | None:
        """Return its shape and settings, if it is one that `ViT` computes exactly."""
        if (spec := self.spec).kind == "hf":
            names = {"hidden_size": "width", "num_hidden_layers": "depth"}
            return hints_from(self.config, names) if spec.name in _PLAIN_IN_TRANSFORMERS else None
        if spec.kind != "timm" or type(vit := skeleton_of(spec).module) is not VisionTransformer:
            return None
        block: Any = vit.blocks[0]
        is_plain = type(block) is Block and isinstance(block.norm1, torch.nn.LayerNorm)
        is_plain &= not getattr(vit, "pool_include_prefix", False)
        if not (is_plain and vit.global_pool in ("token", "avg", "")):
            return None
        return {"width": vit.embed_dim, "depth": len(vit.blocks)}

    def dinov3(self) -> Hints | None:
        """Return its shape if it is DINOv3, so that other writers' tensors can be translated for
        it.
        """
        if "dinov3" not in self.spec.name or "vit" not in self.spec.name:
            return None
        module: Any = skeleton_of(self.spec).module
        depth = len(module.blocks) if self.spec.kind == "timm" else module.config.num_hidden_layers
        return {"width": skeleton_of(self.spec).width, "depth": depth}

    def _own_size(self) -> int:
        config = self.config
        size = (
            config.get("model_args", {}).get("img_size")
            or config.get("pretrained_cfg", {}).get("input_size")
            or (config.get("vision_config") or config).get("image_size", TILE_SIZE)
        )
        return int(size[-1] if isinstance(size, list | tuple) else size)


def named_models(model: str | None, sidecar: SidecarConfig) -> list[NamedModel]:
    """List the models that are named, the strongest claim first."""
    beside, stated = sidecar.library, sidecar.pixels()
    if model:
        config = _config_of(model, sidecar)
        is_the_same = _name_in(config) == _name_in(beside)  # then that has its arguments too
        config = {**config, **beside} if is_the_same else config
        own = _pixels_in(config)
        stated = _pixels_in(beside) or stated or (own if model.startswith("hf:") else {})
        return [NamedModel(config, stated or own, bool(stated))]
    found = []
    if _name_in(beside):
        pixels = _pixels_in(beside) or stated
        found.append(NamedModel(beside, pixels, bool(pixels)))
    for name in sidecar.model_names():
        if timm.is_model(name := name.removeprefix("timm/")) and ":" not in name:
            with suppress(InputError):
                config = _config_of(f"timm:{name}", sidecar)
                # Its trainer need not have used the statistics of timm's own weights.
                found.append(NamedModel(config, stated or _pixels_in(config), bool(stated)))
    return [named if named.pixels else _with_usual_pixels(named) for named in found]


def _config_of(model: str, sidecar: SidecarConfig) -> Config:
    kind, _, name = model.partition(":")
    if kind == "hf":
        if not _name_in(config := library_config(files.download_configs(name))):
            raise InputError(f"the config of {model} names no model of timm or transformers.")
        return config
    if kind == "py":
        module = skeleton_of(ModelSpec(kind="factory", name=model)).module
        own = pixel_statistics(module).model_dump(exclude_none=True)
        return {"histopick": {"model": model}, "pretrained_cfg": own}
    is_stated = name.partition(".")[0] in {n.partition(".")[0] for n in sidecar.model_names()}
    arguments = used_arguments(sidecar.timm_arguments()) if is_stated else {}
    spec = checked(ModelSpec, {"kind": "timm", "name": name, "arguments": arguments})
    built: Any = skeleton_of(spec).module
    config = {
        "architecture": name.partition(".")[0],
        "model_args": arguments,
        "pretrained_cfg": built.pretrained_cfg,
    }
    # The class token is only the default, which an `fc_norm` among the tensors belies.
    is_pooled = type(built) is VisionTransformer and built.global_pool != "token"
    return config | ({"global_pool": built.global_pool} if is_pooled else {})


def _name_in(config: Config) -> object:
    ours = own.get("model") if isinstance(own := config.get("histopick"), dict) else None
    return ours or config.get("architecture") or config.get("model_type")


def _pixels_in(config: Config) -> Hints:
    if config.get("do_normalize") is False:
        return {"mean": (0, 0, 0), "std": (1, 1, 1)}
    pixels = hints_from(config.get("pretrained_cfg", config), {"mean": "mean", "std": "std"})
    return pixels | hints_from(config, {"image_mean": "mean", "image_std": "std"})


def _with_usual_pixels(named: NamedModel) -> NamedModel:
    name = str(named.config.get("architecture"))
    usual = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    return replace(named, pixels={"mean": usual.mean, "std": usual.std} if usual else {})


def _with(spec: ModelSpec, **changes: Any) -> ModelSpec:
    return checked(ModelSpec, spec.model_dump() | changes)


def _takes(spec: ModelSpec) -> bool:
    encoder = WrappedEncoder(skeleton_of(spec).module, size=spec.size)
    try:
        with torch.no_grad():
            encoder(torch.empty(1, 3, TILE_SIZE, TILE_SIZE, device="meta"))
    except Exception:  # each library refuses a size in its own way
        return False
    return True
