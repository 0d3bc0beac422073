"""Files that the real peft, accelerate and Lightning wrote, against the live model."""

import json

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from safetensors.torch import save_file

from histopick.checkpoints.discovery import find_checkpoints
from histopick.checkpoints.live import snapshot
from histopick.encoders import load
from histopick.errors import InputError
from histopick.schemas.readings import NO_OPTIONS
from tools.fixtures.miniatures import IMAGES, assert_same, prefixed, saved, timm_vit

VARIANTS = [
    {},
    {"use_rslora": True},
    {"use_dora": True},
    {"lora_bias": True},
    {"rank_pattern": {"fc1": 2}, "alpha_pattern": {"blocks.1.attn.qkv": 3}},
    {"modules_to_save": ["blocks.0.norm2"]},
    {"modules_to_save": ["blocks.0.norm2"], "bias": "all"},
]


def adapted(model, targets, kind=peft.LoraConfig, **options):
    options |= {"r": 4, "lora_alpha": 8} if kind is peft.LoraConfig else {}
    model = peft.get_peft_model(model, kind(target_modules=targets, **options))
    torch.manual_seed(1)
    for parameter in model.parameters():
        parameter.data += 0.05 * parameter.requires_grad * torch.randn_like(parameter)
    return model.eval()


@pytest.mark.parametrize("options", VARIANTS, ids=str)
def test_an_adapter_and_an_unmerged_state_give_pefts_own_merge(tmp_path, options):
    base = saved(tmp_path, timm_vit().state_dict(), "base.pt")
    model = adapted(timm_vit(), ["qkv", "fc1", "patch_embed.proj"], **options)
    model.save_pretrained(tmp_path / "adapter")
    whole = saved(tmp_path, {"model": model.state_dict()}, "whole/epoch1.pt")
    with pytest.raises(InputError, match="alpha"):
        load(whole)
    model.peft_config["default"].save_pretrained(whole.parent)
    with pytest.raises(InputError, match="--init"):
        load(tmp_path / "adapter")
    live = snapshot(model, NO_OPTIONS).branch("student").encoder()
    expected = model.merge_and_unload()(IMAGES)
    assert not torch.allclose(expected, timm_vit()(IMAGES), atol=1e-2)
    for encoder in (load(tmp_path / "adapter", init=base), load(whole), live):
        assert_same(encoder(IMAGES), expected, 1e-5)


def test_an_adapter_finds_the_base_that_it_names(tmp_path):
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 32}
    config = transformers.ViTConfig(**shape, intermediate_size=48)
    transformers.ViTModel(config).save_pretrained(tmp_path / "base")
    classifier = transformers.ViTForImageClassification.from_pretrained(tmp_path / "base")
    model = adapted(classifier, "all-linear", modules_to_save=["classifier"])
    model.save_pretrained(tmp_path / "checkpoint-200")
    expected = model.vit(IMAGES).last_hidden_state[:, 0]
    assert_same(load(tmp_path / "checkpoint-200")(IMAGES), expected, 1e-5)
    with pytest.raises(InputError, match="its base has no"):
        load(tmp_path / "checkpoint-200", init=saved(tmp_path, timm_vit().state_dict()))


@pytest.mark.parametrize(
    ("kind", "options", "name"),
    [
        (peft.IA3Config, {"feedforward_modules": []}, "IA3"),
        (peft.LoHaConfig, {}, "LOHA"),
        (peft.LoraConfig, {"init_lora_weights": "pissa"}, "pissa"),
    ],
)
def test_other_adapters_are_refused_by_name(tmp_path, kind, options, name):
    adapted(timm_vit(), ["qkv"], kind, **options).save_pretrained(tmp_path / "adapter")
    with pytest.raises(InputError, match=name):
        load(tmp_path / "adapter", init=saved(tmp_path, timm_vit().state_dict()))


def test_a_folder_of_accelerates_is_one_checkpoint(tmp_path):
    accelerator, student = Accelerator(cpu=True), timm_vit(1)
    accelerator.prepare(student, timm_vit(2), torch.optim.AdamW(student.parameters()))
    for number in (0, 1):
        accelerator.save_state(tmp_path / f"checkpoint_{number}")
    assert [file.epoch_in_name() for file in find_checkpoints([tmp_path])] == [0, 1]
    assert_same(load(tmp_path / "checkpoint_1")(IMAGES), student(IMAGES), 1e-5)


def test_a_checkpoint_is_known_by_what_it_holds(tmp_path):
    for name in ("epoch_1", "epoch_2.torch", "model.3", "epoch_4.pt.tmp"):
        torch.save(timm_vit().state_dict(), tmp_path / name)
    save_file(timm_vit().state_dict(), tmp_path / "epoch_5.st")
    torch.save({"rng": torch.get_rng_state()}, tmp_path / "state_6.bin")
    (tmp_path / "notes_7.txt").write_text("fc.weight data_offsets")
    assert sorted(file.epoch_in_name() for file in find_checkpoints([tmp_path])) == [1, 2, 3, 5]


def test_the_teacher_of_a_distillation_is_the_students_average(tmp_path):
    state = prefixed("student.backbone.", timm_vit(1)) | prefixed("teacher.backbone.", timm_vit(2))
    file = saved(tmp_path, {"model": state | prefixed("model_ema.backbone.", timm_vit(3))})
    assert_same(load(file, "teacher")(IMAGES), timm_vit(3)(IMAGES))


def test_a_published_encoder_is_used_as_its_makers_say_or_refused(tmp_path):
    small = timm_vit(embed_dim=384, num_heads=6, depth=1)
    lunit = load(saved(tmp_path, small.state_dict(), "dino_vit_small_patch16_ep200.torch"))
    assert lunit.mean == pytest.approx((0.703, 0.536, 0.661), abs=1e-3)
    assert load(saved(tmp_path, small.state_dict(), "vits16.pth")).std == (0.5,) * 3
    assert load(saved(tmp_path, timm_vit().state_dict(), "vits8.pth")).std != (0.5,) * 3

    mini = timm_vit(embed_dim=768, num_heads=12, depth=1)
    file = saved(tmp_path, mini.state_dict(), "H0-mini/pytorch_model.bin")
    config = {"architecture": "vit_base_patch16_224", "global_pool": ""}
    file.with_name("config.json").write_text(json.dumps(config))
    assert_same(load(file.parent)(IMAGES), mini(IMAGES), 1e-4)

    pooled = prefixed("visual.trunk.", timm_vit())
    pooled |= prefixed("visual.attn_pool_contrast.", torch.nn.MultiheadAttention(8, 2))
    with pytest.raises(InputError, match="attn_pool_contrast"):
        load(file := saved(tmp_path, pooled, "renamed.pt"))
    assert_same(load(file, key="visual.trunk")(IMAGES), timm_vit()(IMAGES))


def test_a_crop_is_torchvisions(tmp_path):
    from torchvision.transforms import v2

    encoder = load(saved(tmp_path, timm_vit().state_dict()))
    encoder.crop = 224 / 256
    steps = v2.Compose([v2.Resize(256, v2.InterpolationMode.BICUBIC), v2.CenterCrop(224)])
    assert_same(encoder.cropped(IMAGES), steps(IMAGES))
