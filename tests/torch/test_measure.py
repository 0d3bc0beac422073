import random
import threading
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import transformers
from torch import nn

import histopick
from histopick import InputError, plugins
from histopick.evaluation.methods import installed, settings_model
from histopick.rank import rankme
from tools.fixtures import miniatures as small

QUICK = {"config": small.SMALL_SAMPLES, "profile": "quick"}


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    return small.write_class_folders(tmp_path_factory.mktemp("tiles"))


def test_it_needs_no_home_and_leaves_no_thread(home, tiles):
    before = threading.active_count()
    scores = histopick.measure(small.timm_vit(), tiles, {"crc": tiles}, **QUICK)
    assert [*scores][:4] == ["rankme", "lidar", "alpha_req", "crc_f1"]
    assert np.isfinite([*scores.values()]).all()
    assert (home.exists(), threading.active_count()) == (False, before)


class Cached(nn.Module):
    """Like rotary embeddings, it keeps what it computes for a size of image."""

    def __init__(self):
        super().__init__()
        self.scales = {}

    def forward(self, images):
        return images * self.scales.setdefault(images.shape[-1], torch.ones(images.shape[-1]))


class Merging(nn.Module):
    """Like a LoRA layer, it changes itself as its mode is set."""

    is_merged = False

    def train(self, mode=True):
        self.is_merged = not mode
        return super().train(mode)

    def forward(self, images):
        return images if self.is_merged else 2 * images + 1


def losses_of_a_loop(measure):
    for set_seed in (torch.manual_seed, np.random.seed, random.seed):
        set_seed(1)
    frozen = nn.BatchNorm2d(4)
    layers = [
        nn.Conv2d(3, 4, 16, 16),
        Cached(),
        nn.BatchNorm2d(4),
        frozen,
        Merging(),
        nn.Dropout(0.5),
    ]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten())
    frozen.eval()
    optimiser, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(3):
        measure(model)
        images = torch.randn(4, 3, 224, 224) * np.random.rand() + random.random()
        (loss := model(images).square().mean()).backward()
        with torch.no_grad(), torch.autocast("cpu"):  # between the gradients and their use
            measure(model)
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return losses


def test_a_training_loop_gets_the_same_losses_with_it(tiles, tmp_path):
    benchmarks = {
        "bach": small.write_bach(tmp_path / "bach"),  # its head is trained, with torch
        "noisy": lambda features, labels: np.random.rand() + random.random(),
    }
    config = {"attention": {"epochs": 1, "weight_decays": [0.1]}, "repeats": 1}
    seen = []

    def measure(model):
        seen.append(
            histopick.measure(model, tiles, benchmarks, rank_metrics="rankme", config=config)
        )

    assert losses_of_a_loop(measure) == losses_of_a_loop(lambda model: None)
    assert len({scores["noisy"] for scores in seen}) == 1
    assert seen[0]["rankme"] != seen[-1]["rankme"]


def test_a_function_gets_each_tiles_features_and_class(tiles):
    def probe(features, labels):
        return {"rank": rankme(features), "tiles": len(labels), "classes": labels.max() + 1}

    benchmarks = {"mine": (tiles, probe), "bare": lambda features, labels: features.shape[1]}
    scores = histopick.measure(small.timm_vit(), tiles, benchmarks, rank_metrics=["rankme"])
    assert scores == {
        "rankme": scores["mine_rank"],
        "mine_rank": scores["rankme"],
        "mine_tiles": len([*tiles.glob("*/*")]),
        "mine_classes": len([*tiles.iterdir()]),
        "bare": small.WIDTH,
    }


def test_nuclei_need_an_encoder_with_feature_maps(tmp_path):
    data = {"m": small.write_monuseg(tmp_path / "data")}
    config = {"nuclei": {"decoder": "light", "light": {"steps": 2, "width": 4, "zoom": 1}}}
    torch.save(small.timm_vit().state_dict(), file := tmp_path / "model.pth")
    stored, live = (
        histopick.measure(m, None, data, config=config)
        for m in (file, histopick.encoders.load(file))
    )
    assert live == pytest.approx(stored, abs=1e-3)
    flat = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    with pytest.raises(InputError, match="needs feature maps"):
        histopick.measure(flat, None, data, config=config)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": nn.Conv2d(3, 4, 112, 112)}, r"\(\d+, D\) features, and gave \(\d+, 4, 2, 2\)"),
        ({"model": small.timm_vit(img_size=96)}, "does not take"),
        ({"benchmarks": {"a:linear": len}}, "takes no method"),
        ({"tiles": np.zeros(1)}, "tiles: must be a path or a name, not ndarray"),
        ({"model": {}}, "nn.Module or a path, not dict"),
        ({"tiles": None}, "nothing to measure"),
        ({"tiles": "absent"}, "absent does not exist"),
        ({"tiles": None, "benchmarks": {"a": len}}, "a has no data"),
        ({"benchmarks": {"a": lambda features, labels: "good"}}, "must give a number"),
        ({"config": {"encoder": {"heads": 2}}}, "has its own heads"),
        (
            {"config": {"linear": {"epoch": 2}}},
            "linear.epoch: no such field; the nearest is epochs",
        ),
        ({"config": {"views": 2}}, "the nearest is lidar.views"),
        ({"config": {"rank": {"xyz": 2}}}, "the fields are tiles"),
        ({"rank_metrics": ["linear"]}, "no rank metric 'linear'.*alpha_req, lidar, "),
    ],
)
def test_mistakes_are_named(tiles, changes, message):
    arguments = {"model": small.timm_vit(), "tiles": tiles, "rank_metrics": ["rankme"]} | changes
    with pytest.raises(InputError, match=message):
        histopick.measure(**arguments)


def saved_by_timm(folder):
    model = timm.create_model("test_resnet")  # a classifier, and a mean of 0.5
    timm.models._hub.save_for_hf(model, folder, safe_serialization=True)
    return model


def saved_by_transformers(folder):
    shape = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    (model := transformers.ViTModel(transformers.ViTConfig(**shape))).save_pretrained(folder)
    return model


@pytest.mark.parametrize("save", [saved_by_timm, saved_by_transformers])
def test_a_module_scores_as_its_saved_folder_does(tiles, tmp_path, save):
    live, saved = (
        histopick.measure(m, tiles, rank_metrics="rankme") for m in (save(tmp_path), tmp_path)
    )
    assert live == pytest.approx(saved, rel=1e-4)


class OwnSettings(plugins.SampleSettings):
    k: int | None = 5


def two_scores(task, settings):
    values = {"a": np.zeros(4), "b": np.full(4, settings.k or -1)}
    metrics = {name: plugins.mean_of(name) for name in "ba"}
    return plugins.score([plugins.Predictions(np.arange(4), values)], metrics, None, 0)


def test_a_plugin_gets_a_setting_of_none_and_must_give_the_noise_of_its_vote(
    tiles, monkeypatch, request
):
    method = plugins.Method("other", two_scores, "b", settings=OwnSettings)
    monkeypatch.setitem(installed(), "own", method)
    settings_model.cache_clear()
    request.addfinalizer(settings_model.cache_clear)
    arguments = small.timm_vit(), None, {"x:own": tiles}
    assert histopick.measure(*arguments, config={"own": {"k": None}}) == {"x_b": -1}
    monkeypatch.setitem(installed(), "own", replace(method, score="a"))
    with pytest.raises(histopick.HistopickError, match="gave the noise of b"):
        histopick.measure(*arguments)
