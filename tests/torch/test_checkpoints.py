import json
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from timm.layers import SwiGLU, SwiGLUPacked
from torch import nn

from histopick import InputError
from histopick.checkpoints.checkpoint import read_checkpoint
from histopick.checkpoints.discovery import find_checkpoints
from histopick.client.scan import losses_in_dino_log
from histopick.encoders import load
from histopick.encoders.embedding import Embedder
from histopick.schemas.settings import EncoderSettings
from tools.fixtures.miniatures import (
    IMAGES,
    WIDTH,
    assert_same,
    dino_checkpoint,
    dino_head,
    prefixed,
    saved,
    shaken,
    timm_vit,
)

CONTAINERS = {
    "dino": lambda s, t: {
        "student": prefixed("module.backbone.", s),
        "teacher": prefixed("backbone.", t),
    },
    "lightly": lambda s, t: {
        "state_dict": prefixed("student_backbone.", s) | prefixed("teacher_backbone.", t)
    },
    "lightly benchmarks": lambda s, t: {
        "state_dict": prefixed("student_backbone.vit.", s) | prefixed("backbone.vit.", t)
    },
    "timm": lambda s, t: {"state_dict": prefixed("module.", s), "state_dict_ema": t.state_dict()},
    "compiled": lambda s, t: {"model": prefixed("_orig_mod.", s), "model_ema": t.state_dict()},
}


@pytest.mark.parametrize("layout", CONTAINERS)
def test_each_branch_is_found(tmp_path, layout):
    student, teacher = timm_vit(1), timm_vit(2)
    path = saved(tmp_path, CONTAINERS[layout](student, teacher))
    assert_same(load(path)(IMAGES), student(IMAGES))
    assert_same(load(path, branch="teacher")(IMAGES), teacher(IMAGES))


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
@pytest.mark.parametrize(
    "shape",
    [
        {"num_classes": 10},
        {"reg_tokens": 4},
        {"reg_tokens": 4, "no_embed_class": True},
        {"init_values": 1.0, "qkv_bias": False, "embed_dim": 128, "num_heads": 2},
        {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU, "mlp_ratio": 5.3375 + 0.04},
        {"mlp_layer": SwiGLU, "act_layer": nn.SiLU},
        {"img_size": 320, "dynamic_img_size": True, "reg_tokens": 1},
    ],
)
def test_timm_models(tmp_path, shape, name):
    model = timm_vit(**shape)
    path = saved(tmp_path, model.state_dict(), name)
    assert_same(load(path, "teacher")(IMAGES), model.forward_features(IMAGES)[:, 0])


@pytest.mark.parametrize(
    ("model", "config", "changes"),
    [
        ("ViTModel", "ViTConfig", {"intermediate_size": 80, "image_size": 224}),
        ("ViTForImageClassification", "ViTConfig", {"hidden_act": "gelu_new", "image_size": 224}),
        ("Dinov2Model", "Dinov2Config", {"image_size": 320}),
        ("Dinov2Model", "Dinov2Config", {"image_size": 320, "use_swiglu_ffn": True}),
        ("Dinov2WithRegistersModel", "Dinov2WithRegistersConfig", {"image_size": 320}),
    ],
)
def test_hugging_face_models(tmp_path, model, config, changes):
    shape = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "patch_size": 32}
    model = shaken(getattr(transformers, model)(getattr(transformers, config)(**shape, **changes)))
    model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3}))
    encoder = load(tmp_path)
    assert_same(encoder(IMAGES), model.base_model(IMAGES).last_hidden_state[:, 0])
    assert encoder.architecture.mean == (0.5, 0.5, 0.5)
    assert_same(load(saved(tmp_path, model.state_dict()))(IMAGES), encoder(IMAGES))


@pytest.mark.parametrize("extra", [{}, {"mask_token": torch.zeros(1, WIDTH)}], ids=["v1", "v2"])
def test_dino_releases_resize_positions_with_their_offset(tmp_path, extra):
    large = timm_vit(img_size=320).state_dict()
    grid = large["pos_embed"][:, 1:].reshape(1, 10, 10, WIDTH).permute(0, 3, 1, 2)
    resized = F.interpolate(grid, scale_factor=7.1 / 10, mode="bicubic").flatten(2).transpose(1, 2)
    reference = timm_vit()
    reference.load_state_dict(
        large | {"pos_embed": torch.cat([large["pos_embed"][:, :1], resized], 1)}
    )
    assert_same(load(saved(tmp_path, large | extra))(IMAGES), reference(IMAGES))


