"""Build what a `ModelSpec` names. No weights are downloaded, and no hub's code is run."""

import copy
import re
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import timm
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from histopick.encoders import factories
from histopick.encoders.architecture import ModelSpec
from histopick.encoders.base import Tensors
from histopick.encoders.keys import unwrapped
from histopick.encoders.wrapped import WrappedEncoder, pixel_statistics
from histopick.errors import InputError
from histopick.schemas.datasets import TILE_SIZE

# Arguments that would fetch files or kernels, or that say nothing of the features.
_UNUSED_ARGUMENT = re.compile(
    r"^_|_implementation$|pretrained|checkpoint|cache_dir|device|dtype|^(backbone|model_name"
    r"|auto_map|architectures|transformers_version|id2label|label2id|num_classes|features_only"
    r"|return_dict|scriptable|histopick)$"
)
_IN_PLACE = re.compile(r"(?!requires_grad)[a-z]\w*_")
# They change nothing in an unmasked image's features, and not every writer saves them.
is_optional = re.compile(r"(.*\.)?(num_batches_tracked|mask_token)").fullmatch


@dataclass(frozen=True)
class Skeleton:
    """A model without its weights."""

    module: nn.Module
    tensors: Tensors  # those that it needs, by the names that they are stored under
    namings: list[dict[str, str]]  # each from the names in a file to those
    unsaved: set[str]  # buffers that it computes itself, and that older versions saved
    width: int | None  # of its features


@lru_cache(maxsize=8)
def skeleton_of(spec: ModelSpec) -> Skeleton:
    module = _built(spec)
    state, names = module.state_dict(), _stored_names(spec, module)
    names = {own: name for own, name in names.items() if not is_optional(own)}
    # `nn.Sequential(*resnet.children())`, as lightly's examples have it, numbers the parts.
    numbers = {child: str(number) for number, child in enumerate(module._modules)}
    numbered = {
        re.sub(r"^[^.]+", lambda part: numbers.get(part[0], part[0]), own): name
        for own, name in names.items()
    }
    namings = [
        {n: n for n in names.values()},
        {unwrapped(o): n for o, n in names.items()},
        numbered,
    ]
    tensors = {name: state[own].to("meta") for own, name in names.items()}
    unsaved = {name for name, _ in module.named_buffers()} - state.keys()
    width = _width(spec, module)
    if spec.kind == "factory":  # whose module may be the user's own, which must keep its weights
        own, module = pixel_statistics(module), nn.Module()
        module.pretrained_cfg = own.model_dump(exclude_none=True)  # type: ignore[assignment]
    return Skeleton(module.to_empty(device="meta"), tensors, namings, unsaved, width)


def encoder_of(spec: ModelSpec, tensors: Tensors | None) -> WrappedEncoder:
    """Build the encoder from `tensors`, which are checked already, or else with new weights."""
    module = _built(spec, with_weights=tensors is None)
    if tensors is None and spec.kind == "factory":  # which may have loaded trained ones
        for layer in (module := copy.deepcopy(module)).modules():
            for reset in ("reset_parameters", "_reset_parameters"):
                getattr(layer, reset, lambda: None)()
    if tensors is not None:
        state, names = module.state_dict(), _stored_names(spec, module)
        for own, like in state.items():
            found = tensors.get(names[own])
            state[own] = torch.zeros(like.shape) if found is None else found
            state[own] = state[own].to(torch.float32 if like.is_floating_point() else like.dtype)
        module.load_state_dict(state, assign=True)
    for layer in module.modules() if spec.norm_eps else ():
        if isinstance(layer, nn.LayerNorm):
            layer.eps = spec.norm_eps or layer.eps
    return WrappedEncoder(module, spec.mean, spec.std, spec.size, spec.pooling).eval()


def saved_tensors(spec: ModelSpec, module: nn.Module) -> Tensors:
    """Return the tensors under the names that its library would give them in a file."""
    state = module.state_dict()
    return {name: state[own] for own, name in _stored_names(spec, module).items()}


def library_of(spec: ModelSpec) -> Any:
    """Return the class and the config of an `hf` model."""
    import transformers  # slow to import

    config = transformers.AutoConfig.for_model(spec.name, **used_arguments(spec.arguments))
    config = getattr(config, "vision_config", config)  # of CLIP and its kin
    return transformers.MODEL_MAPPING[type(config)], config


def used_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: used_arguments(value) if isinstance(value, dict) else value
        for key, value in arguments.items()
        if not _UNUSED_ARGUMENT.search(key)
    }


def _built(spec: ModelSpec, *, with_weights: bool = False) -> nn.Module:
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            if spec.kind == "factory":
                module = _from_factory(spec.name)
            else:
                with nullcontext() if with_weights else _Uninitialised():
                    module = (_from_timm if spec.kind == "timm" else _from_transformers)(spec)
    except InputError:
        raise
    except Exception as error:  # a model's constructor may raise any type
        raise InputError(f"{spec.describe()} could not be built ({error!r}).") from error
    return module.eval()


def _from_factory(name: str) -> nn.Module:
    module = factories.function_named(name)()
    if not isinstance(module, nn.Module):
        raise InputError(f"{name} must give an nn.Module, and gave a {type(module).__name__}.")
    return module.float().cpu()


def _from_timm(spec: ModelSpec) -> nn.Module:
    if ":" in spec.name or not timm.is_model(spec.name):
        raise InputError(f"timm has no model {spec.name}. See `timm.list_models()`.")
    module: nn.Module = timm.create_model(
        spec.name, num_classes=0, **used_arguments(spec.arguments)
    )
    return module


def _from_transformers(spec: ModelSpec) -> nn.Module:
    model_class, config = library_of(spec)
    if model_class.main_input_name != "pixel_values":
        raise InputError(f"{spec.describe()} takes no images.")
    module: nn.Module = model_class(config)
    if hasattr(getattr(module, "pooler", None), "dense"):  # only a classifier would train it
        module.pooler = None  # type: ignore[assignment]
    return module


class _Uninitialised(TorchFunctionMode):
    """Parameters that nothing writes to take no time and no memory.

    The meta device would do so too, but it loses the buffers that no file holds.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        target = args[0] if args else (kwargs or {}).get("tensor")
        if isinstance(target, nn.Parameter) and _IN_PLACE.fullmatch(function.__name__):
            return target
        return function(*args, **kwargs or {})


def _stored_names(spec: ModelSpec, module: nn.Module) -> dict[str, str]:
    """Map the module's names to a file's. transformers saves under older, lasting names."""
    state = module.state_dict()
    names = {own: unwrapped(own) for own in state}
    if spec.kind == "hf" and find_spec("transformers.core_model_loading"):  # new in version 5
        from transformers.core_model_loading import revert_weight_conversion

        own_names = {id(tensor): own for own, tensor in state.items()}
        saved = revert_weight_conversion(module, dict(state))  # type: ignore[arg-type]
        names |= {own_names[id(t)]: name for name, t in saved.items() if id(t) in own_names}
    return names


def _width(spec: ModelSpec, module: Any) -> int | None:
    if spec.kind == "factory":  # this also tries it out
        with torch.no_grad():
            return int(WrappedEncoder(module)(torch.zeros(1, 3, TILE_SIZE, TILE_SIZE)).shape[1])
    if spec.kind == "timm":
        return getattr(module, "head_hidden_size", None)
    stages = getattr(module.config, "hidden_sizes", None) or [None]
    width: int | None = getattr(module.config, "hidden_size", stages[-1])
    return width
