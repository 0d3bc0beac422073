"""What a checkpoint, and the configs beside it, say of its model."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from histopick.checkpoints.containers.base import flattened
from histopick.checkpoints.files import library_configs, trainer_configs
from histopick.encoders.keys import under
from histopick.errors import InputError

# Fields of `Architecture` that the tensors' shapes do not show.
Hints = dict[str, Any]

# A setting below any other name may be of something else, such as a probe or a stain.
_ABOUT_THE_ENCODER = re.compile(
    r"(\w*(args|cfg|config|params|parameters)|conf|meta|opts?|kwargs|\d+|arch|net(work)?|model"
    r"|module|(vision_|image_)?(backbone|encoder|model)|student|teacher|trunk|vit|train(ing)?"
    r"|data(set|module|_preprocessor)?|crops|preprocess\w*|transforms?|aug(ment\w*)?"
    r"|normali[sz](e|ation)|norm)\."
)
_MODEL_NAME = r"(timm_|student_)?(arch|architecture|model|backbone|encoder)(_name|\.name|\.type)?"
_HEADS = r"(num_|n_|num_attention_)?heads|nhead"
_PIXELS = r"((rgb|image|img|pixel|norm|normalize|data|dataset)_)?"
_NORM_LAYERS = {"layernorm": 1e-6, "layernormbf16": 1e-5}  # as DINOv3's trainer names them


@dataclass(frozen=True)
class SidecarConfig:
    library: Mapping[str, Any] = field(default_factory=dict)  # timm's or transformers' configs
    settings: Mapping[str, Any] = field(default_factory=dict)  # a trainer's, with dotted keys
    notes: tuple[str, ...] = ()

    @classmethod
    def beside(cls, path: Path) -> "SidecarConfig":
        settings, notes = dict[str, Any](), []
        for file in trainer_configs(path):
            try:
                settings |= flattened(yaml.load(file.read_bytes(), _InertLoader))
            except (InputError, RecursionError, ValueError, yaml.YAMLError):
                notes.append(f"The {file.name} of its run is not valid YAML, and was not used.")
        return cls(library_config(path), settings, tuple(notes))

    def model_names(self) -> list[str]:
        return [*dict.fromkeys(v for v in self._values(_MODEL_NAME) if isinstance(v, str))]

    def timm_arguments(self) -> dict[str, Any]:
        """Return timm's arguments, as its train.py keeps them or Hydra does for
        `timm.create_model`.
        """
        pattern = re.compile(r"(.*\.)?model_(kwargs|args)\.(\w+)")
        found = {m[3]: v for key, v in self.settings.items() if (m := pattern.fullmatch(key))}
        for key, target in self.settings.items():
            if key.endswith("_target_") and target == "timm.create_model":
                beside = under(key.removesuffix("_target_"), self.settings)
                found |= {name: value for name, value in beside.items() if "." not in name}
        pooling = self._the("gp|global_pool", lambda value: isinstance(value, str) and value)
        return found | ({"global_pool": pooling} if pooling else {})

    def pixels(self) -> Hints:
        mean, std = (self._the(_PIXELS + name, _as_triple) for name in ("mean", "std"))
        if not (mean and std and min(std) > 0 and min(mean) >= 0):
            return {}
        scale = 255 if min(std) > 2 else 1  # OpenMMLab counts in grey levels
        return {"mean": [v / scale for v in mean], "std": [v / scale for v in std]}

    def hints(self, width: int) -> Hints:
        """Return what is stated about a ViT of that width."""
        found = {
            "heads": self._the(_HEADS, lambda n: type(n) is int and n > 0 and not width % n and n),
            "norm_eps": self._the("(layer_)?norm_eps", _as_epsilon)
            or self._the("norm_layer", lambda name: _NORM_LAYERS.get(str(name))),
            "position_resize": self._position_resize(),
        }
        return {name: value for name, value in found.items() if value} | self.pixels()

    def states_bfloat16(self) -> bool:
        """Tell whether the model was trained in bfloat16, as its library or its trainer says."""
        named = r"(.*\.)?((torch|param|amp)_dtype|dtype|(mixed_)?precision)"
        values = (v for k, v in {**self.settings, **self.library}.items() if re.fullmatch(named, k))
        return any(re.match(r"(torch\.)?(bf16|bfloat16)", str(value)) for value in values)

    def _position_resize(self) -> str | None:
        """Read DINOv2's two settings, of which the first wins."""
        if self._the("interpolate_antialias", bool):
            return "antialias"
        offsets = [*self._values("interpolate_offset")]
        return ("offset" if offsets[0] else "plain") if offsets else None

    def _the(self, name: str, parsed: Callable[[Any], Any]) -> Any:
        """Return a setting, or None where the sources disagree, so that it counts as assumed."""
        values = {*filter(None, map(parsed, self._values(name)))}
        return values.pop() if len(values) == 1 else None

    def _values(self, name: str) -> Iterator[Any]:
        pattern = re.compile(rf"(.*?\.)??(?:{name})")
        for key, value in self.settings.items():
            match = pattern.fullmatch(key.lower())
            parents = (match[1] or "").split(".")[:-1] if match else ()
            if match and all(_ABOUT_THE_ENCODER.fullmatch(f"{each}.") for each in parents):
                yield value


def library_config(path: Path) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for file in library_configs(path):
        try:
            config |= json.loads(file.read_bytes())
        except (RecursionError, TypeError, ValueError) as error:
            raise InputError(f"the {file.name} beside it is not a JSON object ({error}).") from None
    return config


class _InertLoader(yaml.SafeLoader):
    """Trainers dump Python objects too. A tuple is kept, and any other is skipped."""


_InertLoader.add_multi_constructor(
    "", lambda loader, tag, node: loader.construct_sequence(node) if "tuple" in tag else None
)


def _as_triple(value: object) -> tuple[float, ...] | None:
    match value:
        case [int() | float(), int() | float(), int() | float()]:
            return tuple(map(float, value))
    return None


def _as_epsilon(value: object) -> float | None:
    # YAML takes 1e-6 for text.
    is_a_number = re.fullmatch(r"\d*\.?\d+(e-\d+)?", str(value))
    return float(str(value)) if is_a_number and float(str(value)) < 0.1 else None
