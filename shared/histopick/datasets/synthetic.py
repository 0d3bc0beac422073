"""Tissue-like pictures with known classes and nuclei, for the demo. They are not real tissue."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from histopick._utils.arrays import Array
from histopick.schemas.datasets import TILE_SIZE

# What each stain absorbs of red, green and blue.
HAEMATOXYLIN, EOSIN = np.array([0.65, 0.70, 0.29]), np.array([0.07, 0.99, 0.11])


@dataclass(frozen=True)
class Tissue:
    nuclei: int
    radius: float
    elongation: float
    fibres: float  # how much longer than wide the background's grain is
    vacuoles: int
    cytoplasm: tuple[float, float]  # its haematoxylin and its eosin


TISSUES = {
    "tumour": Tissue(
        nuclei=34, radius=10, elongation=1.3, fibres=1, vacuoles=1, cytoplasm=(0.5, 0.4)
    ),
    "lymphocytes": Tissue(
        nuclei=70, radius=6, elongation=1.1, fibres=1, vacuoles=0, cytoplasm=(0.3, 0.25)
    ),
    "stroma": Tissue(
        nuclei=22, radius=7, elongation=2.6, fibres=6, vacuoles=0, cytoplasm=(0.1, 0.5)
    ),
    "muscle": Tissue(
        nuclei=12, radius=8, elongation=3.2, fibres=14, vacuoles=0, cytoplasm=(0.1, 0.75)
    ),
    "mucosa": Tissue(
        nuclei=44, radius=7.5, elongation=1.7, fibres=2, vacuoles=4, cytoplasm=(0.35, 0.4)
    ),
    "fat": Tissue(
        nuclei=10, radius=6, elongation=1.8, fibres=2, vacuoles=14, cytoplasm=(0.05, 0.4)
    ),
}


def picture(
    tissue: Tissue, random: np.random.Generator, side: int = TILE_SIZE
) -> tuple[Array, Array]:
    """Draw an RGB image, stained a little differently each time, and its nuclei's labels."""
    angle, area = random.uniform(0, 180), (side / TILE_SIZE) ** 2
    matter = 1 + 0.3 * _grain(random, side, tissue.fibres, angle)
    for _ in range(random.poisson(tissue.vacuoles * area)):
        cv2.circle(
            matter, random.integers(side, size=2).tolist(), int(random.integers(14, 38)), [0], -1
        )
    labels = np.zeros((side, side), np.uint16)
    for label in range(1, 1 + round(tissue.nuclei * area * random.uniform(0.6, 1.4))):
        x, y = random.integers(side, size=2).tolist()
        radius, stretch = tissue.radius * random.uniform(0.75, 1.25), tissue.elongation**0.5
        turn = angle + random.normal(0, 90 / tissue.fibres)
        if matter[y, x] > 0 and not labels[max(0, y - 4) : y + 5, max(0, x - 4) : x + 5].any():
            axes = (round(radius * stretch), round(radius / stretch))
            cv2.ellipse(labels, (x, y), axes, turn, 0, 360, [label], -1)
    stains = matter[..., None] * tissue.cytoplasm
    stains[..., 0] += (labels > 0) * (1.2 + 0.25 * _grain(random, side, 1, 0))
    stains *= random.uniform(0.7, 1.3, 2)
    light = 245 * np.exp(-cv2.GaussianBlur(stains, (0, 0), 1) @ np.stack([HAEMATOXYLIN, EOSIN]))
    return random.normal(light, 3).clip(0, 255).astype(np.uint8), labels


def write_class_folders(folder: Path, per_class: int, seed: int) -> Path:
    for number, (name, tissue) in enumerate(TISSUES.items()):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for i in range(per_class):
            image, _ = picture(tissue, np.random.default_rng([seed, number, i]))
            Image.fromarray(image).save(folder / name / f"{i}.jpg", quality=95)
    return folder


def write_images_and_masks(folder: Path, per_class: int, seed: int) -> Path:
    for number, (name, tissue) in enumerate(TISSUES.items()):
        for i in range(per_class):
            arrays = picture(tissue, np.random.default_rng([seed, number, i]))
            for part, array in zip(("images", "masks"), arrays, strict=True):
                (folder / part).mkdir(parents=True, exist_ok=True)
                Image.fromarray(array).save(folder / part / f"{name}-{i}.png")
    return folder


def _grain(random: np.random.Generator, side: int, length: float, angle: float) -> Array:
    """Make noise of unit spread, drawn out along an angle."""
    noise = random.standard_normal((side // 2, max(2, round(side / 2 / length))), np.float32)
    large = cv2.resize(noise, (2 * side, 2 * side), interpolation=cv2.INTER_CUBIC)
    turn = cv2.getRotationMatrix2D((side, side), -angle, 1) - [[0, 0, side / 2]] * 2
    return np.asarray(cv2.warpAffine(large, turn, (side, side)))
