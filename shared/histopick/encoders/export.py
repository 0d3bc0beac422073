"""An encoder as its own library keeps one: safetensors, a config and a model card."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch

from histopick._utils.files import write_together
from histopick.encoders.architecture import Architecture, ModelSpec
from histopick.encoders.building import library_of, saved_tensors
from histopick.encoders.features import Features
from histopick.encoders.timm_export import as_timm_model
from histopick.encoders.vit import Encoder
from histopick.encoders.weights import EncoderWeights
from histopick.encoders.wrapped import WrappedEncoder
from histopick.schemas.datasets import TILE_SIZE

CONFIG, PREPROCESSOR = "config.json", "preprocessor_config.json"
CARD, WEIGHTS = "README.md", "model.safetensors"
FILES = CONFIG, PREPROCESSOR, CARD, WEIGHTS
TIMM_EPS = 1e-6
_LOAD_IN_TIMM = [
    "import timm",
    "",
    # With `pretrained=True`, all but the newest timm and torch would unpickle the file.
    f'model = timm.create_model("local-dir:.", checkpoint_path="{WEIGHTS}").eval()',
]
_LOAD_HERE = [
    "import histopick",
    "",
    'model = histopick.encoders.load(".")',
    "features = model(images)",
]

Usage = tuple[str, list[str]]  # what it needs, and the code


def export(
    weights: EncoderWeights | Features,
    folder: Path,
    provenance: str,
    prefix_positions: int | None = None,
) -> list[Path]:
    """Write the files, all or none. `provenance` is Markdown that says how they were chosen.

    `prefix_positions` is how many rows a ViT's position embedding had before those of the patches.
    """
    encoder, spec = weights.encoder(), weights.architecture
    if isinstance(encoder, Encoder):
        own, (tensors, config) = encoder.architecture, as_timm_model(encoder, prefix_positions)
        configs, use = {CONFIG: config}, _instructions(_usage(own), TILE_SIZE, own)
    else:
        assert isinstance(spec, ModelSpec)
        tensors, configs = saved_tensors(spec, encoder.module), _configs_of(spec)
        use = _instructions(_usage_of(spec, encoder), spec.size, spec)
    copies = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}  # may be tied
    # The config marks the folder as ours, so it comes first. The weights make it a model.
    files = {
        **{name: json.dumps(config, indent=2).encode() for name, config in configs.items()},
        CARD: f"{provenance}\n## Use\n\n{use}".encode(),
        WEIGHTS: safetensors.torch.save(copies, {"format": "pt"}),
    }
    write_together(folder, files, replacing=FILES)
    return [folder / name for name in files]


def _instructions(usage: Usage, size: int, pixels: Architecture | ModelSpec) -> str:
    needs, lines, mean, std = usage[0], "\n".join(usage[1]), pixels.mean, pixels.std
    return (
        f"{needs} Run this in its folder. `images` are (N, 3, {size}, {size}) "
        f"in [0, 1], less the mean {mean} and over the SD {std}.\n\n```python\n{lines}\n```\n"
    )


def _configs_of(spec: ModelSpec) -> dict[str, dict[str, Any]]:
    ours = spec.model_dump(include={"pooling", "norm_eps"}, exclude_none=True)
    pixels = {"input_size": [3, spec.size, spec.size], "mean": spec.mean, "std": spec.std}
    if spec.kind == "factory":
        return {CONFIG: {"pretrained_cfg": pixels, "histopick": ours | {"model": spec.name}}}
    if spec.kind == "timm":
        model = {"architecture": spec.name, "num_classes": 0, "model_args": spec.arguments}
        return {CONFIG: model | {"pretrained_cfg": pixels | {"num_classes": 0}, "histopick": ours}}
    config = json.loads(library_of(spec)[1].to_json_string(use_diff=False))
    return {
        CONFIG: config | {"histopick": ours},
        PREPROCESSOR: {"image_mean": spec.mean, "image_std": spec.std},
    }


def _usage_of(spec: ModelSpec, encoder: WrappedEncoder) -> Usage:
    if spec.kind == "factory":
        module, _, function = spec.name.removeprefix("py:").partition(":")
        return f"It needs your module `{module}`.", [
            f"import {module}",
            "from safetensors.torch import load_file",
            "",
            f"model = {module}.{function}().eval()",
            f'model.load_state_dict(load_file("{WEIGHTS}"))',
            "features = model(images)",
        ]
    if spec.pooling or spec.norm_eps:
        return "It needs histopick, which sets its pooling and its norms as scored.", _LOAD_HERE
    if spec.kind == "timm":
        return "It needs timm.", [*_LOAD_IN_TIMM, "features = model(images)"]
    pooled = {"own": "pooler_output.flatten(1)", "class": "last_hidden_state[:, 0]"}
    output = pooled.get(encoder.pooling, "last_hidden_state.mean(1)")
    options = "".join(f", {name}={value}" for name, value in encoder.options.items())
    return "It needs transformers.", [
        "import transformers",
        "",
        'model = transformers.AutoModel.from_pretrained(".").eval()',
        f"features = model(images{options}).{output}",
    ]


def _usage(a: Architecture) -> Usage:
    if a.experts:
        lacking = f"its Soft-MoE blocks of {a.experts} experts"
        return f"It needs histopick, since timm lacks {lacking}.", _LOAD_HERE
    lines = [*_LOAD_IN_TIMM]
    if a.norm_eps != TIMM_EPS:
        lines += [
            "for layer in model.modules():  # timm's config has no place for this",
            '    if hasattr(layer, "eps"):',
            f"        layer.eps = {a.norm_eps}",
        ]
    lines.append("features = model(images)")
    if a.pooling == "class_and_mean":
        patches = f"features[:, {1 + a.registers}:].mean(1)"
        lines += [f"features = torch.cat([features[:, 0], {patches}], dim=1)"]
        lines.insert(1, "import torch")
    return "It needs timm 1.0.16 or later.", lines
