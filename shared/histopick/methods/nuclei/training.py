"""The training loop of both decoders. On a CPU, a killed job resumes to the very same weights."""

import copy
import io
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from histopick.errors import HistopickError
from histopick.evaluation.task import Task

SAVE_EVERY_SECONDS = 60.0
WARM_UP_SHARE = 0.05
OFFSET_WEIGHT, GRADIENT_WEIGHT = 2.5, 8.0
DEPTH_WEIGHT = 4.0
DICE_SMOOTHING = 1e-3


@dataclass(frozen=True)
class Training:
    steps: int
    learning_rate: float
    weight_decay: float
    loss: Callable[[int], Tensor]  # of a step's batch, which must depend on the step alone
    work_per_step: float
    # If given, the weights with the lowest of these losses are kept.
    validation_loss: Callable[[], float] | None = None
    validate_every: int = 1
    scales_gradients: bool = False  # which float16 would otherwise round to zero

    def run(self, model: nn.Module, task: Task, seed: int) -> None:
        name = f"decoder {seed}"
        optimiser = torch.optim.AdamW(model.parameters(), weight_decay=self.weight_decay)
        scaler = torch.GradScaler(task.embedder.device.type, enabled=self.scales_gradients)
        state: dict[str, Any] = {"step": 0, "best": None, "best_loss": math.inf}
        if saved := task.saved_progress(name):
            state = torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)
            model.load_state_dict(state["model"])
            optimiser.load_state_dict(state["optimiser"])
            scaler.load_state_dict(state.get("scaler", {}))
            task.advance(state["step"] * self.work_per_step)

        saved_at = time.monotonic()
        for step in range(state["step"], self.steps):
            self._step(model.train(), optimiser, scaler, step, seed)
            done = state["step"] = step + 1
            if self.validation_loss and (done % self.validate_every == 0 or done == self.steps):
                model.eval()
                if (loss := self.validation_loss()) < state["best_loss"]:
                    state |= {"best": copy.deepcopy(model.state_dict()), "best_loss": loss}
            if time.monotonic() - saved_at >= SAVE_EVERY_SECONDS or done == self.steps:
                state |= {"model": model.state_dict(), "optimiser": optimiser.state_dict()}
                torch.save(state | {"scaler": scaler.state_dict()}, buffer := io.BytesIO())
                task.save_progress(name, buffer.getvalue())
                saved_at = time.monotonic()
            task.advance(self.work_per_step)
        model.load_state_dict(state["best"] or model.state_dict())
        model.eval()

    def _step(
        self,
        model: nn.Module,
        optimiser: torch.optim.Optimizer,
        scaler: torch.GradScaler,
        step: int,
        seed: int,
    ) -> None:
        warm_up = max(1, round(WARM_UP_SHARE * self.steps))
        share = min((step + 1) / warm_up, (self.steps - step) / max(1, self.steps - warm_up))
        for group in optimiser.param_groups:
            group["lr"] = self.learning_rate * share
        torch.manual_seed(seed * self.steps + step)  # for dropout
        optimiser.zero_grad()
        loss = self.loss(step)
        if not loss.isfinite():
            in_float32 = (
                ", or set mixed_precision = false under [nuclei]" if self.scales_gradients else ""
            )
            raise HistopickError(
                f"The nuclei decoder's loss is not finite. Lower its learning rate{in_float32}."
            )
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()


def offset_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """Return the paper's loss, on (N, 3, H, W) maps of foreground and the two offsets."""
    errors, inside = predicted[:, 1:] - target[:, 1:], target[:, :1]
    gradient_error = (_gradients(errors).square() * inside).sum() / (2 * inside.sum()).clamp(min=1)
    return (
        _foreground_loss(predicted[:, 0], target[:, 0])
        + OFFSET_WEIGHT * errors.square().mean()
        + GRADIENT_WEIGHT * gradient_error
    )


def depth_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """Return the light decoder's loss, on (N, 2, H, W) logits of foreground and depth."""
    depth = F.binary_cross_entropy_with_logits(predicted[:, 1], target[:, 1])
    return _foreground_loss(predicted[:, 0], target[:, 0]) + DEPTH_WEIGHT * depth


def _foreground_loss(logits: Tensor, inside: Tensor) -> Tensor:
    """Return cross-entropy plus Dice."""
    probability = logits.sigmoid()
    overlap, total = (probability * inside).sum(), probability.sum() + inside.sum()
    dice = (2 * overlap + DICE_SMOOTHING) / (total + DICE_SMOOTHING)
    return F.binary_cross_entropy_with_logits(logits, inside) + 1 - dice


def _gradients(offsets: Tensor) -> Tensor:
    """Return the horizontal offset's slope along x and the vertical's along y, by 5 × 5 Sobel."""
    steps = torch.arange(-2.0, 3.0, device=offsets.device)
    along_x = steps / (steps.square() + steps[:, None].square()).clamp(min=1)
    return F.conv2d(offsets, torch.stack([along_x, along_x.T])[:, None], padding=2, groups=2)
