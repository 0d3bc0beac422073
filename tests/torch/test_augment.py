import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms import functional as reference

from histopick.datasets import augment

TILE = (
    np.random.default_rng(0).normal([200, 120, 180], 25, (64, 64, 3)).clip(0, 255).astype(np.uint8)
)


@pytest.mark.parametrize(
    ("name", "amount"),
    [
        *[(name, x) for name in ("brightness", "contrast", "saturation") for x in (0.6, 1.4)],
        ("saturation", 0),
        ("hue", -0.1),
        ("hue", 0.1),
    ],
)
def test_colour_changes_match_torchvision(name, amount):
    expected = getattr(reference, f"adjust_{name}")(Image.fromarray(TILE), amount)
    difference = getattr(augment, f"adjust_{name}")(TILE, amount) - np.asarray(expected, int)
    assert np.abs(difference).mean() < 1.5  # levels of 255; Pillow truncates a hue turn


def test_crop_boxes_are_distributed_as_torchvisions():
    random = np.random.default_rng(0)
    torch.manual_seed(0)
    ours = [augment.crop_box(224, 224, (0.4, 1), random) for _ in range(2000)]
    image = torch.empty(3, 224, 224)
    theirs = [RandomResizedCrop.get_params(image, (0.4, 1), (3 / 4, 4 / 3)) for _ in range(2000)]
    assert ks_2samp(ours, theirs).pvalue.min() > 0.001
