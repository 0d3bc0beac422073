import pytest
import timm
import torch
from torch.optim.swa_utils import AveragedModel

import histopick
from histopick import InputError
from tools.fixtures import miniatures as small


def near(model, seed):
    """As a later checkpoint of the same training."""
    torch.manual_seed(seed)
    for tensor in model.state_dict().values():
        tensor += 0.01 * torch.rand_like(tensor) if tensor.is_floating_point() else 1
    return model


@pytest.mark.parametrize("name", [None, "timm:test_resnet"])
def test_an_average_equals_torchs(name, tmp_path, home, caplog):
    model = timm.create_model("test_resnet", num_classes=0).eval() if name else small.timm_vit()
    expected, files = AveragedModel(model, use_buffers=True), []
    for n in range(4):
        for key, tensor in near(model, n).state_dict().items():
            if "running_" in key:  # as in a fine-tune with frozen BatchNorm
                tensor.fill_(1)
        expected.update_parameters(model)
        files.append(small.saved(tmp_path, model.state_dict(), f"{n}.pth"))
    average = histopick.encoders.load("avg:" + ",".join(map(str, files)), model=name)
    small.assert_same(average(small.IMAGES), expected(small.IMAGES))
    own, theirs = getattr(average, "module", average).state_dict(), expected.module.state_dict()
    compared = [
        key for key in own if own[key].is_floating_point() and own[key].shape == theirs[key].shape
    ]
    compared = [key for key in compared if key != "cls_token"]  # which gains its position
    assert len(compared) > 20
    small.assert_same({k: own[k] for k in compared}, {k: theirs[k] for k in compared}, 1e-6)
    assert "hardly like" not in caplog.text
    assert "are not used" not in caplog.text


def test_half_precision_is_averaged_in_full_and_a_replaced_file_anew(tmp_path, home):
    def average_with(value):
        for name, own in (("a.pth", 1), ("b.pth", value)):
            state = small.timm_vit().bfloat16().state_dict()
            state["norm.bias"][:] = own
            small.saved(tmp_path, state, name)
        return histopick.encoders.load(f"avg:{tmp_path}/a.pth,{tmp_path}/b.pth").norm.bias[0].item()

    assert [average_with(1 + 2**-7), average_with(3)] == [1 + 2**-8, 2]


def test_unlike_models_are_refused_and_strangers_told_of(tmp_path, home, caplog, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, model in {
        "a": small.timm_vit(),
        "deep": small.timm_vit(depth=3),
        "other": small.timm_vit(1),
    }.items():
        small.saved(tmp_path, model.state_dict(), f"{name}.pth")
    for source, message in (
        ("a.pth,deep.pth", "unlike models.*depth is 2 and 3"),
        ("a.pth", "must be avg:RUN@FIRST..LAST"),
        ("a.pth,./a.pth", "two checkpoints or more"),
        ("a.pth,b.pth", "b.pth: No such file"),
    ):
        with pytest.raises(InputError, match=message):
            histopick.encoders.load(f"avg:{source}")
    histopick.encoders.load("avg:a.pth,other.pth")
    assert "other.pth is hardly like" in caplog.text


def test_batchnorm_statistics_are_never_averaged(tmp_path, home):
    model, files = timm.create_model("test_resnet", num_classes=0), []
    for n in range(2):
        model(small.IMAGES)
        files.append(str(small.saved(tmp_path, model.state_dict(), f"{n}.pth")))
    with pytest.raises(histopick.InputError, match="BatchNorm statistics differ"):
        histopick.encoders.load("avg:" + ",".join(files), model="timm:test_resnet")