def test_the_run_overrides_what_tensors_do_not_show(tmp_path):
    model = timm_vit(num_heads=4)
    branch = read_checkpoint(saved(tmp_path, model.state_dict())).branch("student")
    assert_same(branch.encoder(EncoderSettings(heads=4))(IMAGES), model(IMAGES))
    with pytest.raises(InputError, match="5 heads do not divide"):
        branch.encoder(EncoderSettings(heads=5))


def test_each_branch_gets_its_own_head_with_batch_norm_folded_in(tmp_path):
    plain = dino_head()
    normed = nn.Sequential(
        nn.Linear(WIDTH, 8, bias=False), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 4)
    )
    features = torch.randn(9, WIDTH)
    normed(features * 3 + 1)
    state = CONTAINERS["lightly"](timm_vit(1), timm_vit(2))["state_dict"]
    state |= prefixed("student_head.layers.", shaken(normed)) | prefixed(
        "teacher_head.layers.", plain
    )
    state |= prefixed("student_ibot_head.mlp.", dino_head())
    checkpoint = read_checkpoint(saved(tmp_path, {"state_dict": state}))
    assert_same(checkpoint.branch("student").head()(features), normed(features))
    assert_same(checkpoint.branch("teacher").head()(features), plain(features))


def test_canonical_weights_ignore_all_but_the_weights_and_read_back(tmp_path):
    first = read_checkpoint(saved(tmp_path, dino_checkpoint(5, seed=1), "a.pth"))
    second = read_checkpoint(
        saved(tmp_path, dino_checkpoint(9, seed=1) | {"optimizer": {}}, "b.pth")
    )
    assert (first.epoch, second.epoch) == (5, 9)
    first.save(tmp_path / "blob")
    second.save(tmp_path / "second")
    read_checkpoint(tmp_path / "blob").save(tmp_path / "again")
    read_checkpoint(tmp_path / "a.pth", is_private=True).save(tmp_path / "mapped")
    assert (
        len({(tmp_path / name).read_bytes() for name in ("blob", "second", "again", "mapped")}) == 1
    )
    assert_same(load(tmp_path / "blob")(IMAGES), timm_vit(1)(IMAGES))


def test_scalars_pickled_by_numpy_1(tmp_path):
    path = tmp_path / "old.pth"
    torch.save(dino_checkpoint(3), path, _use_new_zipfile_serialization=False)
    assert b"numpy._core.multiarray" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"numpy._core.multiarray", b"numpy.core.multiarray"))
    assert read_checkpoint(path).epoch == 3


@pytest.mark.parametrize("name", ["cut.pth", "cut.safetensors"])
@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_truncated_files(tmp_path, name, share):
    path = saved(tmp_path, timm_vit().state_dict(), name)
    os.truncate(path, int(path.stat().st_size * share))
    with pytest.raises(InputError, match=f"{name}: it is truncated"):
        load(path)


@pytest.mark.parametrize("key", list(timm_vit(init_values=1.0).state_dict()))
def test_every_tensor_is_required(tmp_path, key):
    state = timm_vit(init_values=1.0).state_dict()
    del state[key]
    with pytest.raises(InputError, match=f"lacks the tensor {key}"):
        load(saved(tmp_path, state))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"norm.bias": torch.full([WIDTH], torch.nan)}, "norm.bias holds NaN"),
        ({"norm.bias": torch.zeros(3)}, r"norm.bias has the shape \(3,\)"),
        ({"blocks.0.attn.q_norm.weight": torch.ones(WIDTH)}, "does not have: blocks.0.attn"),
        ({"storage_tokens": torch.zeros(1, 4, WIDTH)}, "does not have: storage_tokens"),
        ({"pos_embed": torch.zeros(1, 47, WIDTH)}, "no square grid"),
        ({"blocks.99999999.norm1.bias": torch.zeros(WIDTH)}, "3 of its 100000000 blocks"),
        ({"pos_embed": torch.zeros(1).expand(1, 10**10, WIDTH)}, "over the limit"),
    ],
)
def test_unusable_weights(tmp_path, changes, message):
    with pytest.raises(InputError, match=f"checkpoint.pth: .*{message}"):
        load(saved(tmp_path, timm_vit().state_dict() | changes))


def test_files_that_hold_no_single_vit(tmp_path):
    with pytest.raises(
        InputError, match=r"not read.*keys are: weight, bias.*--model.*--key"
    ) as info:
        load(saved(tmp_path, nn.Conv2d(3, 3, 1).state_dict()))
    assert "damaged" not in str(info.value).replace(str(tmp_path), "")
    with pytest.raises(InputError, match=r"a and b could each be its model.*--key b"):
        load(saved(tmp_path, prefixed("a.", timm_vit()) | prefixed("b.", timm_vit(1))))


