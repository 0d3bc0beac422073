"""The values that change in the course of a run."""

import math
from typing import NamedTuple

from histopick.schemas.training import TrainSettings

REFERENCE_BATCH = 256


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
