"""Foundation models' architectures in miniature, with the configs that their hub pages have."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import save_file
from timm.layers import SwiGLUPacked

from histopick import InputError, encoders
from tools.fixtures.miniatures import shaken

SMALL = {"embed_dim": 48, "depth": 2, "num_heads": 4, "img_size": 224, "num_classes": 0}
VIRCHOW = {"init_values": 1e-5, "mlp_ratio": 5.3375, "global_pool": "", "dynamic_img_size": True}
GATED = {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU}  # given in code, not in the config


def class_and_mean(first_patch):
    return lambda tokens: torch.cat([tokens[:, 0], tokens[:, first_patch:].mean(1)], dim=-1)


MODELS = {
    "UNI": ("vit_large_patch16_224", {"init_values": 1.0, "dynamic_img_size": True}, {}, None),
    "Virchow": ("vit_huge_patch14_224", VIRCHOW | {"embed_dim": 96}, GATED, class_and_mean(1)),
    "Virchow2": (
        "vit_huge_patch14_224",
        VIRCHOW | {"embed_dim": 96, "reg_tokens": 4},
        GATED,
        class_and_mean(5),
    ),
    "average": ("vit_base_patch16_224", {"global_pool": "avg"}, {}, None),
    "CLIP": ("vit_base_patch32_clip_quickgelu_224", {"embed_dim": 768, "depth": 1}, {}, None),
}


@pytest.mark.parametrize("name", MODELS)
def test_features_equal_timms(tmp_path, name):
    architecture, arguments, in_code, pool = MODELS[name]
    model = shaken(timm.create_model(architecture, **SMALL | arguments | in_code))
    statistics = {"mean": [0.7, 0.6, 0.7], "std": [0.2, 0.3, 0.1]}
    config = {
        "architecture": architecture,
        "model_args": SMALL | arguments,
        "pretrained_cfg": statistics,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), tmp_path / "model.safetensors")

    tiles, encoder = (
        torch.randint(256, (2, 224, 224, 3), dtype=torch.uint8),
        encoders.load(tmp_path),
    )
    images = (tiles / 255 - torch.tensor(statistics["mean"])) / torch.tensor(statistics["std"])
    expected = model(images.permute(0, 3, 1, 2))
    torch.testing.assert_close(
        encoder(encoder.normalise(tiles)),
        pool(expected) if pool else expected,
        atol=1e-4,
        rtol=1e-4,
    )


def test_random_weights_are_the_same_each_time_and_take_any_architecture(home, tmp_path):
    tiny = encoders.load("random:vit_tiny")
    torch.save(shaken(encoders.create("vit_tiny")).state_dict(), tmp_path / "trained.pth")
    like = encoders.load(f"random:{tmp_path / 'trained.pth'}")
    torch.testing.assert_close(like.state_dict(), tiny.state_dict())


def test_a_gated_model_gives_a_message_about_access(monkeypatch, tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", "0")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        with pytest.raises(InputError, match=r"hf:lab/model is gated\. Request access"):
            encoders.load("hf:lab/model")
        hub.shutdown()
