"""Everything that training changes, and the step that changes it."""

import copy
import json
import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from histopick._utils.files import write_chunks
from histopick.checkpoints.as_scored import METADATA_KEY
from histopick.checkpoints.checkpoint import Checkpoint
from histopick.checkpoints.containers import read_container, safetensors
from histopick.encoders.architecture import Architecture, checked
from histopick.encoders.base import Tensors
from histopick.encoders.embedding import best_device
from histopick.encoders.vit import ViT
from histopick.encoders.weights import EncoderWeights, Head, read_head
from histopick.errors import HistopickError, InputError
from histopick.schemas.settings import DEFAULT_PRECISION, Pool
from histopick.schemas.training import TrainSettings

REFERENCE_BATCH = 256
STATE_FORMAT = 1


class DinoModel(nn.Module):
    def __init__(self, settings: TrainSettings) -> None:
        super().__init__()
        architecture = (
            checked(Architecture, settings.init.architecture)
            if settings.init
            else Architecture.preset(settings, settings.crops.global_size)
        )
        self.encoder = ViT(architecture)
        widths = [architecture.width, settings.hidden, settings.hidden, settings.bottleneck]
        first, second, third = (nn.Linear(a, b) for a, b in pairwise(widths))
        for layer in (first, second, third):
            nn.init.trunc_normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)
        self.head = Head(first, nn.GELU(), second, nn.GELU(), third)
        # Weight normalisation: each prototype has a direction, and a length that is learnt too.
        self.directions = nn.Linear(settings.bottleneck, settings.prototypes, bias=False).weight
        self.lengths = nn.Parameter(torch.ones(settings.prototypes, 1))

    def forward(self, crops: Sequence[Tensor]) -> Tensor:
        """Map groups of (views, N, H, W, 3) uint8 crops to (all views, N, prototypes) logits."""
        tokens = [self.encoder(self.encoder.normalise(group.flatten(0, 1))) for group in crops]
        features = F.normalize(self.head(torch.cat(tokens)), dim=-1)
        logits: Tensor = features @ (self.lengths * F.normalize(self.directions, dim=-1)).T
        return logits.reshape(-1, crops[0].shape[1], logits.shape[-1])

    def branch(self, name: str) -> EncoderWeights:
        encoder, head = (
            {key: tensor.cpu() for key, tensor in part.state_dict().items()}
            for part in (self.encoder, self.head)
        )
        return EncoderWeights(name, self.encoder.architecture, encoder, read_head(head))


