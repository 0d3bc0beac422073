"""Patch classifiers: build one, train it on its images' labels, and ask it about patches."""

import copy
import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from histopick._utils.arrays import Array
from histopick.encoders.base import Encoder
from histopick.encoders.vit import ViT
from histopick.errors import HistopickError, InputError
from histopick.miso.patches import Patches, Verdicts
from histopick.schemas.datasets import TILE_SIZE
from histopick.schemas.miso import MapName, MisoSettings

STOCK_PATCH = 224  # at which VGG-19 has its usual widths
VALIDATION_SHARE = 0.2


def network(settings: MisoSettings) -> nn.Module:
    torch.manual_seed(settings.seed)
    return VggAtt(settings) if settings.network == "vgg_att" else vgg19(settings)


def vgg19(settings: MisoSettings) -> nn.Sequential:
    firsts = (64, 128) if settings.patch >= STOCK_PATCH else (128, 256)
    *widths, dense = (math.ceil(n * settings.width) for n in (*firsts, 256, 512, 512, 4096))
    layers: list[nn.Module] = []
    for (inputs, outputs), depth in zip(pairwise([1, *widths]), (2, 2, 4, 4, 4), strict=True):
        layers += [*_convolutions(inputs, *[outputs] * depth, normed=False), nn.MaxPool2d(2)]
    layers.append(nn.Flatten())
    for inputs in (widths[-1] * (settings.patch // 32) ** 2, dense):
        layers += [nn.Linear(inputs, dense), nn.ReLU(), nn.Dropout(0.5)]
    return nn.Sequential(*layers, nn.Linear(dense, 2))


class VggAtt(nn.Module):
    """VGG with attention over three of its layers (Jetley et al., 2018)."""

    def __init__(self, settings: MisoSettings) -> None:
        super().__init__()
        a, b, c, d = (math.ceil(n * settings.width) for n in (64, 128, 256, 512))
        self.stages = nn.ModuleList(
            [
                nn.Sequential(*_convolutions(1, a, a, b, b, c, c, c)),
                nn.Sequential(nn.MaxPool2d(2), *_convolutions(c, d, d, d)),
                nn.Sequential(nn.MaxPool2d(2), *_convolutions(d, d, d, d)),
            ]
        )
        self.projection = nn.Conv2d(c, d, 1, bias=False)
        self.summary = nn.Sequential(
            *(nn.MaxPool2d(2), *_convolutions(d, d), nn.MaxPool2d(2), *_convolutions(d, d)),
            *(nn.MaxPool2d(2), nn.Conv2d(d, d, settings.patch // 32)),
        )
        self.scorers = nn.ModuleList(nn.Conv2d(d, 1, 1, bias=False) for _ in range(3))
        self.classifier = nn.Linear(3 * d, 2)
        self.global_offset = settings.global_offset
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.xavier_uniform_(layer.weight, gain=math.sqrt(2))
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        self.to(memory_format=torch.channels_last)

    def forward(self, patches: Tensor) -> Tensor:
        layers = [patches := stage(patches) for stage in self.stages]
        offset = self.summary(layers[-1]) if self.global_offset else 0
        layers[0] = self.projection(layers[0])
        # No matrix product: on CUDA its backward pass would need Triton, and so a C compiler.
        pooled = [
            (scorer(layer + offset).flatten(2).softmax(dim=2) * layer.flatten(2)).sum(dim=2)
            for scorer, layer in zip(self.scorers, layers, strict=True)
        ]
        return cast(Tensor, self.classifier(torch.cat(pooled, dim=1)))


class FrozenEncoder(nn.Module):
    """A linear head on an encoder's standardised features."""

    def __init__(self, encoder: Encoder, seed: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.encoder = encoder.requires_grad_(False).eval()
        width = self._features(torch.zeros(1, 1, 32, 32)).shape[1]
        self.head = nn.Sequential(nn.BatchNorm1d(width, affine=False), nn.Linear(width, 2))

    def forward(self, patches: Tensor) -> Tensor:
        return cast(Tensor, self.head(self._features(patches)))

    def train(self, mode: bool = True) -> Self:
        self.head.train(mode)  # the encoder's batch norms keep their statistics
        return self

    def _features(self, patches: Tensor) -> Tensor:
        # Other models may take no size but a tile's.
        unit = self.encoder.stride if isinstance(self.encoder, ViT) else TILE_SIZE
        whole = F.interpolate(patches, unit * math.ceil(patches.shape[-1] / unit), mode="bilinear")
        tiles = 255 * whole[:, 0, ..., None].expand(-1, -1, -1, 3)
        return cast(Tensor, self.encoder(self.encoder.normalise(tiles)))


def watched_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Find the layers whose outputs give the attention map and Grad-CAM, where a model has them."""
    if isinstance(model, VggAtt):
        return {"sam": model.scorers[1], "cam": model.stages[2]}
    convolutions = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    return (
        {"cam": convolutions[-1]} if convolutions and not isinstance(model, FrozenEncoder) else {}
    )


def _convolutions(*widths: int, normed: bool = True) -> Iterator[nn.Module]:
    for inputs, outputs in pairwise(widths):
        yield nn.Conv2d(inputs, outputs, 3, padding=1)
        yield from [nn.BatchNorm2d(outputs)] if normed else []
        yield nn.ReLU(inplace=True)


class PatchBank:
    """Images in one mapped file, from which patches are cut as they are needed."""

    def __init__(self, file: Path, images: Iterable[tuple[Array, Patches, int]]) -> None:
        places, self._patches, labels = [], [], []
        with file.open("wb") as stream:
            for pixels, patches, label in images:
                places.append((stream.tell(), pixels.shape))
                self._patches.append(patches)
                labels.append(label)
                stream.write(np.ascontiguousarray(pixels).data)
        mapped = np.asarray(np.memmap(file, np.uint8, "r"))
        self._pixels = [mapped[at : at + math.prod(shape)].reshape(shape) for at, shape in places]
        counts = [len(patches) for patches in self._patches]
        self.images, self.labels = (
            np.repeat(np.arange(len(counts)), counts),
            np.repeat(labels, counts),
        )
        self._firsts = np.cumsum([0, *counts])

    def batch(self, rows: Array, device: torch.device) -> tuple[Tensor, Tensor]:
        pairs = zip(self.images[rows], rows, strict=True)
        cuts = [self._patches[i].cut(self._pixels[i], row - self._firsts[i]) for i, row in pairs]
        return _as_input(cuts, device), torch.from_numpy(self.labels[rows]).to(device)


@dataclass
class Trainer:
    settings: MisoSettings
    advance: Callable[[float], None]  # by a share of the training
    save: Callable[[bytes], None]  # what `saved` would resume from, after each epoch
    saved: bytes | None = None

    def train(self, model: nn.Module, bank: PatchBank) -> list[float]:
        """Train the model, and return each epoch's mean loss."""
        settings, parameters = self.settings, [p for p in model.parameters() if p.requires_grad]
        if not (settings.epochs and parameters):
            return []
        train, validation = self._parts(bank)
        optimiser = torch.optim.Adam(parameters, settings.learning_rate, fused=True)
        state: dict[str, Any] = {"losses": [], "best": None, "best_loss": math.inf, "best_epoch": 0}
        if self.saved:
            state = torch.load(io.BytesIO(self.saved), map_location="cpu", weights_only=True)
            model.load_state_dict(state["model"])
            optimiser.load_state_dict(state["optimiser"])
            self.advance(len(state["losses"]) / settings.epochs)
        for epoch in range(len(state["losses"]), settings.epochs):
            if state["best"] and epoch - state["best_epoch"] > settings.patience:
                break
            torch.manual_seed(settings.seed * 1000 + epoch)  # for dropout
            order = np.random.default_rng([settings.seed, epoch]).permutation(train)
            state["losses"].append(self._pass(model.train(), bank, order, optimiser))
            if (
                len(validation)
                and (loss := self._pass(model.eval(), bank, validation)) < state["best_loss"]
            ):
                state |= {
                    "best": copy.deepcopy(model.state_dict()),
                    "best_loss": loss,
                    "best_epoch": epoch,
                }
            state |= {"model": model.state_dict(), "optimiser": optimiser.state_dict()}
            torch.save(state, buffer := io.BytesIO())
            self.save(buffer.getvalue())
        model.load_state_dict(state["best"] or model.state_dict())
        return list(state["losses"])

    def _parts(self, bank: PatchBank) -> tuple[Array, Array]:
        if np.bincount(bank.labels, minlength=2).min() < 2:
            raise InputError(
                "A class has no patches to train on: its images are smaller than a patch, or all "
                "background. Give other images, or lower `patch`."
            )
        is_held, random = (
            np.zeros(len(bank.labels), bool),
            np.random.default_rng(self.settings.seed),
        )
        for label in (0, 1) if self.settings.early_stopping else ():
            images = random.permutation(np.unique(bank.images[bank.labels == label]))
            is_held |= np.isin(bank.images, images[: round(VALIDATION_SHARE * len(images))])
        return np.flatnonzero(~is_held), np.flatnonzero(is_held)

    def _pass(
        self,
        model: nn.Module,
        bank: PatchBank,
        rows: Array,
        optimiser: torch.optim.Optimizer | None = None,
    ) -> float:
        total = 0.0
        # Batches of even size, since batch norm cannot learn from a last one of a single patch.
        for batch in np.array_split(rows, max(1, len(rows) // self.settings.batch)):
            patches, labels = bank.batch(batch, _device_of(model))
            with torch.set_grad_enabled(optimiser is not None):
                loss = F.cross_entropy(_logits(model, patches), labels)
            if optimiser:
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
            total += loss.item() * len(batch)
            self.advance(len(batch) / len(bank.labels) / self.settings.epochs)
        return total / len(rows)


def verdicts(
    model: nn.Module, image: Array, patches: Patches, batch: int, *, explain: bool
) -> Verdicts:
    """Classify the patches. With `explain`, each gets the mean of each explanation of class 1."""
    layers, outputs = watched_layers(model) if explain else {}, dict[str, Tensor]()

    def watch(name: str, _: nn.Module, __: object, output: Tensor) -> Tensor:
        outputs[name] = output
        return output.clone()  # which an in-place activation may then change

    found: dict[str, list[float]] = defaultdict(list)
    with ExitStack() as hooks, torch.set_grad_enabled(explain):
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(watch, name)))
        for start in range(0, len(patches), batch):
            cuts = [patches.cut(image, n) for n in range(start, min(start + batch, len(patches)))]
            pixels = _as_input(cuts, _device_of(model)).requires_grad_(explain)
            logits = _logits(model.eval(), pixels)
            found["p"] += logits.double().softmax(dim=1)[:, 1].tolist()
            for name, values in _explanations(logits, pixels, outputs).items() if explain else ():
                found[name] += values.flatten(1).mean(dim=1).tolist()
    names: list[MapName] = [n for n in ("ssm", "sam", "cam") if explain and n in ("ssm", *layers)]
    return Verdicts(np.array(found["p"]), {name: np.array(found[name]) for name in names})


def _explanations(logits: Tensor, pixels: Tensor, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    inputs = [pixels, *([outputs["cam"]] if "cam" in outputs else [])]
    slopes = torch.autograd.grad(logits[:, 1].sum(), inputs, materialize_grads=True)
    maps = {"ssm": slopes[0].abs()}
    if "sam" in outputs:
        maps["sam"] = outputs["sam"].abs()
    if "cam" in outputs:
        maps["cam"] = (slopes[1].mean(dim=(2, 3), keepdim=True) * outputs["cam"]).sum(dim=1).relu()
    return maps


def _device_of(model: nn.Module) -> torch.device:
    return next(chain(model.parameters(), model.buffers()), torch.zeros(())).device


def _as_input(cuts: list[Array], device: torch.device) -> Tensor:
    return torch.from_numpy(np.stack(cuts)[:, None]).to(device) / 255


def _logits(model: nn.Module, patches: Tensor) -> Tensor:
    logits = model(patches)
    if not isinstance(logits, Tensor) or logits.shape != (len(patches), 2):
        raise InputError(
            f"The model must map patches of shape {tuple(patches.shape)} to (N, 2) logits."
        )
    if not logits.isfinite().all():
        raise HistopickError("The model's logits are NaN or infinite. Lower learning_rate.")
    return logits
