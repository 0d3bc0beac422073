"""One scenario, from its images to its report card."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import nn

from histopick._utils.arrays import Array
from histopick._utils.devices import explaining_gpu_memory
from histopick._utils.text import truncated_list
from histopick.encoders.embedding import best_device
from histopick.miso import statistics
from histopick.miso.generator import Generator, Recipe
from histopick.miso.learning import PatchBank, Trainer, network, verdicts
from histopick.miso.patches import Patches, Verdicts, maps_of
from histopick.miso.sources import Source, bitmap_mask
from histopick.miso.statistics import RULES, image_scores
from histopick.schemas.miso import Example, ImageRanking, MapName, MisoSettings, ReportCard

EXAMPLES_PER_CLASS = {0: 1, 1: 3}
PICTURE_SIDE = 320


@dataclass
class Tally:
    """What the test images have given so far."""

    labels: list[int] = field(default_factory=list)
    probabilities: list[Array] = field(default_factory=list)
    scores: list[dict[str, float]] = field(default_factory=list)
    maps: dict[MapName, list[dict[str, float]]] = field(default_factory=lambda: defaultdict(list))

    def add(
        self, label: int, patches: Patches, said: Verdicts, maps: dict[MapName, tuple[Array, Array]]
    ) -> None:
        self.labels.append(label)
        self.probabilities.append(said.probabilities)
        self.scores.append(image_scores(patches, said.probabilities))
        for name, pair in maps.items():
            score = (
                statistics.continuous_statistics if name == "pcm" else statistics.binary_statistics
            )
            self.maps[name].append(score(*pair))

    def figures(self) -> dict[str, object]:
        labels, counts = np.array(self.labels), [len(p) for p in self.probabilities]
        rules = {
            r: statistics.ranking(labels, np.array([s[r] for s in self.scores])) for r in RULES
        }
        best = max(rules, key=lambda rule: (rules[rule].auroc or 0, rules[rule].accuracy or 0))
        return {
            "test_images": len(labels),
            "test_patches": sum(counts),
            "patch": statistics.ranking(labels.repeat(counts), np.concatenate(self.probabilities)),
            "image": ImageRanking(**dict(rules[best]), rule=best, rules=rules),
            "maps": {
                name: {key: statistics.summary([row[key] for row in rows]) for key in rows[0]}
                for name, rows in self.maps.items()
            },
        }


@dataclass
class Experiment:
    settings: MisoSettings
    sources: list[Source]
    scratch: Path
    advance: Callable[[float], None] = lambda share: None
    save: Callable[[bytes], None] = lambda state: None
    saved: bytes | None = None
    device: torch.device | None = None
    _without_patches: list[str] = field(default_factory=list)

    @cached_property
    def generator(self) -> Generator:
        return Generator(self.settings, self.sources)

    @explaining_gpu_memory("Use a larger GPU, or a smaller `batch` or `patch`.")
    def run(self, model: nn.Module | None, name: str | None) -> tuple[ReportCard, dict[str, bytes]]:
        """Make the report card and its PNG files.

        Without a model, that of the settings is trained.
        """
        settings, training_share = self.settings, 1 - 1 / (self.settings.epochs + 1)
        model = (network(settings) if model is None else model).to(self.device or best_device())
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            images = ((*self._patched(r), r.label) for r in self.generator.recipes("train"))
            bank = PatchBank(Path(folder, "images"), images)
            trainer = Trainer(
                settings, lambda s: self.advance(s * training_share), self.save, self.saved
            )
            losses = trainer.train(model, bank)

        tally, examples, pictures = Tally(), [], dict[str, bytes]()
        recipes = self.generator.recipes("test")
        for recipe in recipes:
            image, patches = self._patched(recipe)
            said = verdicts(model, image, patches, settings.batch, explain=recipe.label == 1)
            tally.add(recipe.label, patches, said, maps := self.maps(recipe, patches, said))
            if recipe in _examples(recipes):
                examples.append(_example(self._name(recipe), image, patches, maps, pictures))
            self.advance((1 - training_share) / len(recipes))
        card = {
            "model": name or settings.network,
            "settings": settings,
            "training_patches": len(bank.labels),
            "losses": losses,
            "examples": examples,
            "warnings": self._warnings(),
        }
        return ReportCard.model_validate(card | tally.figures()), pictures

    def maps(
        self, recipe: Recipe, patches: Patches, said: Verdicts
    ) -> dict[MapName, tuple[Array, Array]]:
        has_disc = self.settings.scenario == "GSP" and recipe.label == 1
        twin = self._patched(replace(recipe, label=0))[1] if has_disc else None
        is_cold = self.generator.is_cold(recipe)
        return maps_of(self.settings, patches, said, recipe.label, is_cold=is_cold, twin=twin)

    def _patched(self, recipe: Recipe) -> tuple[Array, Patches]:
        patches = Patches.of(image := self.generator.image(recipe), self.settings.patch)
        if not self.settings.unfiltered:
            patches = patches.without_background(self.settings)
        if not len(patches):
            self._without_patches.append(self._name(recipe))
        self.advance(0)
        return image, patches

    def _name(self, recipe: Recipe) -> str:
        if self.settings.scenario == "MISO-2":
            return self.sources[recipe.shape].name
        return f"{recipe.name} ({self.sources[recipe.shape].name})" if self.sources else recipe.name

    def _warnings(self) -> list[str]:
        warnings = []
        if empty := sorted(set(self._without_patches)):
            warnings.append(
                f"{truncated_list(empty)}: smaller than a patch, or all background. "
                "Such an image adds nothing to training, and scores 0."
            )
        bitmaps = self.sources if self.settings.scenario != "MISO-2" else []
        if inverted := [
            s.name for s in bitmaps if bitmap_mask(s, self.settings)[[0, -1]].mean() > 0.9
        ]:
            warnings.append(
                f"{truncated_list(inverted)}: the light background was taken as the shape. "
                "For dark shapes, set mask_bounds = [-1, 0.5]."
            )
        if self.settings.scenario == "MISO-2" and not all(s.subject for s in self.sources):
            warnings.append(
                "No subjects were given, so one subject's images may be in both the training and "
                "the test split."
            )
        return warnings


def _examples(recipes: list[Recipe]) -> Iterable[Recipe]:
    for label, count in EXAMPLES_PER_CLASS.items():
        yield from [recipe for recipe in recipes if recipe.label == label][::3][:count]


def _example(
    name: str,
    image: Array,
    patches: Patches,
    maps: dict[MapName, tuple[Array, Array]],
    pictures: dict[str, bytes],
) -> Example:
    scale = PICTURE_SIDE / max(image.shape)
    size = [max(1, round(side * scale)) for side in image.shape[::-1]]

    def keep(grey: Array, method: int = cv2.INTER_AREA) -> str:
        file = f"picture-{len(pictures)}.png"
        pictures[file] = cv2.imencode(".png", cv2.resize(grey, size, interpolation=method))[
            1
        ].tobytes()
        return file

    def keep_map(cells: Array) -> str:
        rows, columns = (max(1, round(2 * side / patches.size)) for side in image.shape)
        return keep((255 * cells[:rows, :columns].clip(0, 1)).astype(np.uint8), cv2.INTER_NEAREST)

    files = {key: (keep_map(found), keep_map(truth)) for key, (found, truth) in maps.items()}
    return Example(name=name, image=keep(image), maps=files)