def dino_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Return the mean cross-entropy from each of the teacher's views to each other view of the
    student's.

    Both are (views, N, prototypes) logits, centred and sharpened, with the global views first.
    """
    targets, logs = teacher.softmax(dim=-1), student.log_softmax(dim=-1)
    other_views = logs.sum(dim=0) - logs[: len(targets)]
    return -(targets * other_views).sum(dim=-1).mean() / (len(logs) - 1)


class Scheduled(NamedTuple):
    learning_rate: float
    weight_decay: float
    teacher_momentum: float
    teacher_temperature: float


def scheduled(settings: TrainSettings, epoch: float) -> Scheduled:
    """Return the scheduled values. `epoch` counts from 0, with the fraction that is done."""
    s, peak = settings, settings.learning_rate * settings.batch / REFERENCE_BATCH
    if epoch < s.warm_up_epochs:
        rate = peak * epoch / s.warm_up_epochs
    else:
        rate = _cosine(
            peak, s.final_learning_rate, epoch - s.warm_up_epochs, s.epochs - s.warm_up_epochs
        )
    warming = s.final_teacher_temperature - s.teacher_temperature
    return Scheduled(
        rate,
        _cosine(s.weight_decay, s.final_weight_decay, epoch, s.weight_decay_epochs),
        _cosine(s.teacher_momentum, 1, epoch, s.epochs),
        s.teacher_temperature + warming * _share(epoch, s.temperature_epochs),
    )


def _cosine(start: float, end: float, epoch: float, epochs: int) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * _share(epoch, epochs))) / 2


def _share(epoch: float, epochs: int) -> float:
    return epoch / epochs if epoch < epochs else 1


class Learner(nn.Module):
    """With torch.distributed set up, every process holds the same one."""

    def __init__(self, settings: TrainSettings, steps_per_epoch: int) -> None:
        super().__init__()
        self.settings, self.steps_per_epoch, self.device = settings, steps_per_epoch, best_device()
        self.step = 0
        self.losses: list[float] = []  # each epoch's mean; the last may be a part of it
        torch.manual_seed(settings.seed)
        self.student = DinoModel(settings)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.centre = nn.Buffer(torch.zeros(settings.prototypes))
        self.to(self.device)

        pool: Pool = "gpu" if self.device.type == "cuda" else "cpu"
        self.dtype = getattr(torch, settings.precision or DEFAULT_PRECISION[pool])
        self.scaler = torch.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        named = list(self.student.named_parameters())
        decayed = [p for name, p in named if p.ndim > 1 and "bias" not in name]
        plain = [p for name, p in named if p.ndim == 1 or "bias" in name]
        self.optimiser = torch.optim.AdamW(
            [{"params": decayed}, {"params": plain}], weight_decay=0, fused=True
        )

    @cached_property
    def _parallel(self) -> DistributedDataParallel | None:
        """Wrap the model for several processes, at the first step, since that waits for all of
        them.
        """
        return DistributedDataParallel(self.student) if dist.is_initialized() else None

    def start_from(self, encoder: Tensors) -> None:
        for model in (self.student, self.teacher):
            model.encoder.load_state_dict(encoder)

    def learn(self, crops: Sequence[Tensor]) -> None:
        """Take one step, on this process's share of a batch: its global and local crops."""
        settings, epoch = self.settings, self.step / self.steps_per_epoch
        now = scheduled(settings, epoch)
        means = self._accumulate(crops, now.teacher_temperature)
        if self._parallel:
            dist.all_reduce(means)
            means /= dist.get_world_size()
        loss, mean_logits = means[0].item(), means[1:]
        if not means.isfinite().all():
            raise HistopickError(
                f"The loss became NaN or infinite in epoch {int(epoch) + 1}, at step {self.step}. "
                'Start a new run with a lower learning_rate, or with precision = "bfloat16".'
            )

        if epoch < settings.frozen_epochs:
            self.student.directions.grad = self.student.lengths.grad = None
        if epoch < settings.head_epochs:
            self.student.encoder.zero_grad()
        self.scaler.unscale_(self.optimiser)
        _clip_each([p.grad for p in self.student.parameters() if p.grad is not None], settings.clip)
        for group, decay in zip(self.optimiser.param_groups, (now.weight_decay, 0), strict=True):
            group["lr"], group["weight_decay"] = now.learning_rate, decay
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        with torch.no_grad():
            teacher, student = (list[Tensor](m.parameters()) for m in (self.teacher, self.student))
            torch._foreach_lerp_(teacher, student, 1 - now.teacher_momentum)
            self.centre.lerp_(mean_logits, 1 - settings.centre_momentum)

        self.losses += [] if self.step % self.steps_per_epoch else [0.0]
        self.losses[-1] += loss / self.steps_per_epoch
        self.step += 1

    def checkpoint(self) -> Checkpoint:
        origin = {
            "epoch": self.step // self.steps_per_epoch,
            "step": self.step,
            "loss": self.losses[-1] if self.losses else None,
            "settings": self.settings.recipe(),
        }
        models = {"student": self.student, "teacher": self.teacher}
        return Checkpoint.of(*(m.branch(name) for name, m in models.items()), origin=origin)

    def save(self, path: Path) -> None:
        moments = {
            f"optimiser.{number}.{name}": tensor
            for number, state in self.optimiser.state_dict()["state"].items()
            for name, tensor in state.items()
        }
        progress = {"step": self.step, "losses": self.losses, "scaler": self.scaler.state_dict()}
        tensors = self.state_dict() | moments
        description = {"format": STATE_FORMAT, **progress}
        write_chunks(path, safetensors.serialised(tensors, tensors.__getitem__, description)[1])

    def load(self, path: Path) -> None:
        saved = read_container(path)
        progress = json.loads(saved.fields[METADATA_KEY])
        if progress["format"] > STATE_FORMAT:
            raise InputError("A newer histopick trained this run. Upgrade histopick.")
        self.load_state_dict({key: saved.tensors.pop(key).load() for key in self.state_dict()})
        moments: dict[int, Any] = {}
        for key, tensor in saved.tensors.items():
            _, number, name = key.split(".")
            moments.setdefault(int(number), {})[name] = tensor.load()
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})
        if progress["scaler"]:
            self.scaler.load_state_dict(progress["scaler"])
        self.step, self.losses = progress["step"], progress["losses"]

    def _accumulate(self, crops: Sequence[Tensor], teacher_temperature: float) -> Tensor:
        """Accumulate the gradients, and return the mean loss and then the teacher's mean logits."""
        count, size = crops[0].shape[1], self.settings.micro_batch
        student = self._parallel or self.student
        crops = [c.to(self.device, non_blocking=True) for c in crops]  # whole, so still pinned
        means = torch.zeros(1 + len(self.centre), device=self.device)
        for start in range(0, count, size):
            part = [c[:, start : start + size] for c in crops]
            share, is_last = part[0].shape[1] / count, start + size >= count
            with self._parallel.no_sync() if self._parallel and not is_last else nullcontext():
                with torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32):
                    targets, logits = self.teacher(part[:1]).float(), student(part).float()
                loss = dino_loss(
                    logits / self.settings.student_temperature,
                    (targets - self.centre) / teacher_temperature,
                )
                self.scaler.scale(share * loss).backward()
            means += share * torch.cat([loss.detach()[None], targets.mean(dim=(0, 1))])
        return means


def _clip_each(gradients: list[Tensor], most: float) -> None:
    """Bound each parameter's gradient norm, as DINO does, and not that of all together."""
    norms = torch.stack(torch._foreach_norm(gradients))
    torch._foreach_mul_(gradients, (most / (norms + 1e-6)).clamp(max=1).unbind())
