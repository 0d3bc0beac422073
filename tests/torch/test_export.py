import re
import subprocess
import sys

import torch

from histopick import encoders
from histopick.checkpoints.checkpoint import read_checkpoint
from histopick.encoders.architecture import Architecture
from histopick.encoders.export import export
from histopick.encoders.vit import ViT
from histopick.encoders.weights import EncoderWeights
from tools.fixtures.miniatures import shaken
from tools.fixtures.models import miniature, save_with_config

SMALL = {"width": 24, "depth": 2, "heads": 2, "patch": 32, "grid": 7, "mlp_width": 50}
KINDS = [
    {},
    {
        "mlp": "swiglu",
        "layer_scale": True,
        "registers": 4,
        "patch": 14,
        "grid": 37,
        "position_resize": "offset",
    },
    {"norm_eps": 1e-2, "activation": "quick_gelu", "pre_norm": True, "qkv_bias": False},
    {"mlp": "swiglu", "pooling": "class_and_mean", "registers": 2},
    {"pooling": "mean"},
    {"pooling": "mean", "class_token": False, "registers": 1},
    {"pooling": "mean_then_norm"},
]
CHECK = """
import os, sys, torch
sys.modules["histopick"] = None  # so that importing it fails
for folder in sys.argv[1:]:
    os.chdir(folder)
    images, expected = torch.load("expected.pt")
    exec(open("use.py").read())
    torch.testing.assert_close(features, expected, atol=1e-4, rtol=0, msg=folder)
"""


def exported(folder, **changes):
    architecture = Architecture(**SMALL | changes)
    tensors = shaken(ViT(architecture)).state_dict()
    return checked_export(folder, EncoderWeights("model", architecture, tensors, {}))


def checked_export(folder, weights):
    encoder, images = weights.encoder(), torch.randn(2, 3, 224, 224)
    export(weights, folder, "# Card")
    torch.testing.assert_close(encoders.load(folder)(images), encoder(images))
    (folder / "use.py").write_text(
        re.search("```python(.*)```", (folder / "README.md").read_text(), re.S)[1]
    )
    torch.save((images, encoder(images)), folder / "expected.pt")
    return folder


def test_the_model_cards_code_gives_our_features_without_histopick(tmp_path):
    folders = [exported(tmp_path / str(number), **kind) for number, kind in enumerate(KINDS)]
    for name in ("convnext", "dinov3", "hf resnet", "hf dinov3"):
        save_with_config(miniature(name), tmp_path / name)
        weights = read_checkpoint(tmp_path / name / "model.safetensors").branch("student")
        folders.append(checked_export(tmp_path / f"{name} exported", weights))
    result = subprocess.run([sys.executable, "-c", CHECK, *folders], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_soft_moe_export_says_what_it_needs(tmp_path):
    assert "It needs histopick" in (exported(tmp_path, experts=2) / "README.md").read_text()
