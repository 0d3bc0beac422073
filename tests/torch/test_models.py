"""Models other than a plain ViT, and all that says which model a file holds."""

import argparse
import json
import re

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from histopick import InputError
from histopick.checkpoints.checkpoint import read_checkpoint
from histopick.checkpoints.discovery import find_one_checkpoint
from histopick.encoders import load
from histopick.encoders.wrapped import WrappedEncoder
from histopick.schemas.readings import ReadOptions
from tools.fixtures.miniatures import (
    IMAGES,
    assert_same,
    dino_head,
    prefixed,
    saved,
    shaken,
    timm_vit,
)
from tools.fixtures.models import IN_TIMM, IN_TRANSFORMERS, features_of, miniature, save_with_config

pytestmark = pytest.mark.usefixtures("_no_gradients")


@pytest.fixture
def _no_gradients():
    with torch.no_grad():
        yield


def reading(path, **options):
    return read_checkpoint(find_one_checkpoint(path).path, None, ReadOptions(**options)).reading


@pytest.mark.parametrize("name", [*IN_TIMM, *IN_TRANSFORMERS])
def test_a_config_names_the_model_and_its_stored_form_keeps_it(tmp_path, name):
    model = miniature(name)
    checkpoint = read_checkpoint(save_with_config(model, tmp_path) / "model.safetensors")
    checkpoint.save(tmp_path / "blob")
    encoder = read_checkpoint(tmp_path / "blob").branch("student").encoder()
    is_larger = name == "swin at 256"
    images = F.interpolate(IMAGES, 256, mode="bicubic", antialias=True) if is_larger else IMAGES
    assert_same(encoder(IMAGES), features_of(model, images), 1e-4)
    assert ("tiles are resized" in str(checkpoint.reading.notes)) == is_larger
    assert ("mean" in checkpoint.reading.assumed) == (name in IN_TRANSFORMERS)
    for side in (224, 96) if name != "giant" else ():
        maps = encoder.token_maps(IMAGES[..., :side, :side], normed=True)
        assert [m.shape[:3] for m in maps] == [(2, *[side // encoder.stride] * 2)] * 4


@pytest.mark.parametrize("name", ["convnext", "swin", "dinov3"])
def test_feature_maps_are_timms_own(tmp_path, name):
    model = miniature(name)
    maps = load(save_with_config(model, tmp_path)).token_maps(IMAGES, normed=False)
    own = model.forward_intermediates(IMAGES, intermediates_only=True)
    for ours, theirs in zip(
        maps, own if len(own) == 4 else [own[0]] * 2 + [own[1]] * 2, strict=True
    ):
        mode = "area" if theirs.shape[-1] >= 14 else "bilinear"
        assert_same(ours.permute(0, 3, 1, 2), F.interpolate(theirs, 14, mode=mode))


@pytest.mark.parametrize("name", ["giant", "no class token", "dinov3", "gated dinov3"])
def test_timms_bare_vits_are_read_and_say_what_is_assumed(tmp_path, name):
    model = miniature(name, **({} if name == "giant" else {"num_heads": 1}))
    path = saved(tmp_path, model.state_dict())
    assert_same(load(path)(IMAGES), model(IMAGES), 1e-4)
    assert {"heads", "pooling", "mean", "std"} <= reading(path).assumed.keys()


def as_dinov3s_trainer_saves(model):
    state, own = model.state_dict(), {}
    rules = {
        r"embeddings.register_tokens": "storage_tokens",
        r"embeddings.patch_embeddings": "patch_embed.proj",
        r"embeddings\.|^model\.": "",
        r"^layer\.": "blocks.",
        r"layer_scale(\d).lambda1": r"ls\1.gamma",
        r"attention.o_proj": "attn.proj",
        r"gate_proj": "w1",
        r"up_proj": "w2" if model.config.use_gated_mlp else "fc1",
        r"down_proj": "w3" if model.config.use_gated_mlp else "fc2",
    }
    for key, tensor in state.items():
        for pattern, replacement in rules.items():
            key = re.sub(pattern, replacement, key)
        own[key] = tensor
    for block in ("blocks.0", "blocks.1"):
        weights = [own.pop(f"{block}.attention.{part}_proj.weight") for part in "qkv"]
        query, value = (own.pop(f"{block}.attention.{part}_proj.bias") for part in "qv")
        own[f"{block}.attn.qkv.weight"] = torch.cat(weights)
        own[f"{block}.attn.qkv.bias"] = torch.cat([query, torch.randn(64), value])
        own[f"{block}.attn.qkv.bias_mask"] = torch.tensor([1.0, 0, 1]).repeat_interleave(64)
    periods = model.config.rope_theta ** (2 * torch.arange(8) / 16)
    return own | {"rope_embed.periods": periods.bfloat16(), "mask_token": torch.zeros(1, 64)}


@pytest.mark.parametrize("name", ["hf dinov3", "hf gated dinov3"])
def test_dinov3_from_its_trainer_and_from_transformers_with_no_config(tmp_path, name):
    model = miniature(name, rope_theta=250.0, layer_norm_eps=1e-6)
    state = {f"backbone.{key}": t for key, t in as_dinov3s_trainer_saves(model).items()}
    path = saved(tmp_path, {"teacher": state}, "eval/training_99/teacher_checkpoint.pth")
    (tmp_path / "config.yaml").write_text("student:\n  arch: vit_small\n  norm_layer: layernorm\n")
    assert_same(load(path)(IMAGES), features_of(model, IMAGES))
    assert not {"heads", "norm_eps"} & reading(path).assumed.keys()

    model = miniature(name, num_attention_heads=1)
    path = saved(tmp_path, model.state_dict(), "bare/model.pth")
    assert_same(load(path)(IMAGES), features_of(model, IMAGES))
    assert "taken as DINOv3" in str(reading(path).notes)


@pytest.mark.parametrize(
    "name", ["facebook/dinov2-small", "microsoft/resnet-50", "timm/resnet18.a1_in1k"]
)
def test_models_from_the_hub(tmp_path, name):
    try:
        encoder = load(f"hf:{name}")
    except InputError as error:
        if "could not be downloaded" not in str(error):
            raise
        pytest.skip(str(error))
    folder = find_one_checkpoint(f"hf:{name}").path.parent
    if name.startswith("timm/"):
        model = timm.create_model(
            f"local-dir:{folder}", checkpoint_path=str(folder / "model.safetensors")
        ).eval()
        model.reset_classifier(0)
    else:
        model = transformers.AutoModel.from_pretrained(folder)
    assert_same(encoder(IMAGES), features_of(model, IMAGES), 1e-4)
    assert not reading(f"hf:{name}").warnings()
    path = saved(tmp_path, {"state_dict": prefixed("net.module.trunk.", model)})
    assert_same(load(path, model=f"hf:{name}")(IMAGES), encoder(IMAGES), 1e-4)


def test_a_named_model_is_found_anywhere_and_loaded_strictly(tmp_path):
    student, teacher = (shaken(timm.create_model("test_resnet", num_classes=0)) for _ in range(2))
    numbered = nn.Sequential(*teacher.children())  # as lightly's examples have it
    state = prefixed("backbone._orig_mod.", student) | prefixed("backbone_momentum.", numbered)
    path = saved(tmp_path, {"state_dict": state})
    with pytest.raises(InputError, match=r"keys are: state_dict\.backbone\.conv1.*--model"):
        load(path)
    encoder = load(path, model="timm:test_resnet")
    assert_same(encoder(IMAGES), student(IMAGES))
    assert encoder.mean == student.pretrained_cfg["mean"] == (0.5, 0.5, 0.5)
    assert_same(load(path, "teacher", model="timm:test_resnet")(IMAGES), teacher(IMAGES))

    key = "backbone._orig_mod.layer2.0.bn1.running_var"
    for broken, message in [
        ({k: t for k, t in state.items() if k != key}, "lacks the tensor layer2.0.bn1.running_var"),
        (state | {"backbone.layer5.weight": torch.ones(1)}, "does not have: layer5.weight"),
        (state | {key: torch.ones(3)}, r"has the shape \(3,\)"),
    ]:
        with pytest.raises(InputError, match=message):
            load(saved(tmp_path, broken), model="timm:test_resnet")
    for model, message in [("timm:nothing", "timm has no model"), ("resnet", "must be timm:NAME")]:
        with pytest.raises(InputError, match=message):
            load(path, model=model)


def test_a_named_vit_keeps_its_heads_and_statistics_at_another_size(tmp_path):
    model = shaken(timm.create_model("test_vit", num_classes=0, img_size=224))
    path = saved(tmp_path, model.state_dict())
    encoder = load(path, model="timm:test_vit")
    assert_same(encoder(IMAGES), model(IMAGES))
    assert (encoder.architecture.heads, encoder.architecture.mean) == (2, (0.5, 0.5, 0.5))
    assert reading(path, model="timm:test_vit").assumed.keys() == {"pooling", "mean", "std"}
    pooled = shaken(timm.create_model("test_vit", num_classes=0, img_size=224, global_pool="avg"))
    for named in ("timm:test_vit", None):  # its `fc_norm` shows its pooling
        encoder = load(saved(tmp_path, pooled.state_dict()), model=named)
        assert encoder.architecture.pooling == "mean_then_norm"
    with pytest.raises(InputError, match=r"64 wide and 2 deep, but timm's test_vit is .* 6 deep"):
        load(saved(tmp_path, timm_vit().state_dict()), model="timm:test_vit")


@pytest.mark.parametrize(
    "settings",
    [
        {"args": argparse.Namespace(model="test_resnet", lr=0.1)},
        {"arch": "test_resnet"},
        {"hyper_parameters": {"model": {"name": "test_resnet"}}},
    ],
)
def test_a_files_own_settings_name_the_model(tmp_path, settings):
    model = shaken(timm.create_model("test_resnet", num_classes=0))
    path = saved(tmp_path, {"state_dict": model.state_dict(), **settings})
    assert_same(load(path)(IMAGES), model(IMAGES))
    assert reading(path).assumed.keys() == {"mean", "std"}


def test_settings_count_unless_they_disagree_or_are_of_something_else(tmp_path):
    model, pixels = timm_vit(num_heads=4), {"mean": [127.5] * 3, "std": [51, 51, 51]}
    settings = {"encoder": {"num_heads": 4}, "probe": {"num_heads": 8}, "data": pixels}
    settings["augment"] = {"reinhard": {"mean": [65, 28, 14], "std": [15, 9, 6]}}
    path = saved(tmp_path, {"model": model.state_dict(), "cfg": settings})
    encoder = load(path)
    assert_same(encoder(IMAGES), model(IMAGES))
    assert (encoder.architecture.mean, encoder.architecture.std) == ((0.5,) * 3, (0.2,) * 3)
    assert reading(path).warnings() == []
    path = saved(tmp_path, {"model": model.state_dict(), "cfg": settings | {"heads": 2}})
    assert reading(path).assumed["heads"] == 1


def test_a_key_singles_out_one_of_several_models(tmp_path):
    shape = {"class_token": False, "global_pool": "avg", "fc_norm": False}  # as in I-JEPA
    trained, target = timm_vit(1, **shape), timm_vit(2, **shape)
    content = {
        "encoder": prefixed("module.", trained),
        "target_encoder": prefixed("module.", target),
    }
    path = saved(tmp_path, content | {"predictor": {"module.predictor_norm.bias": torch.ones(3)}})
    with pytest.raises(InputError, match="--key target_encoder"):
        load(path)
    assert_same(load(path, key="target_encoder")(IMAGES), target(IMAGES))
    assert_same(load(path, key="encoder/module")(IMAGES), trained(IMAGES))
    with pytest.raises(InputError, match=r"at trunk\..*keys are: encoder"):
        load(path, key="trunk")


def test_an_average_is_the_teacher_and_further_copies_are_named(tmp_path):
    trained, other = timm_vit(1), timm_vit(2)
    state = prefixed("net.", trained) | prefixed(
        "slow.", torch.optim.swa_utils.AveragedModel(other)
    )
    path = saved(tmp_path, state)
    assert_same(load(path)(IMAGES), trained(IMAGES))
    assert_same(load(path, "teacher")(IMAGES), other(IMAGES))

    state = prefixed("student.", trained) | prefixed("teacher.", other)
    path = saved(tmp_path, state | prefixed("gram_teacher.", timm_vit(3)))
    assert_same(load(path, "teacher")(IMAGES), other(IMAGES))
    assert "a model at gram_teacher" in str(reading(path).notes)


def test_heads_that_cannot_be_told_apart_are_left_out_aloud(tmp_path):
    state = prefixed("backbone.", timm_vit())
    for name in ("a_head", "b_head"):
        state |= prefixed(f"{name}.mlp.", dino_head())
    checkpoint = read_checkpoint(saved(tmp_path, state))
    assert checkpoint.branch("student").head() is None
    assert "No projection head is used" in str(checkpoint.reading.notes)


class MeanOfPatches(timm.models.VisionTransformer):
    def __init__(self):
        super().__init__(patch_size=32, embed_dim=32, depth=1, num_heads=2, num_classes=0)

    def forward(self, images):
        return self.forward_features(images)[:, 1:].mean(dim=1)


def test_a_subclass_of_timms_runs_its_own_forward(tmp_path):
    path = saved(tmp_path, (model := shaken(MeanOfPatches())).state_dict())
    assert_same(load(path, model="py:tests.torch.test_models:MeanOfPatches")(IMAGES), model(IMAGES))


def test_what_is_left_aside_is_told(tmp_path):
    head = nn.Sequential(nn.Linear(64, 8), nn.BatchNorm1d(8, affine=False))
    state = prefixed("frozen.", timm_vit()) | prefixed("head.layers.", head)
    notes = reading(saved(tmp_path, state | prefixed("net.", miniature("resnet")))).notes
    assert "head.layers is not like DINO's" in notes[0]
    assert "also holds tensors at net." in notes[1]


@pytest.mark.parametrize("name", ["regnetx_002", "xcit_nano_12_p16_224"])
def test_timm_says_where_its_feature_maps_are(name):
    model = timm.create_model(name, num_classes=0).eval()
    widths = [entry["num_chs"] for entry in model.feature_info[-4:]]
    assert [m.shape[-1] for m in WrappedEncoder(model).token_maps(IMAGES, normed=False)] == widths


def test_no_code_that_a_file_or_its_config_names_is_run(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    save_with_config(model := miniature("hf resnet"), tmp_path)
    (tmp_path / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((tmp_path / "config.json").read_text())
    remote = {"auto_map": {"AutoModel": "planted.Model", "AutoConfig": "planted.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config | remote))
    assert_same(load(tmp_path)(IMAGES), features_of(model, IMAGES))
    for changes, message in [
        (remote | {"model_type": "planted"}, "could not be built"),
        ({"histopick": {"model": "py:planted:build"}}, "was not run"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        with pytest.raises(InputError, match=message):
            load(tmp_path)
    assert not (tmp_path / "ran").exists()
