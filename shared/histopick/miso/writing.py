"""A scenario's images as files."""

import csv
import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

from histopick._utils.files import atomic_write
from histopick.miso.generator import Generator, Recipe


def write_images(
    generator: Generator, folder: Path, workers: int, advance: Callable[[float], None]
) -> int:
    """Write each image, its salient object under `masks/`, and a manifest. Return how many."""
    recipes = generator.recipes("train") + generator.recipes("test")

    def write(recipe: Recipe) -> tuple[object, ...]:
        image, mask = (f"{part}{recipe.split}/{recipe.name}.png" for part in ("", "masks/"))
        salient = generator.salient(recipe).astype(np.uint8) * 255
        for name, pixels in ((image, generator.image(recipe)), (mask, salient)):
            with atomic_write(folder / name) as file:
                file.write(cv2.imencode(".png", pixels)[1].tobytes())
        advance(1 / len(recipes))
        return image, recipe.label, recipe.split, int(recipe.fuzzy), mask

    with ThreadPoolExecutor(workers) as pool:
        rows = [("path", "label", "split", "fuzzy", "mask"), *pool.map(write, recipes)]
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    with atomic_write(folder / "manifest.csv") as file:
        file.write(text.getvalue().encode())
    return len(recipes)