def test_discovery(tmp_path):
    epochs = {
        "epoch=4-loss=0.31.ckpt": 4,
        "eval/training_12499/teacher_checkpoint.pth": 12499,
        "ckpt_ep10_top1_85.pth": 10,
        "ckpt_7_acc0.85.pth": 7,
        "checkpoint0011_vits16.pth": 11,
        "plain/vit_small_patch16_224.pth": None,
        "vit16_9.PT": 9,
        "vit16_10.pth": 10,
        "dinov2/last.safetensors": None,
        "exp3/epoch_5.pth": 5,
        "exp3/final.pth": None,
        "clone/model.safetensors": None,
        "ckpt_20_acc91.pth": 20,
        "ckpt_30_seed42_fp16.pth": 30,
        "ckpt_40_2024-05-01.pth": 40,
        "epoch_6/model.pth": 6,
        "epoch_6/part2.pt": 2,
    }
    clutter = ["._a1.pth", "__MACOSX/a1.pth", "optimizer.pt", "model_0012.rank_0.pth", "log.txt"]
    clutter += ["clone/pytorch_model.bin", "eval/training_12499/._1.pth"]
    for name in [*epochs, *clutter]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert {f.label: f.epoch_in_name() for f in find_checkpoints([tmp_path])} == epochs
    with pytest.raises(InputError, match=r"shard of a DINOv2 model.*teacher_checkpoint"):
        find_checkpoints([tmp_path / "model_0012.rank_0.pth"])
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="empty holds no checkpoint"):
        find_checkpoints([tmp_path / "empty"])


def test_a_real_dino_logs_loss_belongs_to_the_next_stored_epoch(real_data):
    folder = real_data / "checkpoints/dino-run"
    line = json.loads((folder / "log.txt").read_text().splitlines()[20])
    stored = read_checkpoint(folder / "checkpoint0020.pth").epoch
    assert (line["epoch"], stored) == (20, 21)
    assert losses_in_dino_log(folder)[stored] == line["train_loss"]


def test_files_of_one_name_are_told_apart_by_their_folders(tmp_path):
    files = [saved(tmp_path, {}, name) for name in ("a/last1.pth", "b/last1.pth", "e5/model.pth")]
    assert [file.label for file in find_checkpoints(files[:2])] == ["a/last1.pth", "b/last1.pth"]
    assert [file.label for file in find_checkpoints(files[2:])] == ["e5/model.pth"]
    globbed = [saved(tmp_path, {}, f"exp3/{name}.pth") for name in ("best", "step9")]
    assert [file.label for file in find_checkpoints(globbed)] == ["step9.pth", "best.pth"]


def test_branches_that_share_their_tensors_are_saved(tmp_path):
    state = timm_vit().state_dict()
    read_checkpoint(saved(tmp_path, {"student": state, "teacher": state})).save(tmp_path / "blob")
    assert_same(load(tmp_path / "blob", "teacher")(IMAGES), timm_vit()(IMAGES))


def test_a_batch_that_does_not_fit_the_gpu_is_halved(tmp_path):
    embedder = Embedder(load(saved(tmp_path, timm_vit().state_dict())))
    tiles = np.random.default_rng(0).integers(256, size=(9, 224, 224, 3), dtype=np.uint8)
    expected, batches = embedder.class_tokens(tiles), []

    embedder.threads = 1  # as on a GPU

    def cramped(images):
        if len(images) > 2:
            raise torch.OutOfMemoryError
        return embedder.encoder(images)

    np.testing.assert_allclose(embedder.run(cramped, tiles, batches.append), expected, atol=1e-5)
    assert batches == [2, 2, 2, 2, 1]


@pytest.mark.parametrize("count", [2, 3, 13, 25])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.1)])
def test_cores_side_by_side_give_timms_features_in_order(tmp_path, count, precision, tolerance):
    tiles = np.random.default_rng(0).integers(256, size=(count, 224, 224, 3), dtype=np.uint8)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        embedder = Embedder(load(saved(tmp_path, timm_vit().state_dict())), precision)
        features = embedder.class_tokens(tiles)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(threads)
    expected = timm_vit()(embedder.encoder.normalise(torch.from_numpy(tiles))).detach()
    np.testing.assert_allclose(features, expected, atol=tolerance)
