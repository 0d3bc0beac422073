"""What a state dict does not state is read from its weights, or from the live trainer."""

import huggingface_hub
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from timm.models.vision_transformer import VisionTransformer
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision.transforms import Compose, Normalize, v2

import histopick
from histopick.checkpoints.discovery import find_one_checkpoint
from histopick.checkpoints.live import pixel_statistics_in, snapshot
from histopick.checkpoints.opening import inspection_of
from histopick.schemas.readings import NO_OPTIONS
from tools.fixtures import miniatures as small

HUB = {
    "facebook/dinov2-small": 6,
    "google/vit-base-patch16-224": 12,
    "timm/vit_small_patch16_224.dino": 6,
    "timm/vit_small_patch14_reg4_dinov2.lvd142m": 6,
}


def inspected(file):
    return inspection_of(find_one_checkpoint(file), NO_OPTIONS)


@pytest.mark.parametrize("heads", [2, 4, 8])
def test_a_briefly_trained_vit_loads_with_its_own_heads(tmp_path, heads):
    model = small.trained_vit(heads, steps=100)
    file = small.saved(tmp_path, model.state_dict())
    images = F.interpolate(small.IMAGES, 32)
    small.assert_same(histopick.encoders.load(file)(images), model(images))
    assert [*inspected(file).assumed] == ["mean", "std"]


def test_untrained_weights_show_no_heads_and_a_config_wins(tmp_path):
    assert (
        inspected(small.saved(tmp_path, small.timm_vit(num_heads=4).state_dict())).assumed["heads"]
        == 1
    )
    stated = {"model": small.trained_vit(4).state_dict(), "args": {"num_heads": 2}}
    assert inspected(small.saved(tmp_path, stated)).branches["model"].settings["heads"] == 2


@pytest.mark.parametrize("name", HUB)
def test_a_published_vit_shows_its_heads_as_a_bare_state_dict(tmp_path, name):
    try:
        tensors = load_file(huggingface_hub.hf_hub_download(name, "model.safetensors"))
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    found = inspected(small.saved(tmp_path, tensors))
    assert found.branches["model"].settings["heads"] == HUB[name]
    assert "heads" not in found.assumed


def test_a_module_and_its_state_dict_get_the_same_pixel_statistics():
    model = timm.create_model("vit_tiny_patch16_224", depth=1, num_classes=0).eval()
    assert type(model) is VisionTransformer
    module, tensors = (snapshot(m, NO_OPTIONS) for m in (model, model.state_dict()))
    first, second = (each.branch("student").architecture for each in (module, tensors))
    assert (first.mean, first.std) == (second.mean, second.std)
    assert [*module.reading.in_doubt()] == ["mean", "std"]


class Tiles(Dataset):
    def __init__(self, transform):
        self.paths, self.transform = [*map(str, range(100_000))], transform

    def __len__(self):
        return len(self.paths)


def test_a_trainers_normalize_is_found_unless_it_has_several():
    own, other = Normalize([0.7, 0.5, 0.6], [0.2] * 3), v2.Normalize([0.5], [0.5])
    wanted = {"mean": (0.7, 0.5, 0.6), "std": (0.2, 0.2, 0.2)}
    assert pixel_statistics_in(DataLoader(Subset(Tiles(Compose([own])), [0]))) == wanted
    assert pixel_statistics_in(DataLoader(Tiles(None), collate_fn=lambda b: own(b))) == wanted
    assert pixel_statistics_in(DataLoader(Tiles([own, other]))) == {}
    assert pixel_statistics_in(DataLoader(Tiles(torch.nn.Identity()))) == {}
